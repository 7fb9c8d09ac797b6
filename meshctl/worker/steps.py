"""This worker's steps and phases: as its script or torchft reports them, or as we infer them."""

import atexit
import contextlib
import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple, SupportsFloat

from meshctl import variables
from meshctl.worker import last_resort, place, reports, watcher
from meshctl.worker.numbers import Numbers
from meshctl.worker.pace import stopwatch

if TYPE_CHECKING:
    from datetime import timedelta

_ODD_STEP = -1  # stands for any number out of range, as Python refuses to print a huge one
_QUICK_SECONDS = 0.018  # steps that are quicker than this are not each reported
_TELL_SECONDS = 0.1  # between two reports of such steps

reported_at = 0.0  # on the monotonic clock
may_infer = True
at_second_step: list[Callable[[], None]] = []  # by when the script has set up and compiled

_count = 0
_has_commits = False  # which are then the steps that are timed, whatever `progress` is told
_reporting_pid: int | None = None  # a forked child inherits this
_last_step: tuple[str, int | None, object, float] | None = None  # a report of a step, and its time
_told_at = 0.0
_numbers = Numbers()


class _Phase(NamedTuple):
    name: str
    deadline: float


_phases: list[_Phase] = []
_phase_news: tuple[float, _Phase | None] | None = None  # when it last changed, and to what


def progress(step_number: int, /, **numbers: SupportsFloat | None) -> None:
    """Tell meshctl that this worker has finished a step, with numbers such as `loss=2.3`.

    From the first call on, a worker that goes `recovery.hang_timeout` without another counts as
    hung. A number may be a tensor, whose GPU is not waited for. Outside a run it does nothing.
    """
    if variables.REPORT in os.environ:
        if sys.modules.get("torch._dynamo") and sys.modules["torch"].compiler.is_compiling():
            sys.modules["torch"].compiler.disable(_progress)(step_number, numbers)
        else:
            _progress(step_number, numbers)


def _progress(step_number: int, numbers: dict[str, SupportsFloat | None]) -> None:
    number = int(step_number)
    report(number)
    if numbers:
        _numbers.add(number if 0 <= number <= reports.MAX_STEP else 0, numbers)


@contextlib.contextmanager
def phase(name: str, timeout: "float | timedelta | None" = None) -> Iterator[None]:
    """Mark work that takes no steps, such as an evaluation: it is no hang, and no slow step.

    That holds for the whole replica, and for `timeout` seconds if that is given.
    """
    began = time.monotonic()
    entered = _Phase(str(name)[: reports.MAX_NAME_CHARACTERS], began + _seconds(timeout))
    step = stopwatch.step
    waits, loading = step.waits_so_far(), step.loading
    _phases.append(entered)
    _change_phase()
    try:
        yield
    finally:
        _phases.remove(entered)
        _change_phase()
        if not _phases:
            if stopwatch.step is step:
                step.forget_waits_after(waits)
                step.loading = loading
            stopwatch.step.in_phases += time.monotonic() - max(began, stopwatch.step.began)


def _seconds(timeout: Any) -> float:
    if timeout is None:
        return math.inf
    seconds = timeout.total_seconds() if hasattr(timeout, "total_seconds") else timeout
    if isinstance(seconds, str) or not seconds > 0:
        raise ValueError(f"a phase's timeout is {timeout!r}; give seconds above zero, or None")
    return float(seconds)


def is_in_a_phase() -> bool:
    return bool(_phases) and all(time.monotonic() < each.deadline for each in _phases)


def report(number: int | None, quorum: int | None = None, *, is_commit: bool = False) -> None:
    """A step that the script or torchft vouches for, or with None one that was discarded."""
    global _reporting_pid, _last_step, _has_commits, may_infer, reported_at
    is_commit |= quorum is not None
    was_inferred = may_infer and _count > 0
    reported_at, may_infer = time.monotonic(), False
    if number is not None and not 0 <= number <= reports.MAX_STEP:
        number = _ODD_STEP
    is_first = _reporting_pid != os.getpid()
    if is_first and variables.REPORT in os.environ:
        _reporting_pid = os.getpid()
        # A wrapper can keep a script from attaching, and the signal would then kill it.
        reports.dump_stacks_on_signal()
        last_resort.offer()
        reports.script("steps")
        place.withhold_from_children()
        watcher.start()
    if is_first or is_commit or number in (None, _ODD_STEP):
        _last_step = None
        reports.send("step", number, quorum)
    else:
        _tell_soon("step", number, None)
    _has_commits |= is_commit
    if number is None:
        stopwatch.discard()
    elif was_inferred:  # and so has been counted, by another measure
        stopwatch.restart()
    elif is_commit or not _has_commits:
        _lap()


def infer(number: int, *, is_absolute: bool) -> None:
    """An optimizer has stepped."""
    _tell_soon("inferred", number, is_absolute)
    _lap()


def _tell_soon(kind: str, number: int | None, detail: object) -> None:
    """Quick steps do not each wake the agent. The last of them is told at the next beat."""
    global _last_step, _told_at
    now = time.monotonic()
    is_quick = _last_step is not None and now - _last_step[-1] < _QUICK_SECONDS
    _last_step = kind, number, detail, now
    if not is_quick or now - _told_at > _TELL_SECONDS:
        _told_at = now
        _tell_step()


def _tell_step() -> None:
    if step := _last_step:
        kind, number, detail, taken_at = step
        reports.send(kind, number, detail, time.monotonic() - taken_at)


def _lap() -> None:
    global _count
    _count += 1
    watcher.has_stepped = True
    if _count == 1:
        watcher.training_thread = threading.get_ident()
        watcher.start()
        atexit.register(_tell_at_exit)
    elif _count == 2:
        for action in at_second_step:
            action()
    stopwatch.lap()


def _change_phase() -> None:
    global _phase_news
    watcher.start()
    _tell_step()  # or it could seem to have been taken in the phase
    first_due = min(reversed(_phases), key=lambda each: each.deadline, default=None)
    _phase_news = time.monotonic(), first_due
    _tell_phase()


def _tell_phase() -> None:
    """With the time of the change, since the watcher may repeat one that is just over."""
    if news := _phase_news:
        changed_at, current = news
        name, deadline = current or (None, math.inf)
        left = None if deadline == math.inf else deadline - time.monotonic()
        reports.send("phase", changed_at, name, left)


def tell() -> None:
    """Report all that is not reported at every step, or may have been dropped."""
    _tell_step()
    _tell_phase()
    stopwatch.tell()
    if _numbers.latest:
        reports.send("numbers", _numbers.latest.copy())


def _tell_at_exit() -> None:
    _numbers.take_up()  # a GPU's last loss has had no later step to be read in
    tell()


watcher.at_each_beat.append(tell)
