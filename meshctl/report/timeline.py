"""What a journal tells of a run's course: its allocations, each replica's stints, its failures."""

import bisect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec.structs import replace

from meshctl.diagnosis.records import INFERRED, Source
from meshctl.store import events as ev

_RELATED_SECONDS = 30  # an event this close to a failure may explain it
_CLOCK_STEP_SECONDS = 60  # one writer's time that goes back by more had its clock set


class Mark(NamedTuple):
    time: float
    step: int


class Reading(NamedTuple):
    time: float
    step: int
    value: float | None  # None if it was not finite


@dataclass
class Failure:
    subject: str
    kind: str  # a ReplicaFailed's, or else the subject
    cause: str
    began: float
    noticed: float | None  # None where the journal has only one time, as for a lost supervisor
    recovered: float | None = None  # at the next step
    host: str = ""
    detail: str = ""
    context: list[str] = field(default_factory=list)  # what else happened near it
    cause_code: ev.Cause = "unknown"


@dataclass
class Stint:
    """One incarnation of a replica."""

    replica: int
    start: float
    is_restart: bool  # and not the first in its allocation
    is_move: bool = False  # a restart by plan, in the next allocation
    running_at: float | None = None
    end: float | None = None
    source: Source = "script"
    marks: list[Mark] = field(default_factory=list)  # its first step, its last, and some between
    step_seconds: float | None = None  # at its quickest
    gaps: list[ev.Gap] = field(default_factory=list)
    stalls: list[tuple[float, float | None]] = field(default_factory=list)  # that were warned of
    failure: Failure | None = None

    def time_of(self, step: int) -> float:
        """When it reached one of its steps, as well as its marks tell."""
        index = bisect.bisect_left(self.marks, step, key=lambda mark: mark.step)
        before, after = self.marks[max(0, index - 1)], self.marks[min(index, len(self.marks) - 1)]
        share = (step - before.step) / (after.step - before.step) if after.step > before.step else 0
        return before.time + share * (after.time - before.time)


@dataclass
class Allocation:
    hosts: int
    start: float
    end: float | None = None
    succeeds: list["Allocation"] = field(default_factory=list)  # expiring ones, held beside it


@dataclass
class Timeline:
    start: float
    end: float
    has_ended: bool = False
    ready_at: float | None = None
    allocations: list[Allocation] = field(default_factory=list)
    stints: list[Stint] = field(default_factory=list)  # in the order of their starts
    failures: list[Failure] = field(default_factory=list)  # in the order in which they began
    warnings: list[ev.Event] = field(default_factory=list)  # stalls, stragglers, the loss, alarms
    moves: list[float] = field(default_factory=list)  # when a replica or lighthouse left by plan
    numbers: dict[str, list[Reading]] = field(default_factory=dict)  # given to `progress`

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def steps(self) -> int | None:
        return max((mark.step for stint in self.stints for mark in stint.marks), default=None)


def build(events: Sequence[ev.Event], now: float, *, has_ended: bool = False) -> Timeline:
    events = _on_one_clock(events)
    now = max(now, events[-1].time) if events else now
    ended = next((event.time for event in events if isinstance(event, ev.Ended)), None)
    start = events[0].time if events else now
    reader = _Reader(Timeline(start, now if ended is None else ended, has_ended or bool(ended)))
    alarms = [event for event in events if isinstance(event, ev.HostAlarm)]
    for event in events:
        reader.read(
            ev.with_last_words(event, alarms) if isinstance(event, ev.ReplicaFailed) else event
        )
    timeline = reader.timeline
    timeline.failures.sort(key=lambda failure: failure.began)
    _add_context(timeline.failures, events)
    _time_the_lighthouses(timeline)
    return timeline


