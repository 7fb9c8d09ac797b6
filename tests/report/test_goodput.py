import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshctl.report import goodput, timeline
from meshctl.store import events as ev
from tests.diagnosis import paced
from tests.marks import mostly_long
from tests.site import Training


def start(hosts):
    names = [f"h{number}" for number in range(hosts)]
    return [ev.Created("run", time=100), ev.JobStarted("1", names, time=100), ev.Ready(time=101)]


def trains(replica, *, begins, first, last, source="script"):
    """It takes 9 s to start, and then a second for each step."""
    until = begins + 10 + last - first
    return [
        ev.ReplicaStarting(replica, 0, time=begins),
        ev.ReplicaJoined(replica, first, source, time=begins + 10),
        ev.Progress({replica: last}, 0, {replica: until}, 1.0, time=until),
    ]


def fails(replica, when, kind="exit", since=0):
    return [
        ev.ReplicaFailed(replica, kind, "h0", 0, "failed", since=since or when, time=when),
        ev.ReplicaStopped(replica, time=when),
    ]


def account(events, end, hosts_per_replica=1):
    course = timeline.build([*events, ev.Ended("succeeded", 0, time=end)], now=1e9)
    return goodput.account(course, hosts_per_replica)


def spent(found):
    return {cause: round(seconds, 3) for cause, seconds in found.seconds.items() if seconds}


def test_redone_steps_hangs_and_spares():
    events = [
        *start(3),
        *trains(0, begins=101, first=1, last=60),
        *fails(0, 200, "hang", since=170),
        *trains(0, begins=200, first=21, last=60),
        ev.ReplicaFinished(0, time=250),
    ]
    found = account(events, 250, hosts_per_replica=2)
    assert spent(found) == {
        "startup": 21,
        "productive": 120,
        "redone": 80,
        "hangs": 60,
        "recovery": 18,
        "shutdown": 2,
        "spares": 149,
    }
    assert (found.lost_steps, found.goodput) == (40, pytest.approx(120 / 450))


def test_a_survivors_stall_counts_and_its_own_checkpoint_does_not():
    gaps = [ev.Gap(0, 120, 125, was_held=False), ev.Gap(0, 150, 160, was_held=False)]
    events = [
        *start(2),
        *trains(0, begins=101, first=1, last=2, source="torchft"),
        *trains(1, begins=101, first=1, last=40, source="torchft"),
        ev.PortChanged("h1", "mlx5_0", "mlx5_0:1 went DOWN", time=151),
        *fails(1, 160, "host", since=150),
        *trains(1, begins=160, first=50, last=80, source="torchft"),
        ev.Progress({0: 80}, 0, {0: 200}, 1.0, gaps, time=200),
    ]
    found = account(sorted(events, key=lambda event: event.time), 200)
    assert spent(found) == {"startup": 20, "productive": 151, "stalls": 10, "recovery": 19}
    assert found.lost_steps == 0
    (failure,) = timeline.build(events, 200).failures
    assert (failure.noticed - failure.began, failure.recovered - failure.began) == (10, 20)
    assert failure.context == ["h1 mlx5_0:1 went DOWN"]


def test_without_steps_goodput_is_unknown():
    events = [*start(1), ev.ReplicaStarting(0, 0, time=101), ev.ReplicaStarted(0, [], time=102)]
    found = account(events, 200)
    assert (found.goodput, found.lost_steps) == (None, None)
    assert spent(found) == {"startup": 2, "unknown": 98}


def test_a_resumption_from_an_unknown_step_is_not_called_a_loss():
    events = [
        *start(1),
        *trains(0, begins=101, first=1, last=30, source="optimizer"),
        *fails(0, 140),
        *trains(0, begins=140, first=1, last=30, source="optimizer since start"),
    ]
    found = account(events, 180)
    assert (found.lost_steps, found.blind_restarts, found.seconds["redone"]) == (None, 1, 0)


