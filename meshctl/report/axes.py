"""The scales that the charts of a run's page share. Lengths are in the units of their viewBox."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from meshctl.report.timeline import Timeline

LEFT, WIDTH = 100, 880  # of every chart's plot, so that their times line up

_MAX_TIME_TICKS, _MAX_VALUE_TICKS = 10, 5
_MIN_SECONDS = 1  # a run that has only just begun still needs a scale
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_ROUND_TIMES = (1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 21600, 43200)
_LOGARITHMIC_ABOVE = 1000  # the highest value over the lowest
_LARGEST = 1e300  # differences of larger values would overflow
_LEAST_SPREAD = 1e-6  # of values, as a share of their size, for them not to count as constant


class Tick(NamedTuple):
    position: float
    label: str


@dataclass(frozen=True)
class TimeAxis:
    """From the run's start to its end."""

    timeline: Timeline

    @property
    def seconds(self) -> float:
        return max(self.timeline.seconds, _MIN_SECONDS)

    def x(self, when: float) -> float:
        share = (when - self.timeline.start) / self.seconds
        return LEFT + WIDTH * min(1, max(0, share))

    def ticks(self) -> list[Tick]:
        least = self.seconds / _MAX_TIME_TICKS
        days = _round_up(max(1, least / _UNITS["d"])) * _UNITS["d"]
        step = next((step for step in _ROUND_TIMES if step >= least), int(days))
        unit = next(unit for unit, size in _UNITS.items() if step >= size)
        return [
            Tick(round(self.x(self.timeline.start + at), 1), f"{at // _UNITS[unit]}{unit}")
            for at in range(0, int(self.seconds) + 1, step)
        ]


class ValueAxis:
    """Round values that enclose `low` and `high`, at least `least_step` apart.

    With `may_be_logarithmic`, one huge value does not flatten the rest.
    """

    def __init__(
        self,
        low: float,
        high: float,
        height: int,
        *,
        least_step: float = 0,
        may_be_logarithmic: bool = False,
    ) -> None:
        self.height = height
        self.is_logarithmic = may_be_logarithmic and low > 0 and high > low * _LOGARITHMIC_ABOVE
        low, high = self._scaled(low), self._scaled(high)
        spread = high - low
        if spread <= max(abs(high) * _LEAST_SPREAD, 1 / _LARGEST):
            spread = abs(high) if abs(high) > 1 / _LARGEST else 1
        least_step = 1 if self.is_logarithmic else least_step
        self._step = _round_up(max(least_step, spread / _MAX_VALUE_TICKS))
        self._first = math.floor(low / self._step)
        self._intervals = max(1, math.ceil(high / self._step) - self._first)

    def _scaled(self, value: float) -> float:
        value = max(-_LARGEST, min(value, _LARGEST))
        return math.log10(value) if self.is_logarithmic else value

    def y(self, value: float) -> float:
        share = (self._scaled(value) / self._step - self._first) / self._intervals
        return round(self.height * (1 - share), 1)

    def ticks(self) -> list[Tick]:
        return [
            Tick(round(self.height * (1 - i / self._intervals), 1), self._label(self._first + i))
            for i in range(self._intervals + 1)
        ]

    def _label(self, multiple: int) -> str:
        value = multiple * self._step
        return f"1e{value:.0f}" if self.is_logarithmic else f"{value:,.9g}"


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next((times * power for times in (1, 2, 5) if times * power >= value), 10 * power)
