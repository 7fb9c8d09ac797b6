"""Single rules of the policy, each in a small story."""

import pytest
from msgspec.structs import replace

from meshctl.store import events as ev
from meshctl.store import narration
from tests.supervisor.policy.world import World


def test_a_crash_restarts_in_place_at_once_and_three_move_the_replica():
    world = World(mesh={"replicas": 2, "spares": 1}).settle()
    replica = world.state.replicas[0]
    home = replica.hosts
    for moved in (False, False, True):
        world.step(replica)
        world.crash(replica)
        world.settle()
        assert (replica.phase, replica.hosts != home) == ("running", moved)
    assert world.state.hosts[home[0]].role == "spare"
    assert world.state.replicas[1].incarnation == 0


def test_false_starts_back_off():
    world = World(mesh={"replicas": 2}).settle()
    world.step(world.state.replicas[1])
    waits = []
    for _ in range(6):
        world.crash(replica := world.state.replicas[0])
        crashed = world.now
        while replica.phase != "running":
            world.tick(0.1)
        waits.append(world.now - crashed)
    assert waits[0] < 0.5
    assert 8 <= waits[-1] < 9


def test_two_broken_replicas_pool_their_hosts_when_slurm_has_no_more():
    world = World(cluster=4, mesh={"replicas": 2, "hosts_per_replica": 2}).settle()
    for replica in world.running():
        world.record(ev.HostLost(replica.hosts[0], "silent"))
    world.settle()
    assert (len(world.running()), world.state.ending) == (1, None)
    assert world.count(ev.HostsWanted) >= 1


def test_too_few_hosts_and_no_prospect_ends_the_run_with_status_3():
    world = World(cluster=2, mesh={"replicas": 2}, lighthouse={"min_replicas": 2}).settle()
    world.record(ev.HostLost(world.state.replicas[0].hosts[0], "silent"))
    ended = world.settle().state.ended
    assert (ended.exit_code, ended.detail) == (3, "the cluster is full")


def test_a_bad_host_in_a_later_allocation_is_replaced_and_ends_no_run():
    mesh, recovery = {"hosts_per_replica": 3}, {"resubmit": 1, "checkpoint_time": 20}
    world = World(mesh=mesh, recovery=recovery, time_limit=300).settle()
    while not (world.count(ev.Renewing) and world.state.checking):
        world.tick()
    bad, *good = world.state.checking.hosts
    passed = dict.fromkeys(good, ev.HostSettings())
    world.record(ev.Checked(world.state.checks + 1, "fail", "tcp", passed, {bad: "a bad GPU"}))
    (replica,) = world.settle().running()
    assert set(good) < set(replica.hosts) and bad not in replica.hosts


def test_max_restarts():
    world = World(recovery={"max_restarts": 2}).settle()
    while not world.state.ended:
        world.crash(world.state.replicas[0])
        world.settle()
    assert (world.count(ev.ReplicaStarting), world.state.ended.exit_code) == (3, 1)


def test_a_replica_that_is_still_starting_when_another_finishes_is_stopped():
    world = World(mesh={"replicas": 3}).settle()
    first, peer, late = world.state.replicas
    world.step(first, 100)
    world.step(peer, 99)
    world.finish(first)
    world.settle()
    assert (peer.phase, late.phase) == ("running", "idle")
    world.finish(peer)
    assert world.settle().state.ended.state == "succeeded"


def test_the_loss_of_every_replica_is_announced_once():
    world = World(mesh={"replicas": 2}).settle()
    for replica in world.running():
        world.step(replica, 7)
    for replica, announcements in zip(world.running(), (0, 1), strict=True):
        world.crash(replica)
        assert world.settle().count(ev.StateLost) == announcements


def test_a_replica_that_was_left_behind_is_not_said_to_have_died():
    world = World(mesh={"replicas": 2}).settle()
    ahead, behind = world.running()
    for replica in (ahead, behind):
        world.step(replica, 7)
    world.record(ev.ReplicaBehind(behind.index, 7))
    world.step(ahead, 9)
    world.crash(ahead)
    (lost,) = (event for event in world.settle().journal if isinstance(event, ev.StateLost))
    assert "from one that was left behind" in narration.describe(lost).message


def test_a_script_is_blamed_by_its_exit_code_whatever_the_message_says():
    def after_three_failures(exit_code, summaries):
        world = World().settle()
        for summary in summaries:
            world.crash(world.state.replicas[0], exit_code, summary)
            world.settle()
        return world.state.ended

    assert "fails at every start" in after_three_failures(7, ["a", "b", "SIGKILL"]).cause
    assert after_three_failures(-9, ["the same"] * 3) is None


def test_workers_of_a_preempted_job_get_time_to_save_whatever_the_scheduler_calls_it():
    def grace(outcome, kind):
        world = World(recovery={"checkpoint_time": 77}).settle()
        world.record(ev.JobEnded("job0", outcome, kind))
        world.settle()
        return next(e.grace for e in world.journal if isinstance(e, ev.ReplicaStopping))

    assert (grace("evicted", "preempted"), grace("PREEMPTED", "failed")) == (77, 2)


