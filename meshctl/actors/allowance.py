"""Back-pressure: how much one caller may have unanswered at one actor.

An actor may be waiting for the very call that is held back. So while it answers nothing, the limit
gives way slowly, up to a ceiling.
"""

import os
import threading
import time
from collections.abc import Sequence

from meshctl import text
from meshctl.errors import MeshError

LIMIT = 128 << 20
PER_CALL = 4 << 10  # about what a call takes at its two ends, besides its arguments
_CEILING = 1 << 30
_STRETCH_PER_SECOND = 32 << 20  # by which the limit gives way
_MIN_PATIENCE, _MAX_PATIENCE = 2, 30  # seconds without an answer, before the limit gives way
_STUCK_SECONDS = 300
_TICK_SECONDS = 0.1

_changed = threading.Condition()


def _renew_lock() -> None:
    global _changed
    _changed = threading.Condition()


os.register_at_fork(after_in_child=_renew_lock)


class Allowance:
    def __init__(self) -> None:
        self.calls = self._used = 0
        self._heard_at = self._last_gap = 0.0

    def add(self, cost: int) -> None:
        """Count a call at once. `take` waits for room first."""
        with _changed:
            if not self.calls:
                self._heard_at = time.monotonic()
            self.calls, self._used = self.calls + 1, self._used + cost

    def give_back(self, cost: int) -> None:
        with _changed:
            now = time.monotonic()
            self._heard_at, self._last_gap = now, now - self._heard_at
            self.calls, self._used = self.calls - 1, self._used - cost
            _changed.notify_all()

    def has_room(self, cost: int) -> bool:
        if not self.calls or self._used + cost <= LIMIT:
            return True
        quiet = time.monotonic() - self._heard_at
        overdue = quiet - min(_MIN_PATIENCE + 2 * self._last_gap, _MAX_PATIENCE)
        if self._used + cost <= min(LIMIT + overdue * _STRETCH_PER_SECOND, _CEILING):
            return True
        if quiet > _STUCK_SECONDS:
            raise MeshError(
                f"an actor has answered none of {self.calls} calls ({text.size(self._used)}) for "
                f"{text.duration(quiet)}; wait for some before making more, or send less in each"
            )
        return False


def take(allowances: Sequence[Allowance], cost: int) -> None:
    """Block until all have room."""
    with _changed:
        while not all(allowance.has_room(cost) for allowance in allowances):
            _changed.wait(_TICK_SECONDS)
        for allowance in allowances:
            allowance.add(cost)
