"""A run's timeline, in the terminal and as an HTML page."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.client.status import Status
from meshctl.report import page, terminal, timeline_chart
from meshctl.report.timeline import Failure, Span, Timeline

_BAR_CELLS = 60
# Each activity's character and colour in the terminal, worst first.
_SYMBOLS = {"down": ("x", "red"), "starting": ("-", "yellow"), "training": ("#", "green")}
_HEADINGS = ("At", "What", "Detect", "Recover", "First cause")
_MAX_CONTEXT = 3  # related events, shown after a failure's cause
_PRECISE_BELOW_SECONDS = 10  # a shorter delay is shown to the hundredth


@dataclass(frozen=True)
class _FailureRow:
    at: str
    subject: str
    time_to_detect: str | None
    time_to_recover: str | None
    cause: str
    detail: str  # only the page has room for it


def in_terminal(status: Status, timeline: Timeline) -> RenderableType:
    title = Text.assemble((status.name, "bold"), " ", terminal.mark(status.state))
    title.append(f": {_totals(timeline)}")
    parts: list[RenderableType] = [title]
    if status.cause:
        parts.append(Text(terminal.clean(status.cause)))
    if timeline.spans:
        bars = [
            (f"replica {replica}", _bar(timeline, spans))
            for replica, spans in sorted(timeline.spans.items())
        ]
        legend = Text("# training   - starting   x down", "dim")
        parts += ["", terminal.table(("", ""), [*bars, ("", legend)])]
    if timeline.failures:
        rows = [
            (row.at, row.subject, row.time_to_detect, row.time_to_recover, row.cause)
            for row in _failure_rows(timeline)
        ]
        parts += ["", terminal.table([heading.upper() for heading in _HEADINGS], rows)]
    return Group(*parts)


def as_page(status: Status, timeline: Timeline) -> str:
    return page.render(
        "timeline.html",
        status=status,
        totals=_totals(timeline),
        chart=timeline_chart.lay_out(timeline),
        headings=_HEADINGS,
        failures=_failure_rows(timeline),
    )


def _totals(timeline: Timeline) -> str:
    parts = [text.duration(timeline.seconds), text.count(len(timeline.failures), "failure")]
    if timeline.steps is not None:
        parts.append(text.count(timeline.steps, "step"))
    if timeline.goodput is not None:
        parts.append(f"goodput {timeline.goodput:.1%}")
    return ", ".join(parts)


def _failure_rows(timeline: Timeline) -> list[_FailureRow]:
    return [
        _FailureRow(
            at=text.duration(failure.began - timeline.start),
            subject=failure.subject,
            time_to_detect=_delay(failure, until=failure.noticed),
            time_to_recover=_delay(failure, until=failure.recovered),
            cause="; ".join([failure.cause, *failure.context[:_MAX_CONTEXT]]),
            detail=failure.detail,
        )
        for failure in timeline.failures
    ]


def _delay(failure: Failure, until: float | None) -> str | None:
    if until is None:
        return None
    seconds = until - failure.began
    return f"{seconds:.2f}s" if seconds < _PRECISE_BELOW_SECONDS else text.duration(seconds)


def _bar(timeline: Timeline, spans: list[Span]) -> Text:
    """Each cell shows the worst thing that happened in its time, so no failure is rounded away."""
    bar = Text()
    cell_seconds = timeline.seconds / _BAR_CELLS
    for cell in range(_BAR_CELLS):
        start = timeline.start + cell * cell_seconds
        end = start + cell_seconds
        seen = {span.activity for span in spans if span.start < end and span.end > start}
        for activity, (character, colour) in _SYMBOLS.items():
            if activity in seen:
                bar.append(character, colour)
                break
        else:
            bar.append(" ")
    return bar
