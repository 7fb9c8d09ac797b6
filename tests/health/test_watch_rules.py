"""What is made of alarms: by the agent, by the search for a failure's cause, and by the policy."""

import pytest
from msgspec.structs import replace

from meshctl.agent.watch import Alarms
from meshctl.health import memory
from meshctl.health.alarms import Alarm
from meshctl.health.paths import Trouble
from meshctl.remote.protocol import Raised
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor.policy import alarms
from meshctl.supervisor.workload import causes
from tests.supervisor.policy.world import World

MIB = 1 << 20


def tree(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{content}\n")
    return root / "proc"


def test_version_2_has_the_limit_on_the_job_and_the_kills_in_the_task(tmp_path):
    job, task = "cg/job_7", "cg/job_7/step_0/user/task_0"
    files = {
        "proc/self/cgroup": "0::/job_7/step_0/user/task_0",
        "proc/self/mountinfo": f"3 2 0:2 / {tmp_path}/cg rw shared:9 - cgroup2 cgroup2 rw",
        "proc/vmstat": "oom_kill 99",
        f"{job}/memory.max": 300 * MIB,
        f"{job}/memory.current": 200 * MIB,
        f"{job}/memory.peak": 299 * MIB,
        f"{job}/memory.stat": f"active_file {20 * MIB}\ninactive_file {30 * MIB}",
        f"{job}/memory.events": "oom_kill 5",
        f"{task}/memory.max": "max",
        f"{task}/memory.current": MIB,
        f"{task}/memory.events": "oom 0\noom_kill 2",
    }
    assert memory.read(tree(tmp_path, files)) == memory.MemoryUse(
        300 * MIB, 150 * MIB, 299 * MIB, 2
    )


def test_without_cgroups_there_is_no_limit_and_the_kills_are_the_hosts(tmp_path):
    assert memory.read(tree(tmp_path, {"proc/vmstat": "oom_kill 4"})) == memory.MemoryUse(kills=4)


def test_a_flood_is_told_once_and_crowds_out_nothing_that_matters():
    raised = Alarms(lambda: 0, lambda: None)
    raised.add(Alarm("xid", "leave", "off the bus", "a", 79))
    raised.note_path("/tmp", Trouble("disk-full", "full"))
    for _ in range(1000):
        raised.add(Alarm("xid", "script", "page fault", "a", 31))
        raised.note_path("/tmp", Trouble("disk-full", "fuller"))
    assert [each.number for each in raised.latest()] == [1, 2, 3]
    for xid in range(200, 300):
        raised.add(Alarm("xid", "warn", "odd", "a", xid))
    assert [each.number for each in raised.latest()] == [1, 2, *range(74, 104)]


def test_a_path_that_comes_and_goes_is_told_to_be_well_once_it_stays_so():
    now = 0
    raised = Alarms(lambda: now, lambda: None)
    for _ in range(100):
        for trouble in (Trouble("path-stalled", "no answer"), None):
            now += 10
            raised.note_path("/data", trouble)
            assert raised.latest()[0].is_over == (trouble is None)
    assert raised.latest()[0].number == 5
    assert raised.latest()[0].alarm.message == "no answer, on and off"
    now += 600
    raised.note_path("/data", None)
    (last,) = raised.latest()
    assert (last.number, last.alarm.message) == (6, "/data answers again")


KILL = Raised(1, Alarm("memory-kill", "script", "killed"))
STRANGERS_KILL = Raised(1, Alarm("memory-kill", "warn", "killed"))
CLEANUP = Raised(1, Alarm("xid", "script", "cleanup", "a", 45))
STALL = Raised(1, Alarm("path-stalled", "warn", "/data does not answer"), path="/data")
FULL = Raised(1, Alarm("disk-full", "warn", "/data is full"), path="/data")
KILLED = ev.ReplicaFailed(0, "signal", "a", 0, "was killed", since=100, exit_code=-9)
RAISED = ev.ReplicaFailed(0, "exit", "a", 0, "raised", since=100, error="RuntimeError")
TIMED_OUT = replace(RAISED, error="RuntimeError: Timed out waiting")


@pytest.mark.parametrize(
    ("failure", "clue", "expected"),
    [
        (KILLED, ("a", KILL, 100), ("memory", "a")),
        (KILLED, ("a", KILL, 60), None),
        (KILLED, ("b", KILL, 100), None),
        (KILLED, ("a", STRANGERS_KILL, 100), ("memory", "a")),
        (RAISED, ("a", STRANGERS_KILL, 100), None),
        (KILLED, ("a", CLEANUP, 100), None),
        (KILLED, ("a", FULL, 0), None),
        (RAISED, ("a", FULL, 0), ("local-disk", "a")),
        (replace(RAISED, error="KeyError: 'lr'"), ("a", FULL, 0), None),
        (RAISED, ("a", replace(FULL, is_over=True), 99), None),
        (RAISED, ("a", STALL, 90), None),
        (TIMED_OUT, ("b", FULL, 90), None),
        (TIMED_OUT, ("b", STALL, 90), ("local-disk", "b")),
        (TIMED_OUT, ("of another replica", STALL, 90), ("disk", "")),
    ],
)
def test_which_alarm_explains_a_failure(failure, clue, expected):
    replica = Replica(0, "replica_0", hosts=["a", "b"], started_at=50)
    best = causes.best_clue(failure, replica, [causes.Clue(*clue)])
    found = best and causes.explained(failure, replica, best, is_local=True)
    assert (found and (found.cause, found.host)) == expected


def training(**mesh):
    hosts = mesh.get("replicas", 1) + mesh.get("spares", 0)
    world = World(cluster=hosts, mesh=mesh).settle()
    for replica in world.running():
        world.step(replica)
    return world


def fatal(world, *hosts):
    for host in hosts:
        world.record(ev.HostAlarm(host, "xid", "leave", "off the bus", "a", 79, number=1))
        world.tick(0.1)
    return world.settle()


def excluded(world):
    return [host.name for host in world.state.hosts.values() if host.health == "excluded"]


def fail(world, replica, error="ValueError", **fields):
    host = replica.hosts[0]
    world.record(ev.ReplicaFailed(replica.index, "exit", host, 0, "raised", error=error, **fields))
    world.settle()
    if replica.phase == "running":
        world.step(replica)


def test_an_unfit_spare_is_given_up_and_no_worker_is_stopped():
    world = training(spares=1)
    (spare,) = alarms.trusted_spares(world.state)
    assert (excluded(fatal(world, spare.name)), world.count(ev.ReplicaStopping)) == (
        [spare.name],
        0,
    )


def test_the_only_replica_gets_time_to_save_before_it_moves():
    world = training(spares=1)
    (replica,) = world.running()
    home = replica.hosts
    assert (excluded(fatal(world, *home)), replica.phase) == (home, "running")
    (stopping,) = (event for event in world.journal if isinstance(event, ev.ReplicaStopping))
    assert stopping.grace == world.plan.config.recovery.checkpoint_time


def test_without_a_spare_workers_stay_on_an_unfit_host_until_they_fail():
    world = training()
    (replica,) = world.running()
    home = replica.hosts
    assert (excluded(fatal(world, *home)), world.count(ev.Notice)) == ([], 1)
    fail(world, replica, cause="gpu")
    assert excluded(world) == home
    assert world.count(ev.HostsWanted) > 0


def test_the_last_copy_stays_until_another_replica_has_the_model():
    world = training(replicas=2, spares=1)
    holder, other = world.running()
    home = holder.hosts
    world.crash(other)
    assert excluded(fatal(world.settle(), *home)) == []
    world.step(other)
    assert (excluded(world.settle()), world.count(ev.StateLost)) == (home, 0)


def test_the_same_alarm_on_most_hosts_at_once_costs_none():
    world = training(replicas=3, spares=1)
    fatal(world, *list(world.state.hosts)[1:])
    assert (excluded(world), world.count(ev.ReplicaStopping), world.count(ev.Notice)) == ([], 0, 1)
    assert alarms.own_faults(world.state, world.now) == []


@pytest.mark.parametrize("fields", [{}, {"cause": "script", "gpu": "a"}])
def test_an_error_that_follows_the_replica_moves_it_only_once(fields):
    world = training(spares=2)
    for step in range(9):
        fail(world, world.state.replicas[0], f"ValueError: at step {step}", **fields)
    assert (world.count(ev.HostSuspected), world.count(ev.Swapped), excluded(world)) == (1, 1, [])


def test_an_error_of_every_replica_counts_only_where_it_stands_out():
    world = training(replicas=2, spares=1)
    for replica in world.running() * 4:
        fail(world, replica)
    assert world.count(ev.HostSuspected) == 0
    for _ in range(3):
        fail(world, world.state.replicas[0])
    assert world.count(ev.HostSuspected) == 1


def test_a_script_that_fills_each_disk_as_it_starts_moves_only_once():
    world = World(cluster=4, mesh={"spares": 3}).settle()
    while not world.state.ending:
        (host,) = world.running()[0].hosts
        world.record(ev.HostAlarm(host, "disk-full", "warn", "full", path="/tmp", number=1))
        world.record(replace(RAISED, host=host, since=0, cause="local-disk"))
        world.settle()
    assert world.count(ev.Swapped) == 1


def test_a_memory_kill_at_every_start_ends_the_run():
    world = World(mesh={"spares": 1}).settle()
    for _ in range(3):
        world.record(replace(KILLED, host=world.running()[0].hosts[0], since=0, cause="memory"))
        world.settle()
    assert "fails at every start" in world.state.ended.cause
    assert world.count(ev.HostSuspected) == 0


def test_a_keepers_last_words_explain_the_loss_of_its_host():
    lost = ev.ReplicaFailed(0, "host", "a", None, "was lost", time=10)
    words = ev.HostAlarm("a", "memory-kill", "script", "killed", time=11)
    assert ev.with_last_words(lost, [words]).cause == "memory"
    others = [replace(words, host="b"), replace(words, number=1), replace(words, time=99)]
    assert ev.with_last_words(lost, others) == lost
