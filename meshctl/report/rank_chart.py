"""Each rank's step time as a bar, and the slowest ranks. Many ranks share a bar."""

import heapq
import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from meshctl.report.axes import LEFT, WIDTH, Tick, ValueAxis
from meshctl.store.paces import RankPace

PARTS = {
    "loading": "loading data",
    "compute": "compute",
    "waiting": "waiting for other ranks",
    "untimed": "a step whose parts are not timed",
}

_HEIGHT = 150
_MAX_BARS, _MAX_LABELS, _MAX_NAMED = 220, 6, 8
_MAX_BAR_WIDTH, _BAR_SHARE = 60, 0.8  # the latter of the room that a bar has


class BarPart(NamedTuple):
    kind: str
    y: float
    height: float


@dataclass(frozen=True)
class Bar:
    pace: RankPace
    name: str
    x: float
    parts: list[BarPart]


@dataclass(frozen=True)
class RankChart:
    axis: ValueAxis
    unit: str
    ticks: list[Tick]
    bars: list[Bar]
    bar_width: float
    ranks_per_bar: int
    rows: list[tuple[str, RankPace]]  # the slowest ranks, by name
    median_step: float
    median_busy: float | None


def lay_out(paces: list[RankPace]) -> RankChart | None:
    if not paces:
        return None
    paces = sorted(paces, key=lambda pace: (pace.replica, pace.rank))
    has_replicas = paces[-1].replica > 0

    def name(pace: RankPace) -> str:
        return f"replica {pace.replica} rank {pace.rank}" if has_replicas else f"rank {pace.rank}"

    per_bar = math.ceil(len(paces) / _MAX_BARS)
    groups = [paces[first : first + per_bar] for first in range(0, len(paces), per_bar)]
    shown = [max(group, key=_slowness) for group in groups]
    longest = max(max(pace.step, pace.busy or 0) for pace in shown)
    unit, per_second = ("ms", 1000) if longest < 1 else ("s", 1)
    axis = ValueAxis(0, longest * per_second, _HEIGHT)
    room = WIDTH / len(groups)
    width = round(min(_MAX_BAR_WIDTH, room * _BAR_SHARE), 1)
    middles = [round(LEFT + (index + 0.5) * room, 1) for index in range(len(groups))]
    ticks = [Tick(x, name(group[0])) for x, group in zip(middles, groups, strict=True)]
    busy = [pace.busy for pace in paces if pace.busy is not None]
    return RankChart(
        axis,
        unit,
        ticks[:: math.ceil(len(ticks) / _MAX_LABELS)],
        [
            Bar(pace, name(pace), round(x - width / 2, 1), _parts(pace, axis, per_second))
            for x, pace in zip(middles, shown, strict=True)
        ],
        width,
        per_bar,
        [(name(pace), pace) for pace in heapq.nlargest(_MAX_NAMED, paces, _slowness)],
        statistics.median_low(pace.step for pace in paces),
        statistics.median_low(busy) if busy else None,
    )


def _slowness(pace: RankPace) -> tuple[float, float]:
    """Ranks that step together have one step time, and the slow one is that which waits least."""
    return pace.busy or 0, pace.step


def _parts(pace: RankPace, axis: ValueAxis, per_second: int) -> list[BarPart]:
    if pace.busy is None:
        tops = {"loading": min(pace.loading, pace.step), "untimed": pace.step}
    else:
        tops = {"loading": min(pace.loading, pace.busy), "compute": pace.busy, "waiting": pace.step}
    parts, bottom = [], axis.y(0)
    for kind, seconds in tops.items():
        top = axis.y(seconds * per_second)
        if top < bottom:
            parts.append(BarPart(kind, top, round(bottom - top, 1)))
            bottom = top
    return parts
