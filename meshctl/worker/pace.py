"""Where the time of this worker's steps goes."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from meshctl.worker import reports

WINDOW = 20  # steps

_LOOK_EVERY = 4  # steps
_NOTABLE_CHANGE = 0.05  # of a step's time, which the supervisor then learns of at once
_MAX_SPANS = 512  # on a GPU, in one step
_MAX_LATE_STEPS = 8  # whose events the GPU has yet to reach
_PAUSE_STEPS, _PAUSE_SECONDS = 2, 0.05  # a pause outlasts this many usual steps plus this


class Lap:
    """Seconds so far. On a GPU a wait is a pair of events, whose time is known only later."""

    def __init__(self) -> None:
        self.began = time.monotonic()
        self.seconds = self.waiting = self.loading = self.in_phases = 0.0
        self.spans: list[tuple[Any, Any]] = []

    def add_span(self, start: Any, end: Any) -> None:
        if len(self.spans) < _MAX_SPANS:
            self.spans.append((start, end))

    def waits_so_far(self) -> tuple[float, int]:
        return self.waiting, len(self.spans)

    def forget_waits_after(self, so_far: tuple[float, int]) -> None:
        self.waiting, spans = so_far
        del self.spans[spans:]


class Stopwatch:
    def __init__(self) -> None:
        self.step = Lap()
        self.read_spans: Callable[[list[tuple[Any, Any]]], float | None] = lambda _: None
        self.sees_waits = False
        self._has_stepped = self._has_discarded = False
        self._count = 0
        self._longest_pause = 0.0
        self._late: deque[Lap] = deque(maxlen=_MAX_LATE_STEPS)
        self._window: deque[Lap] = deque(maxlen=WINDOW)
        self._usual: float | None = None
        self._told = (0.0, 0.0)
        self._latest: dict[str, float | None] | None = None

    def discard(self) -> None:
        self._has_discarded = True

    def restart(self) -> None:
        """Forget the steps so far, as those to come are counted from another source."""
        self.step, self._usual = Lap(), None
        self._window.clear()
        self._late.clear()

    def lap(self) -> None:
        """A step has ended. The first has no beginning."""
        step, self.step = self.step, Lap()
        had_stepped, self._has_stepped = self._has_stepped, True
        if not had_stepped:
            return
        step.seconds = self.step.began - step.began - step.in_phases
        if self._usual and step.seconds > _PAUSE_STEPS * self._usual + _PAUSE_SECONDS:
            self._longest_pause = max(self._longest_pause, step.seconds)
            reports.send("pause", step.seconds - self._usual, self._has_discarded)
        self._has_discarded = False
        self._late.append(step)
        self._take_up_late_steps()
        self._count += 1
        if self._window and (len(self._window) < WINDOW or self._count % _LOOK_EVERY == 0):
            self._sum_up()

    def _take_up_late_steps(self) -> None:
        while self._late:
            step = self._late[0]
            if step.spans:
                on_gpu = self.read_spans(step.spans)
                if on_gpu is None:
                    return
                # The host may wait too, but mostly for its own GPU.
                step.waiting, step.spans = on_gpu, []
            self._window.append(self._late.popleft())

    def _sum_up(self) -> None:
        window = self._window
        middle, lower_quartile = len(window) // 2, len(window) // 4
        is_full = len(window) == WINDOW and self.sees_waits
        self._usual = sorted([step.seconds for step in window])[(len(window) - 1) // 2]
        busy = sorted([max(0.0, step.seconds - step.waiting) for step in window])
        least = busy[lower_quartile]
        self._latest = {
            "step": self._usual,
            "busy": busy[middle] if is_full else None,
            "least_busy": least if is_full else None,
            "loading": sorted([step.loading for step in window])[middle],
            "longest_pause": self._longest_pause,
        }
        now = (self._usual, least) if is_full else (0.0, 0.0)
        change = max(abs(now[0] - self._told[0]), abs(now[1] - self._told[1]))
        if change > _NOTABLE_CHANGE * self._usual or self._count == 1:
            self._told = now
            reports.send("pace", self._latest, True)

    def tell(self) -> None:
        if self._latest:
            reports.send("pace", self._latest, False)


stopwatch = Stopwatch()
