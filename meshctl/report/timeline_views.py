"""A run's report in the terminal, and the words that its page shares."""

from dataclasses import dataclass

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.report import terminal
from meshctl.report.goodput import CAUSES, Account, Cause, Span
from meshctl.report.summary import RunSummary
from meshctl.report.timeline import Failure, Timeline

HEADINGS = ("At", "What", "Detect", "Recover", "First cause")

_BAR_CELLS = 60
_MAX_BARS, _MAX_FAILURES = 16, 40
# Each cause's character and colour in the terminal, worst first.
_SYMBOLS: dict[Cause, tuple[str, str]] = {
    "hangs": ("!", "red"),
    "recovery": ("x", "red"),
    "redone": ("r", "magenta"),
    "stalls": ("~", "yellow"),
    "moves": (">", "cyan"),
    "startup": ("-", "yellow"),
    "productive": ("#", "green"),
    "unknown": ("?", "dim"),
    "shutdown": (".", "dim"),
}
_MAX_CONTEXT = 3  # related events, shown after a failure's cause
_PRECISE_BELOW_SECONDS = 10  # a shorter delay is shown to the hundredth


@dataclass(frozen=True)
class FailureRow:
    at: str
    subject: str
    time_to_detect: str | None
    time_to_recover: str | None
    cause: str
    detail: str  # only the page has room for it


def in_terminal(summary: RunSummary) -> RenderableType:
    status, timeline, account = summary.status, summary.timeline, summary.account
    title = Text.assemble((status.name, "bold"), " ", terminal.mark(status.state))
    title.append(f": {totals(summary)}")
    parts: list[RenderableType] = [title]
    parts += [Text(terminal.clean(line)) for line in (status.cause, caveat(account)) if line]
    if account.spans:
        bars = [
            (f"replica {index}", _bar(timeline, spans)) for index, spans in account.spans.items()
        ]
        left_out = len(bars) - _MAX_BARS
        more = [("...", text.count(left_out, "more replica"))] if left_out > 0 else []
        parts += ["", terminal.table(("", ""), [*bars[:_MAX_BARS], *more])]
    if account.allocated:
        parts += ["", terminal.table(("", "SHARE", "HOST TIME", "WENT TO"), _split_rows(account))]
    if failures := failure_rows(timeline):
        rows = [
            (row.at, row.subject, row.time_to_detect, row.time_to_recover, row.cause)
            for row in failures[-_MAX_FAILURES:]
        ]
        parts += ["", terminal.table([heading.upper() for heading in HEADINGS], rows)]
        if earlier := len(failures) - len(rows):
            parts.append(Text(f"and {earlier} before those; --json has them all", "dim"))
    return Group(*parts)


def totals(summary: RunSummary) -> str:
    timeline, account = summary.timeline, summary.account
    parts = [text.duration(timeline.seconds), text.count(len(timeline.failures), "failure")]
    if timeline.steps is not None:
        lost = f" ({account.lost_steps} redone)" if account.lost_steps else ""
        parts.append(text.count(timeline.steps, "step") + lost)
    if account.goodput is not None:
        parts.append(f"goodput {'at most ' if account.blind_restarts else ''}{account.goodput:.1%}")
    elif timeline.stints:
        parts.append("goodput unknown, as no step was seen")
    return ", ".join(parts)


def caveat(account: Account) -> str:
    if not account.blind_restarts:
        return ""
    return (
        f"After {text.count(account.blind_restarts, 'restart')} the step to resume from was not "
        "seen, so redone steps count as productive. meshctl.progress(step) would tell it."
    )


def _split_rows(account: Account) -> list[tuple[object, ...]]:
    return [
        (
            Text(*_SYMBOLS.get(cause, (" ", ""))),
            f"{seconds / account.allocated:6.1%}",
            text.duration(seconds),
            CAUSES[cause],
        )
        for cause, seconds in sorted(account.seconds.items(), key=lambda item: -item[1])
        if seconds
    ]


def failure_rows(timeline: Timeline) -> list[FailureRow]:
    return [
        FailureRow(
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
        seen = {span.cause for span in spans if span.start < end and span.end > start}
        for cause, (character, colour) in _SYMBOLS.items():
            if cause in seen:
                bar.append(character, colour)
                break
        else:
            bar.append(" ")
    return bar
