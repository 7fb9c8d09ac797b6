"""Steps, and the numbers given to `progress`, as SVG paths whose size no run's length can swell."""

import bisect
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from meshctl.report.axes import TimeAxis, ValueAxis
from meshctl.report.goodput import Account, Cause, Span
from meshctl.report.timeline import Mark, Reading, Stint

_STEPS_HEIGHT, _NUMBER_HEIGHT = 220, 130
_COLUMN_WIDTH = 3  # within which only a curve's lowest and highest points are drawn
_MAX_REPLICAS = 8


@dataclass(frozen=True)
class StepCurves:
    axis: ValueAxis
    replicas: list[int]  # that are drawn
    path: str
    lost: str  # the parts of it that were lost


@dataclass(frozen=True)
class NumberCurve:
    name: str
    axis: ValueAxis
    path: str
    not_finite: list[int]  # where on the time axis
    last: float | None


def steps(time: TimeAxis, account: Account) -> StepCurves | None:
    """None if no step was seen."""
    stepped = [stint for stint in time.timeline.stints if stint.marks]
    if not stepped:
        return None
    replicas = _most_telling({stint.replica for stint in stepped}, account)
    courses = {r: _course([stint for stint in stepped if stint.replica == r]) for r in replicas}
    reached = [mark.step for course in courses.values() for mark in course]
    axis = ValueAxis(min(reached), max(reached), _STEPS_HEIGHT, least_step=1)
    path = "".join(_path(time, axis, course) for course in courses.values())
    lost = "".join(_lost(time, axis, courses[r], account.spans[r]) for r in replicas)
    return StepCurves(axis, replicas, path, lost)


def _most_telling(replicas: set[int], account: Account) -> list[int]:
    """The one that trained longest, and those that lost most."""

    def most_first(cause: Cause) -> list[int]:
        def seconds(replica: int) -> float:
            return sum(s.end - s.start for s in account.spans[replica] if s.cause == cause)

        return sorted(sorted(replicas), key=seconds, reverse=True)

    ranked = dict.fromkeys([most_first("productive")[0], *most_first("redone")])
    return sorted(list(ranked)[:_MAX_REPLICAS])


def _course(stints: list[Stint]) -> list[Mark]:
    """One replica's marks. It stays at its last step until it is seen at another."""
    marks: list[Mark] = []
    for stint in stints:
        if marks:
            marks.append(Mark(stint.marks[0].time, marks[-1].step))
        marks += stint.marks
    return marks


def _lost(time: TimeAxis, axis: ValueAxis, course: list[Mark], spans: list[Span]) -> str:
    """At most one stretch begins in each column."""
    paths: dict[int, str] = {}
    for span in spans:
        if span.cause == "redone" and _column(time, span.start) not in paths:
            first = bisect.bisect_right(course, span.start, key=lambda mark: mark.time)
            last = bisect.bisect_right(course, span.end, key=lambda mark: mark.time)
            around = course[max(0, first - 1) : first + 1]
            start = span.start, _step_at(span.start, around[0], around[-1])
            paths[_column(time, span.start)] = _path(time, axis, [start, *course[first:last]])
    return "".join(paths.values())


def _step_at(when: float, before: Mark, after: Mark) -> float:
    seconds = after.time - before.time
    share = (when - before.time) / seconds if seconds > 0 else 0
    return before.step + max(0, share) * (after.step - before.step)


def number(time: TimeAxis, name: str, readings: list[Reading]) -> NumberCurve:
    finite = [(r.time, r.value) for r in readings if r.value is not None]
    values = [value for _, value in finite] or [0]
    axis = ValueAxis(min(values), max(values), _NUMBER_HEIGHT, may_be_logarithmic=True)
    gaps = {_column(time, r.time) * _COLUMN_WIDTH for r in readings if r.value is None}
    return NumberCurve(name, axis, _path(time, axis, finite), sorted(gaps), readings[-1].value)


def _column(time: TimeAxis, when: float) -> int:
    return round(time.x(when) / _COLUMN_WIDTH)


def _path(time: TimeAxis, axis: ValueAxis, points: Iterable[tuple[float, float]]) -> str:
    kept: list[tuple[float, float]] = []
    in_order = sorted(points, key=lambda point: point[0])
    for _, column in itertools.groupby(in_order, lambda point: _column(time, point[0])):
        kept += _extremes(list(column))
    places = " ".join(f"{time.x(when):.1f},{axis.y(value):g}" for when, value in kept)
    return f"M{places}h0" if kept else ""  # without the "h0", a single point would not be drawn


def _extremes(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The lowest and the highest, in their order, so that no spike or fall is thinned away."""
    values = [value for _, value in points]
    return [points[i] for i in sorted({values.index(min(values)), values.index(max(values))})]