class _Reader:
    def __init__(self, timeline: Timeline) -> None:
        self.timeline = timeline
        self._jobs: dict[str, Allocation] = {}
        self._stints: dict[int, Stint] = {}  # each replica's latest
        self._have_started: set[int] = set()  # in this allocation
        self._expiring: list[Allocation] = []
        self._moving: set[int] = set()
        self._offsets: dict[int, int] = {}  # of counts that have begun anew, from an unknown step
        self._reached: dict[int, int] = {}
        self._open_failures: dict[str, list[Failure]] = {}
        self._supervisor = ""  # its host

    def read(self, event: ev.Event) -> None:
        self._read_allocation(event)
        self._read_service(event)
        if isinstance(event, ev.ReplicaStarting):
            self._begin(event)
        elif isinstance(event, ev.Progress):
            self._read_progress(event)
        elif isinstance(event, ev.Stalled | ev.Unstalled):
            self._read_stall(event)
        elif stint := self._stints.get(getattr(event, "replica", -1)):
            self._read_replica(event, stint)
        if isinstance(event, ev.Stalled | ev.Straggling | ev.LossWentWrong | ev.HostAlarm):
            self.timeline.warnings.append(event)

    def _read_allocation(self, event: ev.Event) -> None:
        match event:
            case ev.JobStarted() if event.job not in self._jobs:
                is_dated = self.timeline.start <= event.since <= event.time
                job = Allocation(len(event.hosts), event.since if is_dated else event.time)
                job.succeeds = self._expiring = [old for old in self._expiring if old.end is None]
                self.timeline.allocations.append(self._jobs.setdefault(event.job, job))
            case ev.JobEnded() | ev.JobReleased() if event.job in self._jobs:
                self._jobs[event.job].end = self._jobs[event.job].end or event.time
            case ev.OverlapStarted():
                self._expiring = [*self._expiring, *filter(None, map(self._jobs.get, event.jobs))]
            case ev.Renewing():
                self._have_started.clear()
                self._moving.clear()
                for name, job in self._jobs.items():
                    if name not in event.kept:
                        job.end = job.end or event.time
            case ev.Ready():
                self.timeline.ready_at = self.timeline.ready_at or event.time

    def _read_service(self, event: ev.Event) -> None:
        match event:
            case ev.LighthouseLost():
                self._fail(Failure("lighthouse", "lighthouse", event.reason, event.time, None))
            case ev.LighthouseStarted():
                self._recover("lighthouse", event.time)
            case ev.LighthouseMoving() | ev.ReplicaMoving():
                self.timeline.moves.append(event.time)
            case ev.SupervisorStarted():
                if event.epoch > 1 and not event.planned:
                    was = f" on {self._supervisor}" if self._supervisor else ""
                    cause = f"lost{was}, and replaced on {event.host}"
                    self._fail(Failure("supervisor", "supervisor", cause, event.time, None))
                self._supervisor = event.host

    def _begin(self, event: ev.ReplicaStarting) -> None:
        if earlier := self._stints.get(event.replica):
            earlier.end = earlier.end or event.time
        stint = Stint(event.replica, event.time, event.replica in self._have_started)
        stint.is_move = event.replica in self._moving
        self._moving.discard(event.replica)
        self._stints[event.replica] = stint
        self._have_started.add(event.replica)
        self.timeline.stints.append(stint)

    def _read_replica(self, event: ev.Event, stint: Stint) -> None:
        match event:
            case ev.ReplicaStarted():
                stint.running_at = event.time
            case ev.ReplicaJoined():
                self._join(event, stint)
            case ev.ReplicaMoving():
                self._moving.add(event.replica)
            case ev.ReplicaFailed():
                self._moving.discard(event.replica)
                stint.failure = failure = _replica_failure(event, stint.start)
                stint.end = stint.end or event.time
                stint.marks = [Mark(min(m.time, failure.began), m.step) for m in stint.marks]
                self._fail(failure)
            case ev.ReplicaStopped() | ev.ReplicaFinished():
                stint.end = stint.end or event.time
                if isinstance(event, ev.ReplicaFinished):  # so what it last did was no hang
                    stint.stalls = [stall for stall in stint.stalls if stall[1] is not None]

    def _join(self, event: ev.ReplicaJoined, stint: Stint) -> None:
        is_first = not stint.marks
        if stint.marks and stint.source in INFERRED and event.source not in INFERRED:
            stint.marks = [Mark(stint.marks[0].time, event.step)]  # the time was spent training
        is_relative = event.source == "optimizer since start"
        self._offsets[stint.replica] = self._reached.get(stint.replica, 0) if is_relative else 0
        stint.source = event.source
        self._mark(stint, event.time, event.step)
        if is_first:
            self._recover(f"replica {stint.replica}", event.time)

    def _mark(self, stint: Stint, when: float, step: int) -> None:
        earliest = stint.marks[-1].time if stint.marks else stint.start
        latest = stint.failure.began if stint.failure else self.timeline.end
        step += self._offsets.get(stint.replica, 0)
        self._reached[stint.replica] = step
        stint.marks.append(Mark(max(earliest, min(when, latest)), step))

    def _read_progress(self, event: ev.Progress) -> None:
        marks = []
        for replica, step in event.steps.items():
            if (stint := self._stints.get(replica)) and stint.marks:
                self._mark(stint, event.times.get(replica, event.time), step)
                times = filter(None, (stint.step_seconds, event.step_seconds))
                stint.step_seconds = min(times, default=None)
                marks.append(stint.marks[-1])
        for gap in event.gaps:
            if stint := self._stints.get(gap.replica):
                stint.gaps.append(gap)
        if marks:
            for name, value in event.numbers.items():
                self.timeline.numbers.setdefault(name, []).append(Reading(*max(marks), value))

    def _read_stall(self, event: ev.Stalled | ev.Unstalled) -> None:
        for stint in filter(None, map(self._stints.get, event.replicas)):
            if isinstance(event, ev.Stalled):
                stint.stalls.append((event.since, None))
            elif stint.stalls:
                stint.stalls[-1] = stint.stalls[-1][0], event.time

    def _fail(self, failure: Failure) -> None:
        self.timeline.failures.append(failure)
        self._open_failures.setdefault(failure.subject, []).append(failure)

    def _recover(self, subject: str, when: float) -> None:
        for failure in self._open_failures.pop(subject, []):
            failure.recovered = when


