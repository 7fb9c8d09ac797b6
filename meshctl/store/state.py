"""A run's state, folded from its events. The policy, `status` and a new supervisor all use it."""

from dataclasses import dataclass, field
from typing import Literal

from meshctl.config.spec import Plan
from meshctl.store import events as ev

STARTUP_SECONDS = 120  # a worker that fails sooner, before any step, failed to start
TAKEN_BACK = "the scheduler is taking it back"
STRIKE_SECONDS = 1800  # how long a failure counts against its host


@dataclass
class Job:
    id: str
    size: int
    phase: Literal["pending", "running", "ended"] = "pending"
    started_at: float | None = None
    ends_at: float | None = None
    outcome: str = ""
    released: bool = False

    @property
    def live(self) -> bool:
        return self.phase != "ended" and not self.released


@dataclass
class Host:
    name: str
    job: str
    switch: str | None = None
    health: Literal["starting", "unchecked", "good", "excluded", "lost"] = "starting"
    agent: ev.HostJoined | None = None
    settings: ev.HostSettings = field(default_factory=ev.HostSettings)
    group: str | None = None
    reason: str = ""  # why it is excluded or lost
    since: float = 0  # a lost host's last sign of life
    strikes: list[float] = field(default_factory=list)
    suspect: bool = False

    @property
    def usable(self) -> bool:
        return self.health not in ("excluded", "lost")

    @property
    def role(self) -> str:
        return (self.group or "spare") if self.usable else self.health


@dataclass
class Replica:
    index: int
    group: str
    phase: Literal["idle", "starting", "running", "failed", "stopping", "finished"] = "idle"
    incarnation: int = -1
    hosts: list[str] = field(default_factory=list)  # of the latest incarnation
    workers: list[ev.Worker] = field(default_factory=list)
    started_at: float = 0
    step: int | None = None  # of the latest incarnation
    failures: int = 0
    last_failure: ev.ReplicaFailed | None = None
    false_starts: list[ev.ReplicaFailed] = field(default_factory=list)  # in a row

    @property
    def live(self) -> bool:
        return self.phase not in ("idle", "finished")

    @property
    def active(self) -> bool:
        return self.phase in ("starting", "running")


