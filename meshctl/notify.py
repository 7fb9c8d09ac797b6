"""Running the config's `notify` command for notable events. It can neither block nor flood."""

import logging
import math
import signal
import subprocess
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable

import msgspec

from meshctl import system
from meshctl.config.spec import Plan
from meshctl.store import events as ev
from meshctl.store import narration
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_NOTABLE = (
    ev.ReplicaFailed,
    ev.HostLost,
    ev.HostExcluded,
    ev.Swapped,
    ev.Stalled,
    ev.Unstalled,
    ev.Straggling,
    ev.LossWentWrong,
    ev.TimeUp,
    ev.UpdateStarted,
    ev.UpdateFailed,
    ev.UpdateEnded,
    ev.Ended,
)
_CALL_SECONDS = 30
_EARLIER_SECONDS = 2  # from the run's end, for the calls about earlier events
_LAST_SECONDS = 6  # from the run's end, for the call that tells of the end
_BURST, _REFILL_SECONDS = 10, 60  # so many calls at once, and then one in so many seconds
_POLL_SECONDS = 0.05
_ERROR_BYTES = 300


class Notifier:
    """One call at a time, in a thread, from which `complain` is told of a call that fails."""

    def __init__(self, plan: Plan, folder: RunFolder, complain: Callable[[str], object]) -> None:
        self._plan, self._folder, self._complain = plan, folder, complain
        self._changed = threading.Condition()
        self._waiting: deque[ev.Event] = deque(maxlen=_BURST)
        self._skipped = 0
        self._full_at = time.monotonic()  # when the allowance of calls is whole again
        self._ended_at = math.inf
        self._thread = threading.Thread(target=self._work, name="meshctl-notify", daemon=True)

    def tell(self, event: ev.Event) -> None:
        """If too many events wait, the oldest is skipped."""
        if not (self._plan.config.notify and _is_notable(event)):
            return
        with self._changed:
            if len(self._waiting) == _BURST:
                self._skipped += 1
            self._waiting.append(event)
            if isinstance(event, ev.Ended):
                self._ended_at = time.monotonic()
            self._changed.notify()
        if self._thread.ident is None:
            self._thread.start()

    def finish(self) -> None:
        """Block until the call for the run's end is over, which is a few seconds at most."""
        if self._ended_at < math.inf:
            self._thread.join(self._ended_at + _LAST_SECONDS + 1 - time.monotonic())

    def _work(self) -> None:
        while True:
            event, skipped = self._next()
            if problem := self._call(event, skipped):
                log.warning("the notify command %s", problem)
                self._complain(f"the notify command {problem}")
            if isinstance(event, ev.Ended):
                return

    def _next(self) -> tuple[ev.Event, int]:
        """Block for the next event that the rate limit allows, and how many were skipped before.

        The run's end ignores the limit, and overtakes earlier events that would hold it up.
        """
        with self._changed:
            while True:
                now = time.monotonic()
                wait = self._full_at - (_BURST - 1) * _REFILL_SECONDS - now
                if self._ended_at < math.inf and (wait > 0 or now > self._deadline(is_last=False)):
                    return self._waiting.pop(), self._skipped + len(self._waiting)
                if self._waiting and wait <= 0:
                    self._full_at = max(self._full_at, now) + _REFILL_SECONDS
                    skipped, self._skipped = self._skipped, 0
                    return self._waiting.popleft(), skipped
                self._changed.wait(wait if self._waiting else None)

    def _deadline(self, *, is_last: bool) -> float:
        return self._ended_at + (_LAST_SECONDS if is_last else _EARLIER_SECONDS)

    def _call(self, event: ev.Event, skipped: int) -> str | None:
        """Returns what went wrong. Files stand in for pipes, which a command could leave full."""
        try:
            with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
                given.write(self._document(event, skipped))
                given.seek(0)
                command = subprocess.Popen(
                    self._plan.config.notify,
                    cwd=self._plan.base,
                    stdin=given,
                    stdout=subprocess.DEVNULL,
                    stderr=said,
                    start_new_session=True,
                )
                if not self._ends_in_time(command, is_last=isinstance(event, ev.Ended)):
                    return "took too long, and was killed"
                said.seek(0)
                why = " ".join(said.read(_ERROR_BYTES).decode(errors="replace").split())
        except OSError as error:
            return f"cannot be started: {error}"
        if not command.returncode:
            return None
        return system.describe_exit(command.returncode) + (f": {why}" if why else "")

    def _ends_in_time(self, command: "subprocess.Popen[bytes]", *, is_last: bool) -> bool:
        began = time.monotonic()
        while command.poll() is None:
            if time.monotonic() > min(began + _CALL_SECONDS, self._deadline(is_last=is_last)):
                system.signal_group(command.pid, signal.SIGKILL)
                command.wait()
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def _document(self, event: ev.Event, skipped: int) -> bytes:
        ours = {
            "version": 1,
            "run": self._plan.config.name,
            "id": self._folder.id,
            "message": narration.describe(event).message,
            "skipped": skipped,
        }
        return msgspec.json.encode(msgspec.to_builtins(event) | ours) + b"\n"


def _is_notable(event: ev.Event) -> bool:
    if isinstance(event, ev.StateLost):
        return not event.only_replica  # whose every restart loses the state in memory
    if isinstance(event, ev.HostAlarm):
        return not event.is_over
    return isinstance(event, _NOTABLE)
