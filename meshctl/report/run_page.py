"""A run's report as an HTML page, which stays under 1 MB however long or wide the run."""

import dataclasses
import html
import time
from typing import Generic, NamedTuple, TypeVar

from meshctl import hostlist, text
from meshctl.report import axes, curves, page, rank_chart, timeline_chart, timeline_views
from meshctl.report.goodput import CAUSES
from meshctl.report.summary import RunSummary
from meshctl.report.timeline import Timeline
from meshctl.report.timeline_views import FailureRow
from meshctl.store import narration
from meshctl.worker.reports import MAX_NUMBERS

Row = TypeVar("Row")

_FAILURES_BYTES, _WARNINGS_BYTES = 300_000, 50_000
_MAX_DETAILS = 20  # the latest failures, whose output is shown as the first one's is
_LINE_CHARACTERS, _DETAIL_CHARACTERS = 600, 4000


class _WarningRow(NamedTuple):
    at: str
    topic: str
    message: str


@dataclasses.dataclass(frozen=True)
class _Excerpt(Generic[Row]):
    rows: list[Row]
    left_out: int  # after the first row


def render(summary: RunSummary) -> str:
    timeline, account = summary.timeline, summary.account
    axis = axes.TimeAxis(timeline)
    steps = curves.steps(axis, account)
    names = sorted(timeline.numbers, key=lambda name: name != "loss")
    split = [(cause, seconds) for cause, seconds in account.seconds.items() if seconds > 0]
    return page.render(
        "run.html",
        text=text,
        left=axes.LEFT,
        width=axes.WIDTH,
        status=summary.status,
        cause=_shortened(summary.status.cause, _DETAIL_CHARACTERS),
        began=time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(timeline.start)),
        totals=timeline_views.totals(summary),
        caveat=timeline_views.caveat(account),
        time_ticks=axis.ticks(),
        steps=steps,
        drawn=hostlist.ranges([str(replica) for replica in steps.replicas]) if steps else "",
        failed_at=sorted({round(axis.x(failure.began)) for failure in timeline.failures}),
        warned_at=sorted({round(axis.x(warning.time)) for warning in timeline.warnings}),
        chart=timeline_chart.lay_out(axis, account),
        account=account,
        causes=CAUSES,
        split=sorted(split, key=lambda entry: -entry[1]),
        numbers=[curves.number(axis, n, timeline.numbers[n]) for n in names[:MAX_NUMBERS]],
        more_numbers=len(names[MAX_NUMBERS:]),
        ranks=rank_chart.lay_out(summary.paces),
        rank_count=len(summary.paces),
        parts=rank_chart.PARTS,
        headings=timeline_views.HEADINGS,
        failures=_excerpt(_failure_rows(timeline), _FAILURES_BYTES),
        warnings=_excerpt(_warning_rows(timeline), _WARNINGS_BYTES),
    )


def _failure_rows(timeline: Timeline) -> list[FailureRow]:
    rows = timeline_views.failure_rows(timeline)
    shortened = []
    for index, row in enumerate(rows):
        has_room = index == 0 or index >= len(rows) - _MAX_DETAILS
        detail = _shortened(row.detail, _DETAIL_CHARACTERS) if has_room else ""
        cause = _shortened(row.cause, _LINE_CHARACTERS)
        shortened.append(dataclasses.replace(row, cause=cause, detail=detail))
    return shortened


def _warning_rows(timeline: Timeline) -> list[_WarningRow]:
    rows = []
    for event in timeline.warnings:
        at, remark = text.duration(event.time - timeline.start), narration.describe(event)
        rows.append(_WarningRow(at, remark.topic, _shortened(remark.message, _LINE_CHARACTERS)))
    return rows


def _shortened(words: str, limit: int) -> str:
    """Both ends are kept: a diagnosis comes first, and a traceback's exception last."""
    return words if len(words) <= limit else f"{words[: limit // 2]} [...] {words[-limit // 2 :]}"


def _excerpt(rows: list[Row], room: int) -> _Excerpt[Row]:
    """The first row, and as many of the last as fit in `room` bytes."""
    kept = []
    for row in reversed(rows[1:]):
        room -= len(html.escape(repr(row)).encode())  # its fields' names stand in for the tags
        if room < 0:
            break
        kept.append(row)
    return _Excerpt([*rows[:1], *reversed(kept)], len(rows[1:]) - len(kept))
