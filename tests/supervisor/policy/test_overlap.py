"""Moving into the next allocation: small stories, and whole runs under random faults."""

import random
import signal

import pytest

from meshctl.store import events as ev
from meshctl.store import moves
from meshctl.supervisor import policy
from meshctl.supervisor.policy.liveness import MemberView
from meshctl.supervisor.policy.voters import Electorate
from tests.supervisor.policy.test_rules import Racks
from tests.supervisor.policy.world import World

LIMIT, OVERLAP, TO_SAVE = 1000, 300, 50


class Moving(World):
    """Replicas step soon after they start, the supervisor has a host, and the queue can stand."""

    def __init__(self, seed=0, *, heals=True, resubmit=1, overlap=OVERLAP, **sections):
        self.heals, self.held, self.may_start, self.steps = heals, [], 10**6, 0
        recovery = {"resubmit": resubmit, "overlap": overlap, "checkpoint_time": TO_SAVE}
        sections = {"mesh": {"replicas": 2}, "time_limit": LIMIT, **sections}
        super().__init__(seed, recovery=recovery | {"max_restarts": 1000}, **sections)

    def grant(self, job, size):
        self.may_start -= 1
        if self.may_start < 0:
            self.held.append((job, size))
        else:
            super().grant(job, size)

    def open_the_queue(self):
        self.may_start = 10**6
        while self.held:
            self.grant(*self.held.pop())

    def started(self, index, incarnation):
        super().started(index, incarnation)
        self.later(self.heal, index, by_supervisor=False)

    def heal(self, index):
        if self.state.replicas[index].phase == "running":
            self.steps += 1
            self.step(self.state.replicas[index], self.steps)
            self.record(ev.Progress({}, quorum=self.steps * self.heals))

    def stop_replica(self, index, grace):
        replicas = self.state.replicas
        if replicas[index].leaves_between_steps:
            assert any(r.holds_the_model for r in replicas), "the last copy was moved"
        super().stop_replica(index, grace)

    def renew_allocation(self):
        self.free = self.cluster - sum(job.size for job in self.live_jobs())
        self.add_hosts()

    def tick(self, seconds=0.5):
        state = self.state
        own = state.hosts.get(state.supervisor.host)
        good = [host for host in state.hosts.values() if host.health == "good"]
        if good and not state.submitting and (state.supervisor_leaves or not (own and own.usable)):
            self.replace_supervisor(min(good, key=lambda host: host.expiring).name)
        super().tick(seconds)
        late = [job for job in self.live_jobs() if job.ends_at and self.now > job.ends_at]
        assert self.state.ending or not late, "a job was used beyond its limit"

    def replace_supervisor(self, host):
        self.pending = [item for item in self.pending if not item[0]]
        self.record(ev.SupervisorStarted(host, 1, 1, self.state.supervisor_leaves))

    def until(self, condition):
        deadline = self.now + 10 * LIMIT
        while not condition():
            assert self.now < deadline and not self.state.ended, self.journal[-4:]
            self.tick(0.5 if self.pending else 5)
        return self

    def until_event(self, kind, count=1):
        return self.until(lambda: self.count(kind) >= count)

    def live_jobs(self):
        return [job for job in self.state.jobs.values() if job.live]

    def jobs_in_use(self):
        return [{self.state.hosts[name].job for name in r.hosts} for r in self.running()]

    def all_of(self, *kinds):
        return [event for event in self.journal if isinstance(event, kinds)]

    def lost_nothing(self):
        return not self.all_of(ev.TimeUp, ev.StateLost, ev.Ending, ev.LighthouseLost)


def test_the_services_go_first_then_each_replica_and_the_old_job_as_soon_as_it_is_empty():
    world = Moving(mesh={"replicas": 2, "hosts_per_replica": 2, "spares": 1}).settle()
    ends_at, before = world.state.jobs["job0"].ends_at, len(world.journal)
    world.until_event(ev.JobReleased).settle()

    story = ev.LighthouseMoving | ev.SupervisorMoving | ev.ReplicaMoving | ev.ReplicaJoined
    told = [type(e) for e in world.journal[before:] if isinstance(e, story | ev.JobReleased)]
    assert told == [
        *(ev.LighthouseMoving, ev.SupervisorMoving, ev.ReplicaMoving, ev.ReplicaJoined),
        *(ev.ReplicaMoving, ev.JobReleased, ev.ReplicaJoined),
    ]
    assert 0 <= world.all_of(ev.OverlapStarted)[0].time - (ends_at - OVERLAP) <= 5
    (job,) = world.live_jobs()
    assert (job.size, world.jobs_in_use()) == (5, [{job.id}] * 2)
    assert world.state.hosts[world.state.lighthouse.host].role == "spare"
    assert [replica.restarts for replica in world.running()] == [0, 0]
    assert world.lost_nothing()


