"""What is known of each job, host and replica. docs/states.md tells what moves each."""

from dataclasses import dataclass, field
from typing import Literal

from meshctl.allocators import JobEnd
from meshctl.diagnosis.records import INFERRED, Source
from meshctl.store import events as ev

PROGRESS_SECONDS = 60
UNSEEN_PROGRESS_SECONDS = 3600  # for a script whose steps cannot be seen

JobPhase = Literal[
    "pending",  # submitted, and waiting for hosts
    "running",  # it has its hosts
    "ended",  # the scheduler says so
]
Health = Literal[
    "starting",  # its job runs, but its agent has not been reached
    "unchecked",  # its agent answers, and it awaits a check
    "good",  # it passed, and may train
    "excluded",  # it failed a check, or the user gave it up
    "lost",  # its agent or its job is gone; it may come back
]
ReplicaPhase = Literal[
    "idle",  # it has no processes
    "starting",  # its workers are being started
    "running",  # all its workers were started
    "failed",  # a worker or a host failed, and the other workers are yet to be stopped
    "stopping",  # its workers have been signalled
    "finished",  # all its workers exited with status 0
]


@dataclass
class Job:
    id: str
    size: int
    phase: JobPhase = "pending"
    submitted_at: float = 0
    started_at: float | None = None
    ends_at: float | None = None  # its time limit
    end: JobEnd | None = None
    released: bool = False  # we have no more use for it, whatever its phase
    allocation: int = 0  # how many renewals the run had begun when it was submitted
    expiring: bool = False  # its limit is near, and the run is moving out of it

    @property
    def live(self) -> bool:
        return self.phase != "ended" and not self.released

    @property
    def is_queued(self) -> bool:
        """Whether it waits for hosts that the run still wants."""
        return self.phase == "pending" and not self.released


@dataclass
class Host:
    name: str
    job: str
    switch: str | None = None
    health: Health = "starting"
    agent: ev.HostJoined | None = None
    settings: ev.HostSettings = field(default_factory=ev.HostSettings)
    group: str | None = None
    reason: str = ""  # why it is excluded or lost; further lines hold the end of its log
    loss: ev.HostLoss | None = None  # how it was last lost, unless with its job
    was_lost_since: bool = False  # it was excluded first, and so keeps that health
    reclaimed: bool = False  # the scheduler is taking it back, after a grace time
    expiring: bool = False  # as its job is
    checked_at: float = 0
    last_seen: float = 0  # of a lost host
    failed_at: list[float] = field(default_factory=list)  # its workers' recent failures
    suspect: bool = False  # workers kept failing here, or were slow, so a spare is preferred
    is_slow: bool = False
    alarms_told: int = 0  # the number of its agent's last alarm
    troubled_paths: dict[str, ev.HostAlarm] = field(default_factory=dict)

    def join(self, agent: ev.HostJoined) -> None:
        if self.agent and self.agent.agent_pid != agent.agent_pid:
            self.alarms_told, self.troubled_paths = 0, {}
        self.health, self.agent, self.reason, self.reclaimed = "unchecked", agent, "", False
        self.was_lost_since = False

    def hear(self, alarm: ev.HostAlarm) -> None:
        self.alarms_told = max(self.alarms_told, alarm.number)
        if alarm.is_over:
            self.troubled_paths.pop(alarm.path, None)
        elif alarm.path:
            self.troubled_paths[alarm.path] = alarm

    @property
    def usable(self) -> bool:
        return self.health not in ("excluded", "lost")

    @property
    def is_gone(self) -> bool:
        """Whether its agent is given up. That of a host that is only excluded still serves."""
        return self.health == "lost" or self.was_lost_since

    @property
    def was_left(self) -> bool:
        """Whether it is gone with a job that the run has moved out of."""
        return self.expiring and self.health == "lost" and self.loss is None

    @property
    def is_spare(self) -> bool:
        return self.usable and not self.group

    @property
    def role(self) -> str:
        return (self.group or "spare") if self.usable else self.health

    @property
    def short_reason(self) -> str:
        return self.reason.partition("\n")[0]


@dataclass
class Replica:
    index: int
    group: str
    phase: ReplicaPhase = "idle"
    incarnation: int = -1  # 0 for its first start
    hosts: list[str] = field(default_factory=list)  # of the latest incarnation
    workers: list[ev.Worker] = field(default_factory=list)
    started_at: float = 0
    step: int | None = None  # of the latest incarnation
    source: Source = "script"  # of that step
    joined_at: float = 0
    torchft_id: str | None = None  # of the latest incarnation, once it has joined
    stall: ev.Stalled | None = None  # that it is in
    behind_at: int | None = None  # the step at which the quorum left it, until it joins again
    leaves_between_steps: bool = False  # of its latest stop
    moving: bool = False  # to the next allocation, until it has started there
    moves: int = 0
    failures: int = 0  # since it last made sustained progress
    furthest_failure: int = -1  # the highest step at which it has failed
    last_failure: ev.ReplicaFailed | None = None
    startup_failures: list[ev.ReplicaFailed] = field(default_factory=list)  # in a row

    @property
    def live(self) -> bool:
        """Whether it may have processes."""
        return self.phase not in ("idle", "finished")

    @property
    def active(self) -> bool:
        """Whether it is meant to be training."""
        return self.phase in ("starting", "running")

    @property
    def restarts(self) -> int:
        return max(0, self.incarnation - self.moves)

    @property
    def holds_the_model(self) -> bool:
        is_up = self.phase in ("running", "finished")
        return is_up and self.step is not None and self.behind_at is None

    def has_progressed(self, now: float) -> bool:
        """Whether it has run long enough, and past their steps, for its failures to be forgiven."""
        lasted = now - self.started_at
        if self.step is None:
            return self.furthest_failure < 0 and lasted >= UNSEEN_PROGRESS_SECONDS
        if self.source in INFERRED and lasted >= UNSEEN_PROGRESS_SECONDS:  # its count may restart
            return True
        return self.step > self.furthest_failure and lasted >= PROGRESS_SECONDS
