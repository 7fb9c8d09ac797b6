"""The log that each of our own processes keeps.

Modules log through `logging`. A process that is ours calls `start`; in a user's program, the
`meshctl` logger stays silent until the program configures logging itself.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from meshctl import log_file, variables

_FLUSH_SECONDS = 1
_MAX_REMEMBERED = 1000
_REPEAT_SECONDS = 60  # a loop that retries says the same thing no more often

_ours = logging.getLogger("meshctl")
_ours.addHandler(logging.NullHandler())


class _Writer(logging.Handler):
    """Leaves the writing to a thread, so that a stalled disk or pipe holds up nobody who logs."""

    def __init__(self, file: Path | None) -> None:
        super().__init__()
        self._file = log_file.at(file)
        self._said_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING or not self._is_repeat(record.getMessage()):
            self._file.append(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def _is_repeat(self, message: str) -> bool:
        now = time.monotonic()
        if message in self._said_at and now - self._said_at[message] < _REPEAT_SECONDS:
            return True
        if len(self._said_at) >= _MAX_REMEMBERED:
            self._said_at.clear()
        self._said_at[message] = now
        return False

    def flush(self) -> None:
        """Wait, for a second at most, until all that was logged has been written."""
        log_file.flush(_FLUSH_SECONDS)


def formatter() -> logging.Formatter:
    """Times are UTC, so that the logs of all hosts line up."""
    made = logging.Formatter(
        "%(asctime)s.%(msecs)03dZ %(levelname)s %(name)s: %(message)s", "%Y-%m-%dT%H:%M:%S"
    )
    made.converter = time.gmtime
    return made


def start(file: Path | None = None) -> None:
    """Log to `file`, or to stderr."""
    writer = _Writer(file or log_behind_stderr())
    writer.setFormatter(formatter())
    _ours.addHandler(writer)
    _ours.setLevel(logging.DEBUG if wants_debug() else logging.INFO)


def log_behind_stderr() -> Path | None:
    """The run's log that stderr leads to, if any. Written by name, it can be rotated."""
    with contextlib.suppress(OSError):  # stderr is closed
        target = str(Path("/proc/self/fd/2").readlink())
        if found := re.fullmatch(r"(/.*runs/[^/]+/[^/]+/logs/[^/]+\.log)(\.1.*)?", target):
            return Path(found[1])
    return None


def wants_debug() -> bool:
    return os.environ.get(variables.LOG, "").lower() == "debug"


def flush() -> None:
    """Call this before `os._exit`. An ordinary exit does it by itself."""
    for handler in _ours.handlers:
        handler.flush()


@contextlib.contextmanager
def tolerate(
    log: logging.Logger, doing: str, *errors: type[BaseException], level: int = logging.WARNING
) -> Iterator[None]:
    """Like `contextlib.suppress`, but log "could not `doing`", and why."""
    try:
        yield
    except errors as error:
        log.log(level, "could not %s: %s", doing, str(error) or type(error).__name__)


def _stop_in_fork() -> None:
    """A fork has no writing thread, and may go on to run a user's code."""
    for handler in list(_ours.handlers):
        if isinstance(handler, _Writer):
            _ours.removeHandler(handler)
            handler.flush = lambda: None  # type: ignore[method-assign]
            _ours.setLevel(logging.NOTSET)


os.register_at_fork(after_in_child=_stop_in_fork)
