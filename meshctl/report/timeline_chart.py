"""The geometry of the timeline page's chart: a lane for each replica, above an axis of time."""

from dataclasses import dataclass

from meshctl import text
from meshctl.report.timeline import Activity, Span, Timeline

_AXIS_INTERVALS = 5
_MIN_SECONDS = 1e-9  # a run that has only just begun still needs a scale

# Lengths, in the units of the SVG's viewBox.
_WIDTH = 1000
_LANE_X = 70  # the replicas' names are to the left of this
_LANE_WIDTH = 900
_LANE_HEIGHT = 18
_LANE_PITCH = 24  # from the top of one lane to the top of the next
_LABEL_BASELINE = 13  # below the top of its lane
_MIN_BAR_WIDTH = 2.0  # so that a short outage in a long run can be seen
_ABOVE_AXIS, _BELOW_AXIS = 10, 5


@dataclass(frozen=True)
class Bar:
    activity: Activity
    duration: str
    x: float
    width: float


@dataclass(frozen=True)
class Lane:
    replica: int
    y: int
    label_y: int
    bars: list[Bar]


@dataclass(frozen=True)
class Tick:
    x: float
    label: str


@dataclass(frozen=True)
class Chart:
    lanes: list[Lane]
    ticks: list[Tick]
    axis_y: int
    height: int
    width: int = _WIDTH
    lane_x: int = _LANE_X
    lane_width: int = _LANE_WIDTH
    lane_height: int = _LANE_HEIGHT


def lay_out(timeline: Timeline) -> Chart:
    lanes = []
    for row, (replica, spans) in enumerate(sorted(timeline.spans.items())):
        y = row * _LANE_PITCH
        # Outages are drawn last, so that a neighbour cannot cover one that was widened.
        outages_last = sorted(spans, key=lambda span: span.activity == "down")
        bars = [_bar(timeline, span) for span in outages_last]
        lanes.append(Lane(replica, y, y + _LABEL_BASELINE, bars))
    ticks = [
        Tick(
            x=_LANE_X + _LANE_WIDTH * i / _AXIS_INTERVALS,
            label=text.duration(timeline.seconds * i / _AXIS_INTERVALS),
        )
        for i in range(_AXIS_INTERVALS + 1)
    ]
    axis_y = len(lanes) * _LANE_PITCH + _ABOVE_AXIS
    return Chart(lanes, ticks, axis_y, height=axis_y + _BELOW_AXIS)


def _bar(timeline: Timeline, span: Span) -> Bar:
    units_per_second = _LANE_WIDTH / max(timeline.seconds, _MIN_SECONDS)
    seconds = span.end - span.start
    x = _LANE_X + (span.start - timeline.start) * units_per_second
    width = max(_MIN_BAR_WIDTH, seconds * units_per_second)
    return Bar(span.activity, text.duration(seconds), round(x, 1), round(width, 1))
