"""The lanes of a run's page: what each replica's time went to. Many replicas share a lane."""

import itertools
import math
import statistics
from collections import defaultdict
from dataclasses import dataclass

from meshctl.report.axes import LEFT, WIDTH, TimeAxis
from meshctl.report.goodput import Account, Cause, Span

_MAX_LANES = 32
_CELL_WIDTH = 2
_CELLS = WIDTH // _CELL_WIDTH
_PITCH, _CROWDED_PITCH = 24, 15  # from one lane to the next
_CROWDED_ABOVE = 12  # lanes


@dataclass(frozen=True)
class Stripe:
    """All of one cause in one lane."""

    cause: Cause
    share: float
    path: str


@dataclass(frozen=True)
class Lane:
    label: str
    stripes: list[Stripe]
    failures: list[int]  # where on the time axis


@dataclass(frozen=True)
class Chart:
    lanes: list[Lane]
    pitch: int
    replicas_per_lane: int


def lay_out(time: TimeAxis, account: Account) -> Chart:
    failures: dict[int, set[int]] = defaultdict(set)
    for stint in time.timeline.stints:
        if stint.failure:
            x = time.x(stint.failure.began)
            failures[stint.replica].add(round(x / _CELL_WIDTH) * _CELL_WIDTH)
    replicas = sorted(account.spans)
    per_lane = max(1, math.ceil(len(replicas) / _MAX_LANES))
    lanes = []
    for first in range(0, len(replicas), per_lane):
        own = replicas[first : first + per_lane]
        label = f"replicas {own[0]}-{own[-1]}" if len(own) > 1 else f"replica {own[0]}"
        stripes = _stripes(time, [account.spans[replica] for replica in own])
        lanes.append(Lane(label, stripes, sorted({x for r in own for x in failures[r]})))
    return Chart(lanes, _CROWDED_PITCH if len(lanes) > _CROWDED_ABOVE else _PITCH, per_lane)


def _stripes(time: TimeAxis, replicas: list[list[Span]]) -> list[Stripe]:
    paths: dict[Cause, str] = defaultdict(str)
    cells = zip(*(_cells(time, spans) for spans in replicas), strict=True)
    x = LEFT
    for cause, run in itertools.groupby(map(_most_notable, cells)):
        width = len(list(run)) * _CELL_WIDTH
        if cause:
            paths[cause] += f"M{x} 0h{width}"
        x += width
    totals: dict[Cause, float] = defaultdict(float)
    for span in itertools.chain(*replicas):
        totals[span.cause] += span.end - span.start
    whole = sum(totals.values())
    return [Stripe(cause, totals[cause] / whole, path) for cause, path in paths.items()]


def _cells(time: TimeAxis, spans: list[Span]) -> list[Cause | None]:
    """The cause that took most of each cell. Showing the worst would paint a long run all red."""
    cells: list[dict[Cause, float]] = [defaultdict(float) for _ in range(_CELLS)]
    for span in spans:
        start, end = ((time.x(when) - LEFT) / _CELL_WIDTH for when in (span.start, span.end))
        for index in range(int(start), math.ceil(end)):
            cells[index][span.cause] += min(end, index + 1) - max(start, index)
    return [max(cell, key=cell.__getitem__, default=None) for cell in cells]


def _most_notable(causes: tuple[Cause | None, ...]) -> Cause | None:
    """A replica that is down is not hidden by those in its lane that train."""
    return statistics.mode([cause for cause in causes if cause != "productive"] or causes)
