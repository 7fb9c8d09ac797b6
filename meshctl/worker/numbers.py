"""The numbers that a script gives to `progress`, and the watch on its loss."""

import math
import sys
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from meshctl.worker import reports

_HISTORY, _LEAST_HISTORY = 50, 10  # losses
_JUMP = 5  # times the recent median
_JUMP_OVER_NOISE = 3  # times the highest recent loss, since a small batch's loss scatters widely
_MAX_LATE = 64  # numbers that a GPU has yet to compute


class Numbers:
    def __init__(self) -> None:
        self.latest: dict[str, float | None] = {}  # None for one that is not finite
        self._names = {"loss"}  # which always has room
        self._late: deque[tuple[int, str, Callable[[], float | None]]] = deque(maxlen=_MAX_LATE)
        self._losses: deque[float] = deque(maxlen=_HISTORY)
        self._is_alarmed = False
        self._refused: set[str] = set()

    def add(self, step: int, numbers: Mapping[str, Any]) -> None:
        """It never raises: a wrong number must not end the training."""
        for name, value in numbers.items():
            if value is None:
                continue
            is_long = len(name) > reports.MAX_NAME_CHARACTERS
            if is_long or (name not in self._names and len(self._names) >= reports.MAX_NUMBERS):
                limits = f"{reports.MAX_NUMBERS} names of {reports.MAX_NAME_CHARACTERS} characters"
                self._refuse(f"takes at most {limits} in a run, and ignores the rest")
                continue
            try:
                self._late.append((step, name, _reader(value)))
                self._names.add(name)
            except (TypeError, ValueError, RuntimeError, OverflowError):
                self._refuse(f"ignores {name}, which is not a single number")
            self.take_up()

    def take_up(self) -> None:
        """Take in the numbers in their order, up to one that a GPU has yet to compute."""
        while self._late:
            step, name, read = self._late[0]
            try:
                value = read()
            except RuntimeError:  # its GPU has failed, as the script will learn by itself
                value = None
            if value is None:
                return
            self._late.popleft()
            self.latest[name] = value if math.isfinite(value) else None
            if name == "loss":
                self._watch_loss(step, value)

    def _watch_loss(self, step: int, loss: float) -> None:
        """Report a loss that jumps or is not finite, once for each series of such losses."""
        losses, usual = self._losses, None
        if len(losses) >= _LEAST_HISTORY and loss > _JUMP_OVER_NOISE * max(losses):
            usual = sorted(losses)[len(losses) // 2]
        # A loss that can be negative, as in reinforcement learning, has no scale to jump by.
        has_jumped = usual is not None and min(losses) > 0 and loss > _JUMP * usual
        is_wrong = has_jumped or not math.isfinite(loss)
        if is_wrong and not self._is_alarmed:
            reports.send("loss", step, f"{loss:.4g}", usual if math.isfinite(loss) else None)
        self._is_alarmed = is_wrong
        if math.isfinite(loss):
            losses.append(loss)

    def _refuse(self, what: str) -> None:
        if what not in self._refused and len(self._refused) < reports.MAX_NUMBERS:
            self._refused.add(what)
            reports.warn(f"meshctl.progress {what}")


def _reader(value: Any) -> Callable[[], float | None]:
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):
        if type(value) is not torch.Tensor or not value.is_cpu:
            from meshctl.worker.compat.torch import read_later

            return read_later(value)
        value = value.item()
    if isinstance(value, str | bytes):
        raise TypeError("text is no number")
    number = float(value)
    return lambda: number
