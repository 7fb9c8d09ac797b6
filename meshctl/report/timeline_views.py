"""A run's timeline, in the terminal and as an HTML page."""

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.client.status import Status
from meshctl.report import page, terminal
from meshctl.report.page import Markup, tag
from meshctl.report.timeline import Failure, Span, Timeline

_BAR = 60
_LOOKS = {"down": ("x", "red"), "starting": ("-", "yellow"), "training": ("#", "green")}
_HEADINGS = ("At", "What", "Detect", "Recover", "First cause")


def _totals(line: Timeline) -> str:
    parts = [text.duration(line.end - line.start), text.count(len(line.failures), "failure")]
    if line.steps is not None:
        parts.append(text.count(line.steps, "step"))
    if line.goodput is not None:
        parts.append(f"goodput {line.goodput:.1%}")
    return ", ".join(parts)


def _row(line: Timeline, failure: Failure) -> list[str | None]:
    costs = [
        None if at is None else at - failure.began for at in (failure.noticed, failure.recovered)
    ]
    return [
        text.duration(failure.began - line.start),
        failure.subject,
        *(
            None if cost is None else f"{cost:.2f}s" if cost < 10 else text.duration(cost)
            for cost in costs
        ),
        "; ".join([failure.cause, *failure.context[:3]]),
    ]


def in_terminal(status: Status, line: Timeline) -> RenderableType:
    parts: list[RenderableType] = [
        Text.assemble((status.name, "bold"), " ", terminal.mark(status.state), f": {_totals(line)}")
    ]
    if status.cause:
        parts.append(Text(terminal.clean(status.cause)))
    if line.spans:
        bars = [(f"replica {i}", _bar(line, spans)) for i, spans in sorted(line.spans.items())]
        legend = Text("# training   - starting   x down", "dim")
        parts += ["", terminal.table(("", ""), [*bars, ("", legend)])]
    if line.failures:
        rows = (_row(line, failure) for failure in line.failures)
        parts += ["", terminal.table([heading.upper() for heading in _HEADINGS], rows)]
    return Group(*parts)


def _bar(line: Timeline, spans: list[Span]) -> Text:
    """Each cell shows the worst thing that happened in its time, so no failure is rounded away."""
    bar, width = Text(), (line.end - line.start) / _BAR
    for cell in range(_BAR):
        start = line.start + cell * width
        seen = {s.activity for s in spans if s.start < start + width and s.end > start}
        bar.append(*next((look for name, look in _LOOKS.items() if name in seen), (" ", "")))
    return bar


def as_page(status: Status, line: Timeline) -> str:
    rows = []
    for failure in line.failures:
        *cells, cause = _row(line, failure)
        more = tag("details", tag("summary", cause), tag("pre", failure.detail))
        rows.append([*cells, more if failure.detail else cause])
    return page.document(
        f"{status.name}: report",
        tag("h1", f"{status.name}: ", page.verdict(status.state)),
        tag("p", ". ".join(filter(None, (_totals(line), status.cause)))),
        tag("h2", "Replicas"),
        tag("p", "Green is training, amber is starting or healing, and red is down."),
        _chart(line),
        tag("h2", "Failures"),
        page.table(_HEADINGS, rows) if rows else tag("p", "None."),
    )


def _chart(line: Timeline) -> Markup:
    left, width, row = 70, 900, 24
    scale = width / max(line.end - line.start, 1e-9)
    shapes = []
    for i, (replica, spans) in enumerate(sorted(line.spans.items())):
        shapes.append(tag("text", f"replica {replica}", x=0, y=i * row + 13))
        shapes.append(tag("rect", x=left, y=i * row, width=width, height=18, class_="well"))
        for span in sorted(spans, key=lambda span: span.activity == "down"):
            seconds = span.end - span.start
            tip = tag("title", f"{span.activity} for {text.duration(seconds)}")
            x, length = (
                f"{left + (span.start - line.start) * scale:.1f}",
                f"{max(2, seconds * scale):.1f}",
            )
            shapes.append(
                tag("rect", tip, x=x, y=i * row, width=length, height=18, class_=span.activity)
            )
    bottom = len(line.spans) * row + 10
    for tick in range(6):
        label = text.duration((line.end - line.start) * tick / 5)
        shapes.append(tag("text", label, x=left + width * tick / 5, y=bottom, text_anchor="middle"))
    return tag("svg", *shapes, viewBox=f"0 0 1000 {bottom + 5}", role="img", aria_label="Timeline")