@pytest.mark.parametrize("jobs", ["single", "per-replica"])
@pytest.mark.parametrize("overlap", [OVERLAP, 5 * LIMIT])
def test_resubmit_counts_allocations_and_each_is_used_however_long_the_overlap(jobs, overlap):
    mesh = {"replicas": 2, "hosts_per_replica": 2, "spares": 1}
    world = Moving(resubmit=3, overlap=overlap, mesh=mesh, slurm={"jobs": jobs})
    world.until(lambda: world.state.ended)
    assert world.state.ended.cause == "the time limit was reached"
    assert [job.size for job in world.state.jobs.values()] == world.plan.job_sizes * 4
    assert (world.count(ev.TimeUp), world.count(ev.ReplicaMoving)) == (1, 6)
    assert world.now - 1000 > 3 * (LIMIT - TO_SAVE) / 2 + LIMIT - TO_SAVE


def test_a_job_with_a_later_limit_is_left_at_its_own_time_and_costs_no_further_resubmit():
    world = Moving(slurm={"jobs": "per-replica"}).settle()
    world.until(lambda: world.now > 1400)
    world.record(ev.JobEnded(*world.jobs_in_use()[0], "PREEMPTED", "preempted"))
    world.until_event(ev.OverlapStarted, 2).settle()
    first, second = world.all_of(ev.OverlapStarted)
    assert (len(first.jobs), len(second.jobs), second.time - first.time > 300) == (1, 1, True)
    assert (world.state.renewals, len(world.running()), world.count(ev.TimeUp)) == (1, 2, 0)


def test_a_job_that_is_still_queued_at_the_limit_is_the_one_to_resume_in():
    world = Moving().settle()
    world.may_start = 0
    world.until_event(ev.Queued, 2)
    assert moves.describe(world.state).endswith("2 replicas to go; the next job is queued")
    world.until_event(ev.Renewing).settle().open_the_queue()
    world.settle()
    (up,) = world.all_of(ev.TimeUp)
    assert up.ends_at - up.time <= TO_SAVE
    assert (len(world.state.jobs), len(world.running()), world.state.renewals) == (2, 2, 1)


def test_a_refusal_is_asked_again_and_then_the_run_queues_afresh():
    world = Moving(cluster=2).until_event(ev.HostsRefused)
    assert moves.describe(world.state).endswith("the cluster is full")
    world.until_event(ev.Renewing).settle()
    assert 1 < world.count(ev.HostsRefused) < 5
    assert (len(world.running()), world.state.renewals) == (2, 1)


def test_when_only_a_part_comes_the_replica_without_a_place_waits_and_the_other_trains_on():
    world = Moving(slurm={"jobs": "per-replica"}).settle()
    world.may_start = 1
    world.until_event(ev.JobReleased, 2).settle()
    assert (len(world.running()), world.count(ev.ReplicaFailed)) == (1, 0)
    world.open_the_queue()
    assert (len(world.settle().running()), world.lost_nothing()) == (2, True)


def test_a_part_that_is_less_than_min_replicas_means_saving():
    world = Moving(slurm={"jobs": "per-replica"}, lighthouse={"min_replicas": 2}).settle()
    world.may_start = 1
    world.until_event(ev.Renewing).settle().open_the_queue()
    assert (len(world.settle().running()), len(world.state.jobs)) == (2, 4)


def test_hosts_that_fail_their_check_are_replaced_and_nobody_moves_onto_them():
    world = Moving().settle()
    world.bad_rate = 1
    world.until_event(ev.JobReleased)
    assert (world.count(ev.ReplicaMoving), world.state.jobs["job0"].live) == (0, True)
    world.bad_rate = 0
    world.until(lambda: world.state.jobs["job0"].released).settle()
    assert (len(world.running()), world.lost_nothing()) == (2, True)