class State:
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.created_at = 0.0
        self.jobs: dict[str, Job] = {}
        self.hosts: dict[str, Host] = {}
        self.groups: dict[str, list[str]] = {name: [] for name in plan.groups}
        self.replaced_by: dict[str, str] = {}
        names = plan.groups if plan.config.trainer and not plan.check_only else ()
        self.replicas = [Replica(index, name) for index, name in enumerate(names)]
        self.supervisor: ev.SupervisorStarted | None = None
        self.submitting = True
        self.refusals: list[ev.HostsRefused] = []  # in a row
        self.last_loss = 0.0
        self.checking: ev.CheckStarted | None = None
        self.check: ev.Checked | None = None  # this allocation's first
        self.checks = 0
        self.ready = False
        self.preparing = False
        self.backend: str | None = None
        self.lighthouse: ev.LighthouseStarting | ev.LighthouseStarted | None = None
        self.lighthouses = 0
        self.lighthouse_false_starts: list[ev.LighthouseLost] = []
        self.quorum = 0
        self.best_step: int | None = None
        self.model_in_memory = False
        self.first_failure: ev.ReplicaFailed | None = None
        self.finished: ev.ReplicaFinished | None = None
        self.time_up: ev.TimeUp | None = None
        self.renewals = 0
        self.ending: ev.Ending | None = None
        self.ended: ev.Ended | None = None

    def is_whole(self, group: str) -> bool:
        hosts = self.groups[group]
        good = all(self.hosts[name].health == "good" for name in hosts)
        return good and len(hosts) == self.plan.groups[group]

    def apply(self, event: ev.Event) -> None:
        if not self.ended:
            self._apply_to_run(event)
            self._apply_to_jobs(event)
            self._apply_to_hosts(event)
            self._apply_to_replicas(event)

    def _apply_to_run(self, event: ev.Event) -> None:
        match event:
            case ev.Created():
                self.created_at = event.time
            case ev.SupervisorStarted():
                # Whatever the last one had only begun is decided again.
                self.supervisor, self.checking = event, None
                self.submitting = self.preparing = False
                if isinstance(self.lighthouse, ev.LighthouseStarting):
                    self.lighthouse = None
                for replica in self.replicas:
                    if replica.phase in ("starting", "stopping"):
                        replica.phase = "failed"
            case ev.Ready():
                self.ready = True
            case ev.Preparing():
                self.preparing = True
            case ev.Prepared():
                self.preparing, self.backend = False, event.backend
            case ev.LighthouseStarting():
                self.lighthouse = event
                self.lighthouses += 1
            case ev.LighthouseStarted():
                self.lighthouse, self.lighthouse_false_starts = event, []
            case ev.LighthouseLost():
                if isinstance(self.lighthouse, ev.LighthouseStarting):
                    self.lighthouse_false_starts.append(event)
                self.lighthouse = None
            case ev.Ended():
                self.ended = event
            case ev.Ending():
                self.ending = self.ending or event

    def _apply_to_jobs(self, event: ev.Event) -> None:
        match event:
            case ev.JobSubmitted():
                self.jobs[event.job] = Job(event.job, event.size)
            case ev.HostsWanted():
                self.submitting = True
            case ev.Queued():
                self.submitting = False
            case ev.HostsRefused():
                self.submitting = False
                self.refusals.append(event)
            case ev.JobStarted():
                job = self.jobs.setdefault(event.job, Job(event.job, len(event.hosts)))
                job.phase, job.started_at, self.refusals = "running", event.time, []
                for name in event.hosts:
                    known = self.hosts.get(name)
                    if known is None or known.health == "lost":
                        group = known.group if known else None
                        self.hosts[name] = Host(name, job.id, event.switches.get(name), group=group)
            case ev.JobDeadline():
                self.jobs[event.job].ends_at = event.ends_at
            case ev.JobEnded():
                job = self.jobs[event.job]
                job.phase, job.outcome = "ended", event.outcome
                self._lose_job(job, f"its job {job.id} ended ({job.outcome})", event.time)
            case ev.JobReleased():
                job = self.jobs[event.job]
                job.released = True
                self._lose_job(job, f"its job {job.id} was released", event.time)
            case ev.TimeUp():
                self.time_up = event
            case ev.Renewing():
                for job in self.jobs.values():
                    job.released = True
                self.hosts, self.groups = {}, {name: [] for name in self.groups}
                self.time_up = self.lighthouse = self.check = self.checking = self.backend = None
                self.ready = self.model_in_memory = self.preparing = False
                self.submitting = True
                self.renewals += 1

    def _lose_job(self, job: Job, reason: str, when: float) -> None:
        for host in self.hosts.values():
            if host.job == job.id and host.usable:
                host.health, host.reason, host.since = "lost", reason, when
                self.last_loss = when

    def _apply_to_hosts(self, event: ev.Event) -> None:
        hosts = self.hosts
        match event:
            case ev.HostJoined(host=name) if name in hosts:
                hosts[name].health, hosts[name].agent, hosts[name].reason = "unchecked", event, ""
            case ev.HostLost(host=name) if name in hosts and hosts[name].usable:
                hosts[name].health, hosts[name].reason = "lost", event.reason
                hosts[name].since, self.last_loss = event.since or event.time, event.time
            case ev.HostExcluded(host=name) if name in hosts:
                hosts[name].health, hosts[name].reason = "excluded", event.reason
                self.last_loss = event.time
            case ev.HostSuspected(host=name):
                hosts[name].health, hosts[name].suspect, hosts[name].strikes = "unchecked", True, []
            case ev.CheckStarted():
                self.checking = event
            case ev.Checked():
                self.checks = event.number
                if not event.requested:
                    self._apply_check(event)
            case ev.Placed():
                self.groups[event.group] = list(event.hosts)
                for name in event.hosts:
                    hosts[name].group = event.group
            case ev.Swapped():
                self._swap(event)

    def _apply_check(self, event: ev.Checked) -> None:
        self.checking, self.check = None, self.check or event
        for name, settings in event.passed.items():
            if (host := self.hosts.get(name)) and host.health == "unchecked":
                host.health, host.settings = "good", settings
        for name, reason in event.failed.items():
            if (host := self.hosts.get(name)) and host.usable:
                host.health, host.reason, self.last_loss = "excluded", reason, event.time

    def _swap(self, event: ev.Swapped) -> None:
        new, members = self.hosts[event.new], self.groups[event.group]
        if new.group:
            self.groups[new.group].remove(new.name)
        new.group, new.suspect = event.group, False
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
                for name in replica.hosts:
                    self.hosts[name].suspect = False
            case ev.ReplicaStarted():
                replica = self.replicas[event.replica]
                replica.workers = event.workers
                if replica.phase == "starting":
                    replica.phase = "running"
            case ev.ReplicaJoined():
                self.model_in_memory = True
                self.replicas[event.replica].false_starts = []
                self._reach(event.replica, event.step)
            case ev.Progress():
                self.quorum = max(self.quorum, event.quorum)
                for index, step in event.steps.items():
                    self._reach(index, step)
            case ev.ReplicaFailed():
                self._fail(self.replicas[event.replica], event)
            case ev.ReplicaStopping():
                self.replicas[event.replica].phase = "stopping"
            case ev.ReplicaStopped():
                self.replicas[event.replica].phase = "idle"
            case ev.ReplicaFinished():
                self.replicas[event.replica].phase = "finished"
                self.finished = self.finished or event
            case ev.StateLost():
                self.model_in_memory = False

    def _reach(self, index: int, step: int) -> None:
        self.replicas[index].step = step
        self.best_step = max(step, self.best_step or 0)

    def _fail(self, replica: Replica, event: ev.ReplicaFailed) -> None:
        replica.phase, replica.last_failure = "failed", event
        replica.failures += 1
        self.first_failure = self.first_failure or event
        early = replica.step is None and event.time - replica.started_at < STARTUP_SECONDS
        if event.kind == "host":
            return
        replica.false_starts = [*replica.false_starts, event] if early else []
        if host := self.hosts.get(event.host):
            recent = [when for when in host.strikes if event.time - when < STRIKE_SECONDS]
            host.strikes = [*recent, event.time]
