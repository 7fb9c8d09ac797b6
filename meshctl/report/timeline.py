"""What a journal says about lost time: each replica's spans, each failure's cost, and goodput."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from msgspec.structs import replace

from meshctl.store import events as ev

_RELATED_SECONDS = 30  # an event this close to a failure may explain it
_CLOCK_STEP_SECONDS = 60  # one writer's time that goes back by more had its clock set

Activity = Literal["starting", "training", "down"]


@dataclass
class Span:
    activity: Activity
    start: float
    end: float


@dataclass
class Failure:
    subject: str
    cause: str
    began: float
    noticed: float | None  # None where the journal has only one time, as for a lost supervisor
    recovered: float | None = None
    host: str = ""
    detail: str = ""
    context: list[str] = field(default_factory=list)  # injected faults and port changes near it


@dataclass
class Timeline:
    start: float
    end: float
    spans: dict[int, list[Span]] = field(default_factory=dict)
    failures: list[Failure] = field(default_factory=list)
    steps: int | None = None

    @property
    def seconds(self) -> float:
        return self.end - self.start

    @property
    def goodput(self) -> float | None:
        """The share of replica time spent training, from the first step to each replica's end."""
        every_span = [span for spans in self.spans.values() for span in spans]
        training = [span for span in every_span if span.activity == "training"]
        if not training:
            return None
        first_step = min(span.start for span in training)
        available = sum(max(0, spans[-1].end - first_step) for spans in self.spans.values())
        trained = sum(span.end - span.start for span in training)
        return trained / available if available else None


def _on_one_clock(events: Sequence[ev.Event]) -> list[ev.Event]:
    """Each writer has its host's clock. Where time would go back, that writer's is moved on."""
    shifts: dict[int, float] = {}  # by epoch
    latest = next((event.time for event in events if event.time), 0)
    moved: list[ev.Event] = []
    for event in events:
        behind = latest - (event.time + shifts.get(event.epoch, 0))
        if event.epoch not in shifts or behind > _CLOCK_STEP_SECONDS:
            shifts[event.epoch] = shifts.get(event.epoch, 0) + max(0, behind)
        shift = shifts[event.epoch]
        when = max(event.time + shift, moved[0].time) if moved else latest
        latest = max(latest, when)
        if isinstance(event, ev.ReplicaFailed) and event.since:
            moved.append(replace(event, time=when, since=event.since + shift))
        else:
            moved.append(replace(event, time=when))
    return moved


def build(events: Sequence[ev.Event], now: float) -> Timeline:
    events = _on_one_clock(events)
    now = max(now, events[-1].time) if events else now
    ended = next((event.time for event in events if isinstance(event, ev.Ending)), now)
    timeline = Timeline(events[0].time if events else now, ended)
    # A script that reports no steps counts as training from the moment that it starts.
    reports_steps = any(isinstance(event, ev.ReplicaJoined) for event in events)
    open_failures: dict[str, list[Failure]] = {}
    started_at: dict[int, float] = {}

    def enter(replica: int, activity: Activity | None, when: float) -> None:
        """End the replica's current span and, unless it has finished, begin the next."""
        spans = timeline.spans.setdefault(replica, [])
        when = min(when, ended)
        if spans:
            current = spans[-1]
            when = max(when, current.start)  # a failure can be dated before the span that it ends
            current.end = min(current.end, when)
        if activity:
            spans.append(Span(activity, when, ended))
        if activity == "training":
            recover(f"replica {replica}", when)

    def fail(failure: Failure) -> None:
        timeline.failures.append(failure)
        open_failures.setdefault(failure.subject, []).append(failure)

    def recover(subject: str, when: float) -> None:
        for failure in open_failures.pop(subject, []):
            failure.recovered = when

    for event in events:
        match event:
            case ev.ReplicaStarting():
                started_at[event.replica] = event.time
                enter(event.replica, "starting", event.time)
            case ev.ReplicaStarted() if not reports_steps:
                enter(event.replica, "training", event.time)
            case ev.ReplicaJoined():
                enter(event.replica, "training", event.time)
                timeline.steps = max(timeline.steps or 0, event.step)
            case ev.Progress(steps=steps) if steps:
                timeline.steps = max(timeline.steps or 0, *steps.values())
            case ev.ReplicaFailed():
                failure = _replica_failure(event, started_at.get(event.replica, timeline.start))
                enter(event.replica, "down", failure.began)
                fail(failure)
            case ev.ReplicaStopped() if event.replica in timeline.spans:
                if timeline.spans[event.replica][-1].activity != "down":
                    enter(event.replica, "down", event.time)
            case ev.ReplicaFinished() if event.replica in timeline.spans:
                enter(event.replica, None, event.time)
            case ev.LighthouseLost():
                fail(Failure("lighthouse", event.reason, began=event.time, noticed=None))
            case ev.LighthouseStarted():
                recover("lighthouse", event.time)
            case ev.SupervisorStarted() if event.epoch > 1:
                cause = f"replaced, now on {event.host}"
                fail(Failure("supervisor", cause, began=event.time, noticed=None))
    _add_context(timeline.failures, events)
    return timeline


def _replica_failure(event: ev.ReplicaFailed, started_at: float) -> Failure:
    # `since` can be by the failed host's clock, so it is believed only where it is possible.
    is_dated = started_at <= event.since <= event.time and event.since
    where = event.host if event.rank is None else f"rank {event.rank} on {event.host}"
    return Failure(
        subject=f"replica {event.replica}",
        cause=f"{where} {event.summary}",
        began=event.since if is_dated else event.time,
        noticed=event.time,
        host=event.host,
        detail=event.detail,
    )


def _add_context(failures: Sequence[Failure], events: Sequence[ev.Event]) -> None:
    for event in events:
        if isinstance(event, ev.PortChanged):
            for failure in failures:
                noticed = failure.noticed or failure.began
                if failure.began - _RELATED_SECONDS <= event.time <= noticed + _RELATED_SECONDS:
                    failure.context.append(f"{event.host} {event.message}")
        elif isinstance(event, ev.Injected):
            failure_after = _first_noticed_after(event.time, failures)
            if failure_after and failure_after.began <= event.time + _RELATED_SECONDS:
                failure_after.context.append(f"injected {event.fault}")


def _first_noticed_after(when: float, failures: Sequence[Failure]) -> Failure | None:
    for failure in failures:
        if (failure.noticed or failure.began) >= when:
            return failure
    return None