def test_the_queue_between_two_allocations_is_not_allocated_time():
    events = [
        *start(1),
        *trains(0, begins=101, first=1, last=30),
        ev.ReplicaStopped(0, time=141),
        ev.Renewing(time=141),
        ev.JobStarted("2", ["h9"], since=1000, time=1005),
        *trains(0, begins=1005, first=31, last=60),
    ]
    assert spent(account(events, 1044)) == {"startup": 24, "productive": 60, "shutdown": 1}


def test_a_planned_move_is_no_failure_and_the_hosts_held_twice_are_its_cost():
    events = [
        *start(1),
        *trains(0, begins=101, first=1, last=30, source="torchft"),
        ev.OverlapStarted(["1"], 200, time=120),
        ev.JobStarted("2", ["h9"], time=130),
        ev.SupervisorStarted("h9", 1, 1, planned=True, epoch=2, time=140),
        ev.ReplicaMoving(0, time=140),
        ev.ReplicaStopped(0, time=140),
        ev.JobReleased("1", time=140),
        *trains(0, begins=140, first=31, last=60, source="torchft"),
    ]
    assert spent(account(events, 179)) == {"startup": 10, "productive": 60, "moves": 10 + 9}
    assert timeline.build(events, 179).failures == []


TIMES, REPLICAS, STEPS = st.floats(0, 300), st.integers(0, 1), st.integers(0, 50)
EVENTS = st.one_of(
    st.builds(ev.ReplicaStarting, REPLICAS, st.just(0), time=TIMES),
    st.builds(ev.ReplicaJoined, REPLICAS, STEPS, time=TIMES),
    st.builds(ev.Progress, st.dictionaries(REPLICAS, STEPS), time=TIMES),
    st.builds(ev.ReplicaStopped, REPLICAS, time=TIMES),
    st.builds(lambda *a: fails(*a)[0], REPLICAS, TIMES, st.sampled_from(["exit", "hang"]), TIMES),
    st.builds(ev.JobStarted, st.sampled_from("23"), st.just(["a"]), time=TIMES),
    st.builds(ev.JobReleased, st.sampled_from("123"), time=TIMES),
)


@given(st.lists(EVENTS, max_size=30))
def test_the_parts_add_up_whatever_the_journal_holds(events):
    found = account([*start(3), *events], 400)
    assert sum(found.seconds.values()) == pytest.approx(found.allocated)
    assert min(found.seconds.values()) >= 0


def assert_near_the_truth(site, hosts, productive):
    report, status = site.json("report"), site.status()
    allocated = hosts * (status["ended_at"] - site.events("job_submitted")[0]["time"])
    assert sum(report["seconds"].values()) == pytest.approx(allocated, rel=0.01)
    print(f"goodput {report['goodput']}, truth {productive / allocated:.4f}", report["seconds"])
    assert report["goodput"] == pytest.approx(productive / allocated, abs=0.02)
    return report


@pytest.mark.slow
@pytest.mark.parametrize("steps_by", mostly_long(["", "--progress --optimizer SGD"], every=2))
def test_a_real_run_with_a_kill_a_hang_and_a_spare(local, steps_by):
    arguments = f"60 0.12 --save-every 20 --fault 36:kill 51:hang {steps_by}"
    local.cli("up", paced.config(local, arguments, spares=1, recovery={"hang_timeout": "3s"}))
    report = assert_near_the_truth(local, 3, 2 * paced.kept_seconds(local))
    assert (report["lost_steps"], report["steps"]) == (25, 60)
    assert [failure["kind"] for failure in report["failures"]] == ["signal", "hang"]
    assert report["seconds"]["hangs"] >= 2 * 3


@pytest.mark.long
@pytest.mark.slow
def test_a_real_survivors_stall(local):
    training = Training(local, timeout=30, recovery={"hang_timeout": "3s"}).start()
    training.train_for(3)
    local.cli("inject", "mesh", "hang", "--replica", "1")
    local.wait_event("replica_joined", 3)
    training.train_for(3)
    pause = training.longest_pause(training.commits(0)[0]["time"])
    training.finish()
    report = local.json("report")
    assert report["seconds"]["stalls"] == pytest.approx(pause, abs=1)
    assert report["lost_steps"] == 0
