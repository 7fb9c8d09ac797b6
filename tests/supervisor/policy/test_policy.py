"""The recovery policy in a modelled world, where everything can fail at any moment."""

import itertools
import random

from hypothesis import given, settings
from hypothesis import strategies as st

from meshctl.config.load import load
from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor import policy


class World:
    """Plays the supervisor's part. What the policy decides happens later, in any order."""

    def __init__(self, seed=0, *, cluster=12, **sections):
        self.dice, self.now, self.free = random.Random(seed), 1000.0, cluster
        self.plan = load({"allocator": "slurm", "trainer": {"command": "true"}, **sections})
        self.state, self.journal, self.pending = State(self.plan), [], []
        self.names = itertools.count()
        self.alive = {}  # replica: the hosts of its incarnation, until that has been stopped
        self.bad_rate = 0
        self.submit(self.plan.job_sizes)
        self.record(ev.SupervisorStarted(1, "elsewhere", 1, 1))

    def record(self, event):
        event = type(event)(
            **{f: getattr(event, f) for f in event.__struct_fields__} | {"time": self.now}
        )
        self.journal.append(event)
        self.state.apply(event)

    def later(self, action, *args, by_supervisor=True):
        self.pending.append((by_supervisor, lambda: action(*args)))

    def submit(self, sizes):
        for size in sizes:
            if size > self.free:
                return self.record(ev.HostsRefused("the cluster is full"))
            self.free -= size
            self.record(ev.JobSubmitted(job := f"job{next(self.names)}", size))
            self.later(self.grant, job, size, by_supervisor=False)
        return self.record(ev.Queued())

    def grant(self, job, size):
        if self.state.jobs[job].live:
            self.record(ev.JobStarted(job, hosts := [f"h{next(self.names)}" for _ in range(size)]))
            for host in hosts:
                self.later(self.join, host, by_supervisor=False)

    def join(self, name):
        host = self.state.hosts.get(name)
        busy = any(name in hosts for hosts in self.alive.values())
        if (
            host
            and host.health in ("starting", "lost")
            and self.state.jobs[host.job].live
            and not busy
        ):
            self.record(ev.HostJoined(name, "ip", 1, "eth0", 1))

    def check(self, hosts):
        failed = {host: "bad" for host in hosts if self.dice.random() < self.bad_rate}
        passed = {host: ev.HostSettings() for host in hosts if host not in failed}
        self.record(ev.Checked(self.state.checks + 1, "pass", "tcp", passed, failed))

    def started(self, index, incarnation):
        replica = self.state.replicas[index]
        if (replica.phase, replica.incarnation) == ("starting", incarnation):
            self.record(ev.ReplicaStarted(index, [ev.Worker(0, replica.hosts[0], 1)]))

    def stopped(self, index):
        self.alive.pop(index, None)
        self.record(ev.ReplicaStopped(index))

    def carry_out(self, decision):
        match decision:
            case ev.CheckStarted():
                self.later(self.check, decision.hosts)
            case ev.HostsWanted():
                self.later(lambda: self.submit(policy.shortfall(self.state)))
            case ev.Preparing():
                self.later(self.record, ev.Prepared("gloo"))
            case ev.LighthouseStarting():
                self.later(self.record, ev.LighthouseStarted(decision.host, 1, 1))
            case ev.ReplicaStarting(replica=index):
                hosts = self.state.replicas[index].hosts
                assert index not in self.alive, "two live incarnations"
                assert not set(hosts) & set(itertools.chain(*self.alive.values())), "a shared host"
                assert {self.state.hosts[host].health for host in hosts} == {"good"}
                assert not self.state.finished, "a restart after the end"
                self.alive[index] = hosts
                self.later(self.started, index, decision.incarnation)
            case ev.ReplicaStopping():
                self.later(self.stopped, decision.replica)

    def decide(self):
        for _ in range(200):
            if not (decisions := policy.decide(self.state, self.now)):
                placed = list(itertools.chain(*self.state.groups.values()))
                assert len(placed) == len(set(placed)), "a host in two replicas"
                return
            for decision in decisions:
                self.record(decision)
                self.carry_out(decision)
        raise AssertionError(f"the policy does not settle: {self.journal[-4:]}")

    def tick(self, seconds=0.5):
        self.now += seconds
        if self.pending:
            self.pending.pop(self.dice.randrange(len(self.pending)))[1]()
        self.decide()

    def settle(self):
        for _ in range(80):
            self.tick()
        return self

    def running(self):
        return [replica for replica in self.state.replicas if replica.phase == "running"]

    def step(self, replica, step=1):
        self.record(ev.ReplicaJoined(replica.index, step))

    def crash(self, replica, kind="signal", summary="was killed"):
        self.record(ev.ReplicaFailed(replica.index, kind, replica.hosts[0], 0, summary))

    def finish(self, replica):
        del self.alive[replica.index]
        self.record(ev.ReplicaFinished(replica.index, torchft=True))

    def misfortune(self):
        dice, state = self.dice, self.state
        roll, running = dice.random(), self.running()
        if roll < 0.3 and running:
            dice.choice([self.crash, self.step, self.step])(dice.choice(running))
        elif roll < 0.36 and state.hosts:
            self.record(ev.HostLost(host := dice.choice(list(state.hosts)), "silent"))
            if dice.random() < 0.5:
                self.later(self.join, host, by_supervisor=False)
        elif roll < 0.38 and (jobs := [job for job in state.jobs.values() if job.live]):
            self.record(ev.JobEnded((job := dice.choice(jobs)).id, "PREEMPTED"))
            self.free += job.size
        elif roll < 0.41:  # the supervisor dies, and its successor knows only the journal
            self.pending = [item for item in self.pending if not item[0]]
            self.state = State(self.plan)
            for event in self.journal:
                self.state.apply(event)
            self.record(ev.SupervisorStarted(2, "elsewhere", 1, 1))

    def count(self, kind):
        return sum(type(event) is kind for event in self.journal)


@settings(max_examples=300)
@given(
    seed=st.integers(0, 2**32),
    replicas=st.integers(1, 4),
    size=st.integers(1, 3),
    spares=st.integers(0, 2),
    jobs=st.sampled_from(["single", "per-replica"]),
)
def test_no_host_is_shared_no_replica_has_a_twin_and_the_run_ends(
    seed, replicas, size, spares, jobs
):
    mesh = {"replicas": replicas, "hosts_per_replica": size, "spares": spares}
    world = World(
        seed, cluster=replicas * size + spares + seed % 7, mesh=mesh, slurm={"jobs": jobs}
    )
    if seed % 4:
        world.settle()
    world.bad_rate = 0.1
    for _ in range(150):
        if not world.state.ended:
            world.misfortune()
            world.tick()
    for _ in range(400):  # calm: whatever runs, finishes
        for replica in world.running():
            world.finish(replica)
        world.tick(10)
    assert world.state.ended
    assert world.alive == {}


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