@pytest.mark.parametrize("which", ["next", "old"])
def test_cancelling_the_next_job_ends_no_run_but_cancelling_the_old_one_does(which):
    world = Moving().until_event(ev.ReplicaJoined, 3)
    old, new = world.live_jobs()
    world.pending.clear()
    world.record(ev.JobEnded((new if which == "next" else old).id, "CANCELLED", "cancelled"))
    assert policy.cancelled_job(world.state) == (None if which == "next" else old.id)


def test_replicas_go_back_if_the_next_job_is_lost_halfway_and_move_again():
    world = Moving().until_event(ev.ReplicaStarting, 3)
    world.record(ev.JobEnded(world.live_jobs()[1].id, "CANCELLED", "cancelled"))
    world.may_start = 0
    assert world.settle().jobs_in_use() == [{"job0"}] * 2
    world.open_the_queue()
    world.until(lambda: world.state.jobs["job0"].released).settle()
    assert (len(world.running()), world.all_of(ev.StateLost, ev.TimeUp)) == (2, [])


def test_a_replica_that_fails_in_the_middle_restarts_on_the_new_hosts():
    world = Moving(mesh={"replicas": 3}).until_event(ev.ReplicaMoving)
    world.crash(last := world.state.replicas[2])
    world.settle()
    assert (last.incarnation, last.restarts, world.count(ev.ReplicaMoving)) == (1, 1, 2)
    assert world.jobs_in_use() == [{world.live_jobs()[0].id}] * 3


@pytest.mark.parametrize("after", [ev.OverlapStarted, ev.LighthouseMoving, ev.ReplicaMoving])
def test_a_supervisor_that_dies_in_the_middle_leaves_the_move_to_the_next(after):
    world = Moving().until_event(after)
    world.replace_supervisor(world.state.supervisor.host)
    world.settle()
    assert (len(world.state.jobs), world.state.jobs["job0"].released) == (2, True)
    assert (len(world.running()), world.lost_nothing()) == (2, True)


def test_the_signal_is_only_for_a_job_that_the_run_still_needs():
    world = Moving(resubmit=2, slurm={"signal": "USR1@100"})
    world.until_event(ev.JobReleased).may_start = 0
    world.until_event(ev.TimeWarned)
    (warned,) = world.all_of(ev.TimeWarned)
    assert warned.job == world.live_jobs()[0].id != "job0"
    for replica in world.running():
        world.finish(replica)
    world.settle().open_the_queue()
    assert (len(world.settle().running()), len(world.state.jobs)) == (2, 3)


def test_moves_wait_for_an_update_but_not_until_it_is_too_late(monkeypatch):
    world = Moving().settle()
    monkeypatch.setattr(type(world.state.updates), "under_way", True)
    monkeypatch.setattr(policy.updates, "judge", lambda state, now: ())
    monkeypatch.setattr(policy.updates, "roll", lambda state, now: ())
    world.until_event(ev.JobReleased)
    began, moved, _ = world.all_of(ev.OverlapStarted, ev.ReplicaMoving)
    assert moved.time - began.time == pytest.approx((OVERLAP - TO_SAVE) / 2, abs=10)
    assert world.lost_nothing()


def test_a_run_that_finishes_while_its_next_job_is_queued_has_succeeded():
    world = Moving().settle()
    world.may_start = 0
    for replica in world.until_event(ev.Queued, 2).running():
        world.finish(replica)
    assert world.settle().state.ended.state == "succeeded"


@pytest.mark.parametrize("replicas", [1, 2])
def test_a_run_that_cannot_heal_saves_once_the_next_hosts_have_passed(replicas):
    world = Moving(heals=False, mesh={"replicas": replicas}).until_event(ev.TimeUp)
    checks, stops = world.count(ev.CheckStarted), world.all_of(ev.ReplicaStopping)
    world.settle()
    assert world.now < world.state.jobs["job0"].ends_at - 2 * TO_SAVE
    assert [stop.grace for stop in stops] == [0.9 * TO_SAVE] * replicas
    (job,) = world.live_jobs()
    assert (world.jobs_in_use(), len(world.state.jobs)) == ([{job.id}] * replicas, 2)
    assert (world.count(ev.CheckStarted), world.count(ev.ReplicaMoving)) == (checks, 0)


