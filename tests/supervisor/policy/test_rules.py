"""Single rules of the policy, each in a small story."""

import pytest

from meshctl.store import events as ev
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
        (0, 100, (5,), False),
    ],
    ids=["sustained progress", "too brief", "no new step", "never restart"],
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
