"""A run's state, folded from its events. The policy, `status` and a new supervisor all use it."""

import logging
from collections import deque

from meshctl.config.spec import Plan
from meshctl.diagnosis.records import INFERRED
from meshctl.store import events as ev
from meshctl.store import revisions
from meshctl.store.records import Host, Job, Replica
from meshctl.store.updates import Updates
from meshctl.wire import Address

log = logging.getLogger(__name__)

STARTUP_SECONDS = 120  # a worker that fails sooner, before it reports a step, failed to start
HOST_MEMORY_SECONDS = 1800  # how long a worker's failure counts against its host
_REMEMBERED = 256  # alarms, and failures


class State:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.created_at = 0.0
        self.changed_at = 0.0
        self.jobs: dict[str, Job] = {}
        self.hosts: dict[str, Host] = {}
        self.groups: dict[str, list[str]] = {name: [] for name in plan.groups}
        self.replaced_by: dict[str, str] = {}
        names = plan.groups if plan.config.trainer and not plan.check_only else ()
        self.replicas = [Replica(index, name) for index, name in enumerate(names)]
        self.updates = Updates(self.replicas, revisions.first(plan))
        self.supervisor: ev.SupervisorStarted | None = None
        self.submitting = True  # jobs are being submitted, so not all are known yet
        self.refusals: list[ev.HostsRefused] = []  # in a row
        self.last_loss = 0.0
        self.checking: ev.CheckStarted | None = None
        self.check: ev.Checked | None = None  # this allocation's first
        self.checks = 0
        self.collective_has_worked = False  # between hosts, in any check
        self.ready = False
        self.was_ever_ready = False  # in any allocation
        self.preparing = False
        self.backend: str | None = None
        self.lighthouse: ev.LighthouseStarting | ev.LighthouseStarted | None = None
        self.lighthouses = 0
        self.lighthouse_was_lost = False  # the one before this, rather than moved
        self.lighthouse_startup_failures: list[ev.LighthouseLost] = []
        self.quorum = 0  # the highest quorum id that torchft has used
        self.best_step: int | None = None
        self.has_reported_steps = False  # as against inferred ones
        self.slow_hosts: list[ev.HostSlow] = []
        self.unfit: dict[str, ev.HostAlarm] = {}  # by host, its first alarm that says to leave
        self.recent_alarms: deque[ev.HostAlarm] = deque(maxlen=_REMEMBERED)
        # Only those that count against a host
        self.recent_failures: deque[ev.ReplicaFailed] = deque(maxlen=_REMEMBERED)
        self.model_in_memory = False
        self.has_vaults = False
        self.flush: ev.VaultsFlushing | ev.VaultsFlushed | None = None  # since workers last started
        self.first_failure: ev.ReplicaFailed | None = None
        self.finished: ev.ReplicaFinished | None = None
        self.time_warned: ev.TimeWarned | None = None
        self.time_up: ev.TimeUp | None = None
        self.renewals = 0
        self.supervisor_leaves = False  # by plan
        self.moves_tried: set[type[ev.Event]] = set()  # since the jobs last changed
        self.has_shared_a_host = False  # two of its jobs were given the same one
        self.resubmissions = 0  # by the owner, since the last sustained progress
        self.notices: set[str] = set()
        self.ending: ev.Ending | None = None
        self.ended: ev.Ended | None = None

    def hosts_of(self, group: str) -> list[Host]:
        """In rank order, with any that are lost or excluded and have yet to be replaced."""
        return [self.hosts[name] for name in self.groups[group]]

    def is_whole(self, group: str) -> bool:
        """Whether the group has all its hosts, and they have passed their check."""
        hosts = self.groups[group]
        good = all(self.hosts[name].health == "good" for name in hosts)
        return good and len(hosts) == self.plan.groups[group]

    @property
    def may_mend(self) -> bool:
        """Whether a spare or a check could still fill a gap in a group."""
        return any(host.is_spare or host.health == "unchecked" for host in self.hosts.values())

    def successor(self, host: str) -> str:
        """The host that has this one's place now, or that had it last."""
        while host in self.replaced_by and not (host in self.hosts and self.hosts[host].group):
            host = self.replaced_by[host]
        return host

    @property
    def supervisor_address(self) -> Address | None:
        host = self.hosts.get(self.supervisor.host) if self.supervisor else None
        if self.supervisor and host and host.agent:
            return Address(host.agent.address, self.supervisor.port)
        return None

    @property
    def flush_failure(self) -> str:
        """Why the last checkpoint was not written, if it was not."""
        return self.flush.failure if isinstance(self.flush, ev.VaultsFlushed) else ""

    @property
    def expiring_jobs(self) -> list[Job]:
        return [job for job in self.jobs.values() if job.expiring and job.live]

    def allocation_of(self, job: str) -> int:
        """Version 1 names no job at a time limit, and has one allocation at a time."""
        return self.jobs[job].allocation if job in self.jobs else self.renewals

    def has_workers(self, host: str) -> bool:
        return any(replica.live and host in replica.hosts for replica in self.replicas)

    def apply(self, event: ev.Event) -> None:
        """An event that builds on one that the journal has lost is applied as far as it goes."""
        if self.ended:
            return
        self.changed_at = max(self.changed_at, event.time)
        try:
            self._apply_to_run(event)
            self._apply_to_jobs(event)
            self._apply_to_moves(event)
            self._apply_to_hosts(event)
            self._apply_to_replicas(event)
            self.updates.apply(event)
        except (LookupError, ValueError) as error:
            log.warning("the journal lacks what %s refers to: %r", ev.in_brief(event), error)

    def _apply_to_run(self, event: ev.Event) -> None:
        match event:
            case ev.Created():
                self.created_at = event.time
            case ev.SupervisorStarted():
                # Whatever the last one had only begun is decided again.
                self.supervisor, self.checking = event, None
                self.submitting = self.preparing = False
                if isinstance(self.flush, ev.VaultsFlushing):
                    self.flush = None
                if isinstance(self.lighthouse, ev.LighthouseStarting):
                    self.lighthouse = None
                for replica in self.replicas:
                    if replica.phase in ("starting", "stopping"):
                        replica.phase = "failed"
            case ev.Notice():
                self.notices.add(event.message)
            case ev.Ready():
                self.ready = self.was_ever_ready = True
            case ev.VaultsOpened():
                self.has_vaults = True
            case ev.VaultsFlushing() | ev.VaultsFlushed():
                self.flush = event
            case ev.ReplicaStarting():
                self.flush = None
            case ev.Preparing():
                self.preparing = True
            case ev.Prepared():
                self.preparing, self.backend = False, event.backend
            case ev.LighthouseStarting():
                self.lighthouse = event
                self.lighthouses += 1
            case ev.LighthouseStarted():
                self.lighthouse, self.lighthouse_startup_failures = event, []
            case ev.LighthouseLost():
                if isinstance(self.lighthouse, ev.LighthouseStarting):
                    self.lighthouse_startup_failures.append(event)
                self.lighthouse, self.lighthouse_was_lost = None, True
            case ev.Ended():
                self.ended = event
            case ev.Ending():
                self.ending = self.ending or event

    def _apply_to_jobs(self, event: ev.Event) -> None:
        match event:
            case ev.JobSubmitted():
                self.jobs[event.job] = Job(
                    event.job, event.size, submitted_at=event.time, allocation=self.renewals
                )
            case ev.HostsWanted():
                self.submitting = True
            case ev.Queued():
                self.submitting = False
            case ev.HostsRefused():
                self.submitting = False
                self.refusals.append(event)
            case ev.JobStarted():
                unknown = Job(event.job, len(event.hosts), allocation=self.renewals)
                job = self.jobs.setdefault(event.job, unknown)
                job.phase, job.started_at, self.refusals = "running", event.time, []
                for name in event.hosts:
                    known = self.hosts.get(name)
                    if known is None or known.health == "lost":
                        group = known.group if known else None
                        self.hosts[name] = Host(name, job.id, event.switches.get(name), group=group)
                        self.unfit.pop(name, None)
                    elif known.job != job.id and self.jobs[known.job].live:
                        self.has_shared_a_host = True
            case ev.JobDeadline():
                self.jobs[event.job].ends_at = event.ends_at
            case ev.JobEnded():
                job = self.jobs[event.job]
                job.phase, job.end = "ended", event.kind
                self._lose_job(job, f"its job {job.id} ended ({event.outcome})", event.time)
            case ev.JobReleased():
                job = self.jobs[event.job]
                job.released = True
                self._lose_job(job, f"its job {job.id} was released", event.time)
            case ev.TimeWarned():
                self.time_warned = event
            case ev.TimeUp():
                self.time_up = event
            case ev.Renewing():
                self._renew(event)

    def _renew(self, event: ev.Renewing) -> None:
        for job in self.jobs.values():
            job.released |= job.id not in event.kept
        self.hosts = {name: host for name, host in self.hosts.items() if host.job in event.kept}
        self.groups = {name: [] for name in self.groups}
        self.unfit = {name: alarm for name, alarm in self.unfit.items() if name in self.hosts}
        for host in self.hosts.values():
            host.group = None
            if host.health == "good" and not event.is_checked:
                host.health = "unchecked"
        if event.by_owner:
            self.supervisor = None  # so the next one waits until all jobs are recorded
            self.resubmissions += 1
        else:
            ended = self.allocation_of(self.time_up.job if self.time_up else "")
            self.renewals = max(self.renewals, ended + 1)
        self.supervisor_leaves = bool(self.supervisor and self.supervisor.host not in self.hosts)
        if not event.is_checked:
            self.check = None
        self.time_up = self.lighthouse = self.checking = self.backend = None
        self.ready = self.model_in_memory = self.preparing = False
        self.time_warned = self.finished = None
        for replica in self.replicas:
            if replica.phase == "finished":
                replica.phase = "idle"
        self.submitting = True

    def _apply_to_moves(self, event: ev.Event) -> None:
        match event:
            case ev.OverlapStarted():
                for job in (self.jobs[name] for name in event.jobs):
                    job.expiring, self.renewals = True, max(self.renewals, job.allocation + 1)
                self.hosts = {n: h for n, h in self.hosts.items() if h.group or not h.was_left}
                self.unfit = {n: alarm for n, alarm in self.unfit.items() if n in self.hosts}
                for host in self.hosts.values():
                    host.expiring |= host.job in event.jobs
                self.moves_tried.clear()
            case ev.JobStarted():
                self.moves_tried.clear()
            case ev.JobEnded(kind="cancelled"):
                # To cancel the next allocation is not to stop a run that has its last one still.
                job = self.jobs[event.job]
                job.released |= any(old.allocation < job.allocation for old in self.expiring_jobs)
            case ev.LighthouseMoving():
                self.lighthouse, self.lighthouse_was_lost = None, False
                self.moves_tried.add(type(event))
            case ev.SupervisorMoving():
                self.supervisor_leaves = True
                self.moves_tried.add(type(event))
            case ev.SupervisorStarted():
                self.supervisor_leaves = False
            case ev.ReplicaMoving():
                self.replicas[event.replica].moving = True
            case ev.ReplicaFailed():
                self.replicas[event.replica].moving = False
            case ev.ReplicaStarting():
                replica = self.replicas[event.replica]
                if replica.moving:
                    replica.moves += 1
                replica.moving = False

    def _lose_job(self, job: Job, reason: str, when: float) -> None:
        for host in self.hosts.values():
            if host.job == job.id and host.usable:
                host.health, host.reason, host.last_seen = "lost", reason, when
                host.reclaimed, host.loss = job.end == "preempted", None
                self.last_loss = when
            elif host.job == job.id and host.health == "excluded":
                host.was_lost_since = True

    def _apply_to_hosts(self, event: ev.Event) -> None:
        hosts = self.hosts
        match event:
            case ev.HostJoined(host=name) if name in hosts:
                hosts[name].join(event)
            case ev.HostAlarm(host=name) if name in hosts:
                hosts[name].hear(event)
                self.recent_alarms.append(event)
                if event.response == "leave":
                    self.unfit.setdefault(name, event)
            case ev.HostLost(host=name) if name in hosts and hosts[name].usable:
                hosts[name].health, hosts[name].reason = "lost", event.reason
                hosts[name].last_seen = event.since or event.time
                hosts[name].loss = event.kind
                hosts[name].reclaimed = event.kind == "reclaimed"
                self.last_loss = event.time
            case ev.HostLost(host=name) if name in hosts and hosts[name].health == "excluded":
                hosts[name].was_lost_since, hosts[name].loss = True, event.kind
            case ev.HostExcluded(host=name) if name in hosts:
                hosts[name].was_lost_since = hosts[name].is_gone
                hosts[name].health, hosts[name].reason = "excluded", event.reason
                self.last_loss = event.time
            case ev.HostSuspected(host=name):
                hosts[name].health, hosts[name].suspect = "unchecked", True
                hosts[name].failed_at = []
            case ev.HostSlow(host=name):
                hosts[name].suspect = hosts[name].is_slow = True
                self.slow_hosts.append(event)
            case ev.CheckStarted():
                self.checking = event
            case ev.Checked():
                self.checks = event.number
                self.collective_has_worked |= event.collective_passed
                if not event.requested:
                    self._apply_check(event)
            case ev.Placed():
                self._place(event)
            case ev.Swapped():
                self._swap(event)

    def _apply_check(self, event: ev.Checked) -> None:
        self.checking, self.check = None, self.check or event
        for name, settings in event.passed.items():
            host = self.hosts.get(name)
            if host and host.health == "unchecked":
                host.health, host.settings, host.checked_at = "good", settings, event.time
        for name, reason in event.failed.items():
            host = self.hosts.get(name)
            if host and host.usable:
                host.health, host.reason, self.last_loss = "excluded", reason, event.time

    def _place(self, event: ev.Placed) -> None:
        placed = [self.hosts[name] for name in event.hosts]
        for name in set(self.groups[event.group]) - set(event.hosts):
            self.hosts[name].group = None
        self.groups[event.group] = list(event.hosts)
        overlap = self.plan.config.recovery.overlap
        for host in placed:
            has_stood_by = overlap and not host.group and event.time - host.checked_at > overlap
            if self.ready and has_stood_by:
                host.health = "unchecked"
            host.group = event.group

    def _swap(self, event: ev.Swapped) -> None:
        new, members = self.hosts[event.new], self.groups[event.group]
        if new.group:
            self.groups[new.group].remove(new.name)
        new.group, new.suspect, new.is_slow = event.group, False, False
        if self.ready:  # it may have stood by for days
            new.health = "unchecked"
        if event.old is None:
            members.append(new.name)
        else:
            members[members.index(event.old)] = new.name
            self.hosts[event.old].group = None
            self.replaced_by[event.old] = new.name
        self.replaced_by.pop(new.name, None)

    def _apply_to_replicas(self, event: ev.Event) -> None:
        match event:
            case ev.ReplicaStarting():
                replica = self.replicas[event.replica]
                replica.phase, replica.incarnation = "starting", event.incarnation
                replica.hosts, replica.workers = list(self.groups[replica.group]), []
                replica.started_at, replica.step = event.time, None
                replica.behind_at = replica.stall = replica.torchft_id = None
                for name in replica.hosts:
                    self.hosts[name].suspect = self.hosts[name].is_slow = False
            case ev.ReplicaStarted():
                replica = self.replicas[event.replica]
                replica.workers = event.workers
                if replica.phase == "starting":
                    replica.phase = "running"
            case ev.ReplicaJoined():
                self._join(self.replicas[event.replica], event)
            case ev.Stalled() | ev.Unstalled():
                for index in event.replicas:
                    self.replicas[index].stall = event if isinstance(event, ev.Stalled) else None
            case ev.ReplicaBehind():
                self.replicas[event.replica].behind_at = event.step
            case ev.Progress():
                self.quorum = max(self.quorum, event.quorum)
                for index, step in event.steps.items():
                    self._reach(index, step)
            case ev.ReplicaFailed():
                self._fail(self.replicas[event.replica], event)
            case ev.ReplicaStopping():
                replica = self.replicas[event.replica]
                if replica.phase == "running" and replica.has_progressed(event.time):
                    replica.failures = self.resubmissions = 0
                    replica.startup_failures = []
                replica.phase, replica.leaves_between_steps = "stopping", event.between_steps
            case ev.ReplicaStopped():
                self.replicas[event.replica].phase = "idle"
            case ev.ReplicaFinished():
                self.replicas[event.replica].phase = "finished"
                self.finished = self.finished or event
            case ev.StateLost():
                self.model_in_memory = False

    def _join(self, replica: Replica, event: ev.ReplicaJoined) -> None:
        self.model_in_memory = True
        if replica.step is None:
            replica.joined_at = event.time
        replica.source, replica.behind_at = event.source, None
        replica.torchft_id = event.torchft_id or replica.torchft_id
        if event.source not in INFERRED:
            if not self.has_reported_steps:  # what was inferred may have been another count
                self.best_step = None
            self.has_reported_steps, replica.startup_failures = True, []
        self._reach(event.replica, event.step)

    def _reach(self, index: int, step: int) -> None:
        self.replicas[index].step = step
        self.best_step = max(step, self.best_step or 0)

    def _fail(self, replica: Replica, event: ev.ReplicaFailed) -> None:
        replica.phase, replica.last_failure = "failed", event
        if self.updates.is_to_blame(event):
            return
        if replica.has_progressed(event.since or event.time):
            replica.failures = self.resubmissions = 0
        replica.failures += 1
        if replica.step is not None and replica.step > replica.furthest_failure:
            replica.furthest_failure, replica.startup_failures = replica.step, []
        self.first_failure = self.first_failure or event
        has_reported = replica.step is not None and replica.source not in INFERRED
        early = not has_reported and event.time - replica.started_at < STARTUP_SECONDS
        if event.kind == "host":
            return
        replica.startup_failures = [*replica.startup_failures, event] if early else []
        host = self.hosts.get(event.host)
        if host and event.cause not in ("memory", "disk"):
            self.recent_failures.append(event)
            recent = [when for when in host.failed_at if event.time - when < HOST_MEMORY_SECONDS]
            host.failed_at = [*recent, event.time][-_REMEMBERED:]
