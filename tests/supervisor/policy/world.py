"""A modelled world for the recovery policy, where everything can fail at any moment."""

import itertools
import random

from msgspec.structs import replace

from meshctl.config.load import load
from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor import actions, policy


class World:
    """Plays the supervisor's part. What the policy decides happens later, in any order."""

    def __init__(self, seed=0, *, cluster=12, time_limit=None, **sections):
        self.dice, self.now, self.free = random.Random(seed), 1000.0, cluster
        self.plan = load({"allocator": "slurm", "trainer": {"command": "true"}, **sections})
        self.state, self.journal, self.pending = State(self.plan), [], []
        self.names = itertools.count()
        self.alive = {}  # replica: the hosts of its incarnation, until that has been stopped
        self.cluster, self.time_limit, self.bad_rate = cluster, time_limit, 0
        # The truth, by which the policy's endings are judged
        self.allocations, self.was_ready, self.hosts_hurt = 1, False, 0
        self.submit(self.plan.job_sizes)
        self.record(ev.SupervisorStarted("elsewhere", 1, 1))

    def record(self, event):
        event = replace(event, time=self.now)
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
            if self.time_limit:
                self.record(ev.JobDeadline(job, self.now + self.time_limit))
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

    def checked(self, check):
        if self.state.checking and self.state.checking.hosts == check.hosts:
            failed = {host: "bad" for host in check.hosts if self.dice.random() < self.bad_rate}
            passed = {host: ev.HostSettings() for host in check.hosts if host not in failed}
            self.hosts_hurt += len(failed)
            self.record(ev.Checked(self.state.checks + 1, "pass", "tcp", passed, failed))

    def lighthouse_started(self, host):
        if isinstance(self.state.lighthouse, ev.LighthouseStarting):
            self.record(ev.LighthouseStarted(host, 1, 1))

    def started(self, index, incarnation):
        replica = self.state.replicas[index]
        if (replica.phase, replica.incarnation) == ("starting", incarnation):
            self.record(ev.ReplicaStarted(index, [ev.Worker(0, replica.hosts[0], 1)]))

    def stopped(self, index):
        self.alive.pop(index, None)
        self.record(ev.ReplicaStopped(index))

    # The policy's `Actions`

    def check(self, check):
        self.later(self.checked, check)

    def add_hosts(self):
        self.later(lambda: self.submit(policy.shortfall(self.state)))

    def renew_allocation(self):
        self.free, self.hosts_hurt, self.was_ready = self.cluster, 0, False
        self.allocations += 1
        self.later(self.submit, self.plan.job_sizes)

    def cancel_job(self, job):
        self.free += self.state.jobs[job].size

    def prepare(self):
        self.later(self.record, ev.Prepared("gloo"))

    def start_lighthouse(self, host):
        self.later(self.lighthouse_started, host)

    def signal_workers(self, number):
        pass

    def start_replica(self, index):
        replica = self.state.replicas[index]
        assert index not in self.alive, "two live incarnations"
        assert not set(replica.hosts) & set(itertools.chain(*self.alive.values())), "a shared host"
        assert {self.state.hosts[host].health for host in replica.hosts} == {"good"}
        assert not self.state.finished, "a restart after the end"
        self.alive[index] = replica.hosts
        self.later(self.started, index, replica.incarnation)

    def stop_replica(self, index, grace):
        self.later(self.stopped, index)

    # What happens to the run

    def decide(self):
        before = len(self.journal)

        def clock():
            assert len(self.journal) < before + 200, f"no end of decisions: {self.journal[-4:]}"
            return self.now

        actions.settle(self.state, clock, self)
        placed = list(itertools.chain(*self.state.groups.values()))
        assert len(placed) == len(set(placed)), "a host in two replicas"
        self.was_ready |= self.state.ready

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

    def crash(self, replica, exit_code=-9, summary="was killed"):
        kind, host = "signal" if exit_code < 0 else "exit", replica.hosts[0]
        self.record(ev.ReplicaFailed(replica.index, kind, host, 0, summary, exit_code=exit_code))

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
            self.hosts_hurt += 1
            if dice.random() < 0.5:
                self.later(self.join, host, by_supervisor=False)
        elif roll < 0.38 and (jobs := [job for job in state.jobs.values() if job.live]):
            self.record(ev.JobEnded((job := dice.choice(jobs)).id, "PREEMPTED", "preempted"))
            self.hosts_hurt += job.size
            self.free += job.size
        elif roll < 0.41:  # the supervisor dies, and its successor knows only the journal
            self.pending = [item for item in self.pending if not item[0]]
            self.state = State(self.plan)
            for event in self.journal:
                self.state.apply(event)
            self.record(ev.SupervisorStarted("elsewhere", 1, 1))

    def count(self, kind):
        return sum(type(event) is kind for event in self.journal)