def test_a_script_that_saves_on_a_signal_gets_that_and_its_time_before_an_early_move():
    world = Moving(heals=False, slurm={"signal": "USR1@100"}).until_event(ev.Renewing)
    warned, up = world.all_of(ev.TimeWarned, ev.TimeUp)
    assert (warned.signal, warned.early, up.early) == (signal.SIGUSR1, True, True)
    assert 80 <= up.time - warned.time <= 85


class MovingRacks(Moving, Racks):
    pass


@pytest.mark.parametrize(("jobs", "rolls"), [("single", False), ("per-replica", True)])
def test_with_nvlink_no_communicator_spans_two_jobs(jobs, rolls):
    world = MovingRacks(mesh={"replicas": 2, "hosts_per_replica": 2}, slurm={"jobs": jobs})
    world.until(lambda: world.state.jobs["job0"].released).settle()
    assert (list(map(len, world.jobs_in_use())), world.lost_nothing()) == ([1, 1], rolls)
    assert {job.allocation for job in world.live_jobs()} == {1}


@pytest.mark.parametrize(("options", "waits"), [({}, False), ({"exclusive": True}, True)])
def test_only_a_job_that_takes_whole_hosts_may_ask_for_the_expiring_ones(options, waits):
    world = Moving(slurm=options).until_event(ev.OverlapStarted)
    assert policy.off_limits(world.state) == ([] if waits else list(world.state.hosts))


@pytest.mark.parametrize(("hosts", "come"), [(2, 2), (20, 20), (20, 3), (3, 1)])
def test_voters_move_one_at_a_time_and_never_become_fewer_than_the_run_had(hosts, come):
    old, new = [f"old{i}" for i in range(hosts)], [f"new{i}" for i in range(come)]
    members = {name: MemberView(name, 10, 60, 0, "job", is_configured=True) for name in old + new}
    voters = Electorate(members, old[:7])
    for _ in range(30):
        before = set(voters.names)
        for view in members.values():
            view.known_voters = before
        voters.phase_out(old, enough=hosts)
        voters.answered_at()
        voters.add_one(old + new)
        assert len(before ^ set(voters.names)) <= 1
        assert len(voters.names) >= min(hosts, 6)
    assert voters.is_steady and voters.names[0] in new
    assert sum(name in new for name in voters.names) == min(come, 7)
    assert set(old).isdisjoint(voters.names) == (come == hosts)


def random_world(seed):
    dice = random.Random(seed)
    mesh = {"replicas": dice.randint(1, 4), "hosts_per_replica": dice.randint(1, 3)}
    world = Moving(
        seed,
        heals=dice.random() < 0.8,
        resubmit=1000,
        overlap=dice.choice([OVERLAP, 5 * LIMIT]),
        cluster=10_000,
        mesh=mesh | {"spares": dice.randint(0, 2)},
        slurm={"jobs": dice.choice(["single", "per-replica"])},
    )
    return world.until(lambda: len(world.running()) == mesh["replicas"])


@pytest.mark.parametrize("seed", range(40))
def test_after_any_faults_in_a_move_the_next_limits_cost_nothing(seed):
    world = random_world(seed).until_event(ev.OverlapStarted)
    world.bad_rate, world.may_start = 0.1, world.dice.choice([0, 1, 10**6, 10**6])
    for _ in range(120):
        if world.dice.random() < 0.3 and world.state.ready:
            world.misfortune()
        world.bad_rate *= world.state.ready  # a bad first check ends any run
        world.tick(0.5 if world.pending else 5)
    world.bad_rate = 0
    world.open_the_queue()

    def is_at_rest():
        is_whole = all(replica.holds_the_model for replica in world.state.replicas)
        return is_whole and not (world.pending or world.state.expiring_jobs)

    calm_from = len(world.until(is_at_rest).journal)
    renewals = world.state.renewals
    world.until(lambda: world.state.renewals > renewals + 1 and is_at_rest())
    calm = {type(event) for event in world.journal[calm_from:]}
    assert not calm & {ev.ReplicaFailed, ev.StateLost, ev.LighthouseLost}
    assert (ev.TimeUp in calm) != (world.heals and len(world.state.replicas) > 1)
    assert sum(job.size for job in world.live_jobs()) < 2 * world.plan.hosts + 1
