"""A supervisor, around the real rules and state.

It mirrors meshctl/supervisor/main.py, disk.py, discovery.py and scheduler.py.
"""

from msgspec.structs import replace

from meshctl.remote.witnesses import Witnesses
from meshctl.store import events as ev
from meshctl.store.epochs import EpochFile
from meshctl.store.state import State
from meshctl.supervisor import actions, policy
from meshctl.supervisor.policy import liveness
from meshctl.supervisor.policy.roster import Gone
from tests.simulation.clock import TIMEOUT, TURN, Process, is_running
from tests.simulation.heartbeats import Heartbeats
from tests.simulation.workload import Workload


def in_order(events):
    """As the journal's reader does, drop what is repeated or comes from a replaced supervisor."""
    latest = 0, 0
    for event in events:
        if not event.epoch or (event.epoch, event.seq) > latest:
            latest = max(latest, (event.epoch, event.seq))
            yield event


class Supervisor(Process):
    def __init__(self, world, host, claim, voters, backup):
        super().__init__(world, host)
        self.epoch, self.number = claim.epoch, len(world.supervisors)
        self.name = f"supervisor {claim.epoch} on {host.name}"
        world.supervisors.append(self)
        self.state, self.witnesses = State(world.plan), Witnesses(TIMEOUT)
        self.heartbeats = Heartbeats(self)
        self.workload = Workload(self)
        self.events, self._unwritten, self._seq = [], [], 0
        self._rewrites, self._resigned = 0, False
        self.dropped, self._cancelled = [], set()
        self._settled = self._writing = None
        self._has_taken_over = False
        self.begin(self._keep_epoch(), self._take_over(claim, voters, backup))

    def exit(self, why):
        if self.alive:
            self.world.tell(f"{self.name} exits: {why}")
            self.alive = False
            self.host.agent.view.own_exited(self.clock.now)
            for host in self.world.hosts.values():
                self.hang_up(host.agent)

    def hang_up(self, agent):
        can_tell = self.host.powered and self.world.network.is_up(self.host.name, agent.name)
        if agent.caller is self and can_tell:
            agent.view.connected = False

    def _take_over(self, claim, voters, backup):
        disk = self.world.disk
        yield from self.hiccup()
        if backup and {"stalled", "failing"}.intersection(disk.trouble(self.host.name)):
            stored = []
        else:
            while not (yield from disk.use(self.host.name, write=False)):
                yield
            stored = list(in_order(disk.journal))
        self.events = list(in_order([*stored, *(e for e in backup if e.epoch or not stored)]))
        self._unwritten = [event for event in self.events[len(stored) :] if event.epoch]
        for event in self.events:
            self.state.apply(event)
        self.record(ev.SupervisorStarted(self.host.name, 0, 0))
        self.heartbeats.resume(voters, claim.silent_host, claim.silence)
        for duty in (self._watch_jobs, self._discover, self._ping):
            self.spawn(duty())
        self._has_taken_over = True

    def after_duties(self):
        if self._has_taken_over and not self._resigned:
            self._step()
            if self._unwritten and not is_running(self._writing):
                self._writing = self.spawn(self._write_journal())
            if why := self._reason_to_resign():
                self.spawn(self._resign(why))

    def _step(self):
        heartbeats, workload = self.heartbeats, self.workload
        workload.observe()
        heartbeats.review(workload.replicas(), Gone(self.dropped, self._cancelled))
        if heartbeats.roster.mandate.may_act:
            self.world.invariants.acting(self)
            # The rules are dear, and without news only their timers can change anything.
            news = self._seq, self.clock.now // (4 * TURN)
            if news != self._settled:
                actions.settle(self.state, lambda: self.clock.now, self)
                self._settled = self._seq, news[1]
        heartbeats.configure(*workload.lighthouse())

    def _reason_to_resign(self):
        state = self.state
        job = state.jobs.get(self.host.job)
        if job is None or state.submitting:
            return None
        if why := self.heartbeats.roster.reason_to_resign(self.clock.now):
            return why
        if not job.live and any(other.live for other in state.jobs.values()):
            return "its host is going"
        return None

    def _resign(self, why):
        self._resigned = True
        if not self.world.disk.trouble(self.host.name):
            yield from self._write_journal()
            yield from self._rewrite()
        self.exit(why)
        yield

    # The policy's `Actions`

    def record(self, event):
        self._seq += 1
        event = replace(event, time=self.clock.now, epoch=self.epoch, seq=self._seq)
        self.world.tell(event)
        self.world.invariants.recording(self, event)
        self.state.apply(event)
        self.events.append(event)
        self._unwritten.append(event)

    def check(self, check):
        def passing():
            yield from self.hiccup()
            passed = dict.fromkeys(check.hosts, ev.HostSettings())
            self.record(ev.Checked(self.state.checks + 1, "pass", "tcp", passed))

        self.spawn(passing())

    def add_hosts(self):
        self.spawn(self._grow())

    def cancel_job(self, job):
        self.spawn(self._cancel(job))

    def prepare(self):
        self.record(ev.Prepared("gloo"))

    def start_lighthouse(self, host):
        self.spawn(self.workload.start_lighthouse(host))

    def start_replica(self, index):
        self.workload.start(index)

    def stop_replica(self, index, grace):
        self.spawn(self.workload.stop(index))

    # The disk

    def _keep_epoch(self):
        while True:
            yield from self._rewrite()
            yield

    def _rewrite(self):
        roster, disk, began = self.heartbeats.roster, self.world.disk, self.clock.now
        self._rewrites += 1
        file = EpochFile(
            self.host.name,
            self._rewrites,
            dict.fromkeys(roster.voters.names),
            roster.given_up(),
            self._resigned,
            fenced=sorted(roster.to_fence),
        )
        overdue = sorted(roster.overdue)
        if (yield from self._may_write()):
            known = file.witnesses or disk.epochs[self.epoch].witnesses
            disk.epochs[self.epoch] = replace(file, witnesses=known)
            self.witnesses.disk_answered(began, self.clock.now, disk.read_beats(overdue))
            roster.fenced(file.fenced, self.clock.now)

    def _may_write(self):
        disk, name = self.world.disk, self.host.name
        if disk.faults and not (yield from disk.use(name, write=False)):
            return False
        epoch, file = disk.newest()
        if epoch > self.epoch or (epoch == self.epoch and file.host != name):
            self.exit("another has taken over")
            yield
        if disk.faults and not (yield from disk.use(name, write=True)):
            return False
        if epoch < self.epoch:
            disk.claim(self.epoch, EpochFile(name, witnesses=file.witnesses))
        return True

    def is_on_disk(self, count):
        return len(self.events) - len(self._unwritten) >= count

    def is_stored(self, count):
        """Whether the journal's first events are on the disk, or with most voters."""
        members, voters = self.heartbeats.members, self.heartbeats.roster.voters.names
        holders = sum(members[name].backed_up >= count for name in voters)
        return self.is_on_disk(count) or 2 * holders > len(voters)

    def _write_journal(self):
        if (yield from self._may_write()):
            self.world.disk.journal += self._unwritten
            self._unwritten = []

    # The scheduler

    def _ping(self):
        while True:
            if self.heartbeats.roster.needs_scheduler(self.clock.now):
                yield from self.world.ping_scheduler(self.host.name, self.witnesses)
            yield

    def _reach_scheduler(self):
        while not self.world.scheduler.answers(self.host.name):
            yield

    def _watch_jobs(self):
        for job in self.state.jobs.values():
            if job.released:
                self.cancel_job(job.id)
        while True:
            yield from self._read_jobs()
            yield
            yield

    def _read_jobs(self):
        yield from self._reach_scheduler()
        state, scheduler = self.state, self.world.scheduler
        for job in scheduler.live_jobs():  # a replaced supervisor can still submit one
            if job.id not in state.jobs:
                self.record(ev.JobSubmitted(job.id, job.size))
        for known in state.jobs.values():
            job = scheduler.jobs[known.id]
            if known.live and job.phase == "ended":
                self.record(ev.JobEnded(job.id, "FAILED", "failed"))
            elif known.live and (known.phase, job.phase) == ("pending", "running"):
                self.record(ev.JobStarted(job.id, [host.name for host in job.hosts]))
        hosts = self.world.hosts
        self.dropped = [name for name in state.hosts if hosts[name].evicted]

    def _grow(self):
        world = self.world
        yield from self._read_jobs()
        for size in policy.shortfall(self.state):
            while not (yield from world.disk.use(self.host.name, write=True)):  # the job's script
                yield
            yield from self._reach_scheduler()
            job = world.scheduler.submit(size, wait=world.dice.uniform(0, TIMEOUT / 2))
            yield from self.hiccup()
            if job.id not in self.state.jobs:
                self.record(ev.JobSubmitted(job.id, size))
        self.record(ev.Queued())

    def _cancel(self, job):
        yield from self._reach_scheduler()
        self.world.scheduler.end(self.world.scheduler.jobs[job], f"{self.name} cancels it")
        self._cancelled.add(job)

    # Hosts that have yet to join, or to come back

    def _discover(self):
        state, members = self.state, self.heartbeats.members
        while True:
            for name, record in state.hosts.items():
                if self.alive and name not in members and state.jobs[record.job].live:
                    self._try_to_join(record)
            yield

    def _try_to_join(self, record):
        world, name, may_act = self.world, record.name, self.heartbeats.roster.mandate.may_act
        agent, own = world.hosts[name].agent, self.host.name
        is_found = agent.announced and not {"stalled", "failing"} & {*world.disk.trouble(own)}
        if is_found and agent.awake and world.network.is_up(own, name):
            if record.health == "lost":
                if not may_act:
                    return
                if not agent.admit(self):
                    self.exit(f"{name} refuses it")
                    return
                agent.stop()
            if not self.state.has_workers(name):
                self.record(ev.HostJoined(name, "", 0, "", 0))
                self.heartbeats.add(name)
        elif record.health == "starting" and may_act:
            since = max(self.state.jobs[record.job].started_at, self.witnesses.disk_since)
            timeout = self.state.plan.config.recovery.start_timeout
            view = liveness.NewcomerView(name, timeout, since, is_found)
            if lost := liveness.decide_on_newcomer(view, self.clock.now):
                self.record(lost)
