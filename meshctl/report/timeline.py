"""What a journal says about lost time: each replica's spans, each failure's cost, and goodput."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshctl.store import events as ev

_RELATED_SECONDS = 30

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
    noticed: float | None  # unknown for a supervisor, which leaves no word of its own end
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
        training = [s for spans in self.spans.values() for s in spans if s.activity == "training"]
        if not training:
            return None
        first = min(span.start for span in training)
        total = sum(max(0, spans[-1].end - first) for spans in self.spans.values())
        return sum(span.end - span.start for span in training) / total if total else None


def build(events: Sequence[ev.Event], now: float) -> Timeline:
    ended = next((event.time for event in events if isinstance(event, ev.Ending)), now)
    line = Timeline(events[0].time if events else now, ended)
    # A script that reports no steps counts as training from the moment that it starts.
    reports = any(isinstance(event, ev.ReplicaJoined) for event in events)
    open_failures: dict[str, list[Failure]] = {}

    def enter(replica: int, activity: Activity | None, when: float) -> None:
        spans = line.spans.setdefault(replica, [])
        when = min(max(when, spans[-1].start if spans else when), ended)
        if spans:
            spans[-1].end = min(spans[-1].end, when)
        if activity:
            spans.append(Span(activity, when, ended))
        if activity == "training":
            recover(f"replica {replica}", when)

    def fail(failure: Failure) -> None:
        line.failures.append(failure)
        open_failures.setdefault(failure.subject, []).append(failure)

    def recover(subject: str, when: float) -> None:
        for failure in open_failures.pop(subject, []):
            failure.recovered = when

    for event in events:
        match event:
            case ev.ReplicaStarting():
                enter(event.replica, "starting", event.time)
            case ev.ReplicaStarted() if not reports:
                enter(event.replica, "training", event.time)
            case ev.ReplicaJoined():
                enter(event.replica, "training", event.time)
                line.steps = max(line.steps or 0, event.step)
            case ev.Progress(steps=steps) if steps:
                line.steps = max(line.steps or 0, *steps.values())
            case ev.ReplicaFailed():
                began = min(event.since or event.time, event.time)
                enter(event.replica, "down", began)
                where = event.host if event.rank is None else f"rank {event.rank} on {event.host}"
                cause, subject = f"{where} {event.summary}", f"replica {event.replica}"
                fail(Failure(subject, cause, began, event.time, None, event.host, event.detail))
            case ev.ReplicaStopped() if line.spans[event.replica][-1].activity != "down":
                enter(event.replica, "down", event.time)
            case ev.ReplicaFinished():
                enter(event.replica, None, event.time)
            case ev.LighthouseLost():
                fail(Failure("lighthouse", event.reason, event.time, None))
            case ev.LighthouseStarted():
                recover("lighthouse", event.time)
            case ev.SupervisorStarted() if event.epoch > 1:
                fail(Failure("supervisor", f"replaced, now on {event.host}", event.time, None))
    _add_context(line.failures, events)
    return line


def _add_context(failures: Sequence[Failure], events: Sequence[ev.Event]) -> None:
    for event in events:
        if isinstance(event, ev.PortChanged):
            for failure in failures:
                noticed = failure.noticed or failure.began
                if failure.began - _RELATED_SECONDS <= event.time <= noticed + _RELATED_SECONDS:
                    failure.context.append(f"{event.host} {event.message}")
        elif isinstance(event, ev.Injected):
            after = (f for f in failures if (f.noticed or f.began) >= event.time)
            if (hit := next(after, None)) and hit.began <= event.time + _RELATED_SECONDS:
                hit.context.append(f"injected {event.fault}")