@pytest.mark.parametrize(
    ("max_restarts", "seconds", "steps", "survives"),
    [
        (1, 100, (5, 6, 7, 8), True),
        (1, 1, (5, 6), False),
        (1, 100, (5, 5), False),
        (1, 100, (0, 0), False),
        (0, 100, (5,), False),
    ],
    ids=["sustained progress", "too brief", "no new step", "step 0", "never restart"],
)
def test_failures_are_forgiven_after_sustained_progress(max_restarts, seconds, steps, survives):
    world = World(recovery={"max_restarts": max_restarts}).settle()
    for step in steps:
        assert not world.state.ending
        (replica,) = world.running()
        world.step(replica, step)
        world.now = replica.started_at + seconds
        world.crash(replica)
        world.settle()
    assert bool(world.running()) == survives


def test_failures_are_forgiven_by_progress_that_ends_in_a_planned_stop():
    world = World(recovery={"max_restarts": 1}).settle()
    for day in range(1, 5):
        world.crash(*world.running(), exit_code=1, summary="NCCL could not start")
        (replica,) = world.settle().running()
        world.record(ev.ReplicaJoined(replica.index, 1000 * day, "optimizer"))
        world.now += 24 * 3600
        world.record(ev.ReplicaStopping(replica.index, 0))
        world.stopped(replica.index)
        assert world.settle().running()


class Racks(World):
    """NVLink joins the hosts, which are h1, h2, ... in a single job. Most are in one rack."""

    def __init__(self, seed=0, *, elsewhere=(), bad=(), **sections):
        self.elsewhere, self.bad = elsewhere, bad
        super().__init__(seed, cluster=20, **sections)

    def record(self, event):
        if isinstance(event, ev.Checked):
            passed = {
                host: ev.HostSettings(nvlink_domain="b" if host in self.elsewhere else "a")
                for host in event.passed
                if host not in self.bad
            }
            failed = dict.fromkeys(event.passed.keys() - passed.keys(), "bad")
            event = replace(event, passed=passed, failed=failed)
        super().record(event)

    def lose(self, host):
        self.record(ev.HostLost(host, "silent"))
        return self.settle().settle()


def test_with_nvlink_only_a_spare_of_the_same_domain_steps_in_and_no_job_is_asked_for():
    world = Racks(elsewhere=["h3"], mesh={"hosts_per_replica": 2, "spares": 2}).settle()
    assert [replica.hosts for replica in world.lose("h1").running()] == [["h4", "h2"]]

    ended = world.lose("h2").state.ended
    assert (ended.exit_code, ended.detail) == (3, "h[1-2]: silent")
    assert "replica_0 cannot be mended: hosts that NVLink joins" in ended.cause
    assert world.count(ev.JobSubmitted) == 1


def test_with_nvlink_a_first_check_that_leaves_no_fitting_spare_ends_the_run():
    world = Racks(elsewhere=["h3"], bad=["h1"], mesh={"hosts_per_replica": 2, "spares": 1})
    assert "cannot be mended" in world.settle().settle().state.ended.cause


def test_with_nvlink_the_other_replicas_train_on_and_the_user_is_told_once():
    world = Racks(mesh={"replicas": 2, "hosts_per_replica": 2}).settle().lose("h1")
    assert (len(world.running()), world.state.ending, world.count(ev.HostsWanted)) == (1, None, 0)
    assert sum("cannot be mended" in getattr(e, "message", "") for e in world.journal) == 1


def test_with_nvlink_a_suspect_is_not_traded_for_a_spare_of_another_domain():
    world = Racks(elsewhere=["h3"], mesh={"hosts_per_replica": 2, "spares": 1}).settle()
    for _ in range(4):
        world.step(replica := world.state.replicas[0])
        world.crash(replica)
        world.settle()
    assert world.count(ev.HostSuspected) >= 1
    assert (replica.phase, replica.hosts) == ("running", ["h1", "h2"])


@pytest.mark.parametrize("seed", range(5))
def test_with_nvlink_and_a_job_for_each_replica_a_replica_moves_to_a_new_job_as_a_whole(seed):
    mesh = {"replicas": 2, "hosts_per_replica": 3, "spares": 1}
    world = Racks(seed=seed, mesh=mesh, slurm={"jobs": "per-replica"}).settle()
    for _ in range(2):
        world.lose(world.state.replicas[0].hosts[0])
        jobs = [{world.state.hosts[h].job for h in replica.hosts} for replica in world.running()]
        assert list(map(len, jobs)) == [1, 1]
    assert [job.size for job in world.state.jobs.values()] == [3, 3, 1, 3, 3]
    assert sum(job.size for job in world.state.jobs.values() if job.live) <= 7
