"""What a worker has reported of its steps. It comes from a user's process, so all is checked."""

import logging
import math
from collections import deque
from dataclasses import dataclass, field
from typing import Any, TypeGuard

import msgspec

from meshctl.diagnosis.records import INFERRED, Pace, Source
from meshctl.process_log import tolerate
from meshctl.remote.protocol import LossAlarm, StepPause
from meshctl.worker.reports import MAX_NAME_CHARACTERS, MAX_NUMBERS, MAX_STEP

log = logging.getLogger(__name__)

_INFERRED_DELAY = 0.25  # before an optimizer's first step is shown, as `progress` may be next
_NEWS_SECONDS = 0.1  # between two changes of pace that wake the supervisor
_MAX_PAUSES, _PAUSE_SECONDS = 8, 60  # how many are kept for the supervisor, and for how long


@dataclass
class Stepping:
    moved_at: float = 0  # it took a step, or entered or finished a collective
    source: Source = "script"
    step: int | None = None
    step_at: float = 0
    first_step: int | None = None
    first_step_at: float = 0
    pace: Pace | None = None
    paced_at: float = -math.inf  # when that last changed notably
    numbers: dict[str, float | None] = field(default_factory=dict)
    loss_alarm: LossAlarm | None = None
    saved_at: float | None = None
    thawed_at: float = -math.inf
    # Here, each one's `ago` holds the time at which it ended. `fields` makes an age of that.
    _pauses: deque[StepPause] = field(default_factory=lambda: deque(maxlen=_MAX_PAUSES))
    _phase: str | None = None
    _phase_changed: float = -math.inf  # by the worker's clock
    _phase_began: float = 0
    _phase_until: float | None = None  # its timeout, or its end

    @property
    def is_inferred(self) -> bool:
        return self.source in INFERRED

    def reach(self, step: int, source: Source, when: float) -> None:
        if self.first_step is None or (self.is_inferred and source not in INFERRED):
            self.first_step, self.first_step_at, self.source = step, when, source
        self.step, self.step_at, self.moved_at = step, when, max(self.moved_at, when)

    def hear(self, kind: object, values: list[Any], now: float) -> None:
        match kind, values:
            case "inferred", [step, bool(is_absolute), ago] if is_count(step) and is_time(ago):
                if step != self.step and (self.first_step is None or self.is_inferred):
                    source: Source = "optimizer" if is_absolute else "optimizer since start"
                    self.reach(step, source, now - ago)
            case "pace", [dict(times), bool(is_notable)]:
                self._hear_pace(times, now, is_notable=is_notable)
            case "pause", [seconds, bool(has_discarded)] if is_time(seconds):
                number = self._pauses[-1].number + 1 if self._pauses else 1
                was_held = has_discarded or self.thawed_at > now - seconds
                self._pauses.append(StepPause(number, seconds, now, was_held))
            case "phase", [at, str() | None as name, float() | None as left] if is_time(at):
                self._hear_phase(at, name, left, now)
            case "numbers", [dict(numbers)]:
                self.numbers = {
                    encodable(name[:MAX_NAME_CHARACTERS]): value if _is_finite(value) else None
                    for name, value in list(numbers.items())[:MAX_NUMBERS]
                }
            case "loss", [step, str(loss), usual] if is_count(step):
                loss = encodable(loss[:MAX_NAME_CHARACTERS])
                self.loss_alarm = LossAlarm(step, loss, usual if _is_finite(usual) else None)
            case "saved", []:
                self.saved_at = now

    def _hear_pace(self, times: dict[str, Any], now: float, *, is_notable: bool) -> None:
        if all(value is None or is_time(value) for value in times.values()) and times.get("step"):
            with tolerate(log, "read a pace", msgspec.ValidationError, level=logging.DEBUG):
                self.pace = msgspec.convert(times, Pace)
                if is_notable and now > self.paced_at + _NEWS_SECONDS:
                    self.paced_at = now

    def _hear_phase(self, changed: float, name: str | None, left: float | None, now: float) -> None:
        if changed <= self._phase_changed:
            return
        self._phase_changed, self._phase_began, self.moved_at = changed, now, now
        if name is None:
            self._phase, self._phase_until = None, now
        else:
            self._phase = encodable(name[:MAX_NAME_CHARACTERS])
            self._phase_until = now + left if _is_finite(left) else math.inf

    def leave_phase(self, now: float) -> None:
        """Its process has gone."""
        if self._phase is not None:
            self._phase, self._phase_until = None, now

    def excuse(self, seconds: float, now: float) -> None:
        self.moved_at, self.thawed_at = min(now, self.moved_at + seconds), now
        if self._phase is not None and self._phase_until is not None:
            self._phase_until += seconds

    def fields(self, now: float, *, is_final: bool) -> dict[str, Any]:
        """The fields of a `ProcState` that concern steps and phases."""
        found: dict[str, Any] = {
            "pace": self.pace,
            "numbers": self.numbers,
            "loss_alarm": self.loss_alarm,
            "saved_ago": None if self.saved_at is None else now - self.saved_at,
            "pauses": [
                msgspec.structs.replace(pause, ago=now - pause.ago)
                for pause in self._pauses
                if now - pause.ago < _PAUSE_SECONDS
            ],
        }
        if self._phase_until is not None:
            past = now - self._phase_until
            # A phase during which steps go on, as one in another thread, holds nothing up.
            holds_up = self._phase is not None and self.step_at <= self._phase_began
            overdue = past if holds_up and past > 0 else None
            found |= {"phase": self._phase, "phase_ago": max(0, past), "phase_overdue": overdue}
        is_early = self.is_inferred and now - self.first_step_at < _INFERRED_DELAY
        if self.step is not None and (is_final or not is_early):
            found |= {
                "source": self.source,
                "step": self.step,
                "step_ago": now - self.step_at,
                "first_step": self.first_step,
                "first_step_ago": now - self.first_step_at,
            }
        return found


def is_count(value: object, highest: int = MAX_STEP) -> TypeGuard[int]:
    return type(value) is int and 0 <= value <= highest


def _is_finite(value: object) -> TypeGuard[float]:
    return type(value) is float and math.isfinite(value)


def is_time(value: object) -> TypeGuard[float]:
    return _is_finite(value) and 0 <= value <= MAX_STEP


def encodable(text: str) -> str:
    """Python keeps a file name's undecodable bytes as surrogates, which UTF-8 cannot carry."""
    return text.encode(errors="backslashreplace").decode()