def _on_one_clock(events: Sequence[ev.Event]) -> list[ev.Event]:
    """Each writer has its host's clock. Where time would go back, that writer's is moved on."""
    shifts: dict[int, float] = {}  # by epoch
    latest = next((event.time for event in events if event.time), 0)
    moved: list[ev.Event] = []
    for event in events:
        behind = latest - (event.time + shifts.get(event.epoch, 0))
        is_backdated = isinstance(event, ev.ReplicaJoined)
        if event.epoch not in shifts or (behind > _CLOCK_STEP_SECONDS and not is_backdated):
            shifts[event.epoch] = shifts.get(event.epoch, 0) + max(0, behind)
        shift = shifts[event.epoch]
        when = max(event.time + shift, moved[0].time) if moved else latest
        latest = max(latest, when)
        moved.append(replace(_shifted(event, shift) if shift else event, time=when))
    return moved


def _shifted(event: ev.Event, shift: float) -> ev.Event:
    """The event with `shift` added to each of its times, other than `time` itself."""
    if isinstance(event, ev.ReplicaFailed | ev.Stalled | ev.JobStarted) and event.since:
        return replace(event, since=event.since + shift)
    if isinstance(event, ev.Progress):
        times = {replica: when + shift for replica, when in event.times.items()}
        gaps = [replace(gap, start=gap.start + shift, end=gap.end + shift) for gap in event.gaps]
        return replace(event, times=times, gaps=gaps)
    return event


def _replica_failure(event: ev.ReplicaFailed, started_at: float) -> Failure:
    # `since` can be by the failed host's clock, so it is believed only where it is possible.
    is_dated = started_at <= event.since <= event.time and event.since
    where = event.host if event.rank is None else f"rank {event.rank} on {event.host}"
    diagnosis = event.diagnosis.summary if event.diagnosis and event.host else ""
    return Failure(
        subject=f"replica {event.replica}",
        kind=event.kind,
        cause=f"{where} {event.summary}".strip(),
        began=event.since if is_dated else event.time,
        noticed=event.time,
        host=event.host,
        detail=f"{diagnosis}\n\n{event.detail}".strip("\n"),
        cause_code=event.cause,
    )


def _time_the_lighthouses(timeline: Timeline) -> None:
    """A new one has recovered when the steps that waited for it have been taken."""
    lost = [f for f in timeline.failures if f.kind == "lighthouse" and f.recovered]
    gaps = [gap for stint in timeline.stints for gap in stint.gaps] if lost else []
    for failure in lost:
        started = failure.recovered or 0
        ends = (gap.end for gap in gaps if gap.start <= started <= gap.end)
        failure.recovered = min(ends, default=started)


def _near(event: ev.Event, failures: Sequence[Failure]) -> Iterator[Failure]:
    for failure in failures:
        noticed = failure.noticed or failure.began
        if failure.began - _RELATED_SECONDS <= event.time <= noticed + _RELATED_SECONDS:
            yield failure


def _add_context(failures: Sequence[Failure], events: Sequence[ev.Event]) -> None:
    for event in events:
        if isinstance(event, ev.PortChanged):
            for failure in _near(event, failures):
                failure.context.append(f"{event.host} {event.message}")
        elif isinstance(event, ev.HostAlarm) and not event.is_over:
            for failure in _near(event, failures):
                if failure.host == event.host and failure.cause_code == "unknown":
                    when = "later" if event.time > (failure.noticed or failure.began) else "earlier"
                    failure.context.append(f"{when}, {event.message}")
        elif isinstance(event, ev.Injected):
            later = (f for f in failures if (f.noticed or f.began) >= event.time)
            first = min(later, key=lambda f: f.noticed or f.began, default=None)
            if first and first.began <= event.time + _RELATED_SECONDS:
                first.context.append(f"injected {event.fault}")
