"""Letting a script that is over leave, although a thread or a child of its own holds it.

Python waits for those for ever. We let it wait for as long as they do any work, and then interrupt
the wait, so that the interpreter goes on to exit with the script's own status.
"""

import atexit
import contextlib
import os
import signal
import sys
import threading
import time
import traceback

from meshctl import variables
from meshctl.worker import activity, reports, steps

IDLE_SECONDS = 60
_IDLE_SECONDS_AFTER_A_FAILURE = 2
_LOOK_SECONDS = 0.5

status: int | None = None  # the shim sets this; behind a wrapper, only an exception shows


class _Idle(BaseException):
    """Ends a wait for threads or processes that do no work."""

    was_raised = False


def watch() -> None:
    pid = os.getpid()
    join_threads = threading._shutdown  # type: ignore[attr-defined]

    def shut_down() -> None:
        """The interpreter calls this first, once the script is over."""
        if _Idle.was_raised:  # from 3.15 on it calls again and again, after the exit handlers
            _exit_if_the_status_is_known()
        elif os.getpid() == pid:  # and not in a child that the script forked
            _begin_the_vigil()
        with contextlib.suppress(_Idle):
            join_threads()

    threading._shutdown = shut_down  # type: ignore[attr-defined]
    atexit.register(signal.setitimer, signal.ITIMER_REAL, 0)  # the first to register runs last


def _begin_the_vigil() -> None:
    global status
    steps.tell()
    if not hasattr(sys, "ps1") and (error := getattr(sys, "last_value", None)):
        if status is None:
            status = 1
        reports.error("".join(traceback.format_exception(error)), is_final=False)
    # Another Python process may be a server, which is idle by right.
    if steps.reported_at or os.environ.get(variables.SCRIPT) == str(os.getpid()):
        reports.send("leaving")
        signal.signal(signal.SIGALRM, _Vigil(failed=bool(status)).look)
        signal.setitimer(signal.ITIMER_REAL, _LOOK_SECONDS, _LOOK_SECONDS)


def _exit_if_the_status_is_known() -> None:
    if status is not None:
        with contextlib.suppress(OSError, ValueError):  # the script has closed it
            sys.stdout.flush()
        os._exit(status)


class _Vigil:
    """Looks at each SIGALRM, and raises _Idle once what holds the process has stopped working."""

    def __init__(self, *, failed: bool) -> None:
        self._patience = float(os.environ.get(variables.PATIENCE, "inf"))
        self._idle = min(self._patience, _IDLE_SECONDS_AFTER_A_FAILURE if failed else IDLE_SECONDS)
        self._meter = activity.Meter(os.getpid())
        self._wait_began = self._busy_at = time.monotonic()

    def look(self, *_: object) -> None:
        reports.send("leaving")  # so that the wait is not taken for a hang
        now, stepped_at = time.monotonic(), steps.reported_at
        if self._meter.has_worked(within=self._idle):
            self._busy_at = now
        if steps.is_in_a_phase():
            self._wait_began = self._busy_at = now
        is_overdue = stepped_at and now - max(stepped_at, self._wait_began) > self._patience
        if is_overdue or now - max(self._busy_at, stepped_at) > self._idle:
            self._wait_began = self._busy_at = now  # exit handlers come next, and get as long
            others = [thread.name for thread in threading.enumerate()[1:] if not thread.daemon]
            holder = f"its thread {others[0]}" if others else "an exit handler"
            reports.warn(f"the script is over, but {holder} keeps it alive; leaving without it")
            _Idle.was_raised = True
            sys.unraisablehook = _report_unless_idle
            raise _Idle


def _report_unless_idle(unraisable: "sys.UnraisableHookArgs") -> None:
    if unraisable.exc_type is not _Idle:
        sys.__unraisablehook__(unraisable)
