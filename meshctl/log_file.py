"""Appending to logs without waiting for the disk.

What is appended waits in memory, up to a bound, until a thread has written it. A write that fails
is tried again. A log that reaches its cap is renamed from X.log to X.log.1. The same
thread notes in the log's index when the bytes came.
"""

import contextlib
import logging
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from pathlib import Path

from meshctl import log_times

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 64 << 20
MAX_WAITING_BYTES = 4 << 20  # of one log
_MAX_ALL_WAITING_BYTES = 64 << 20  # of all logs together
_MIN_WAITING_BYTES = 4096  # of one log, while all together are over their limit
_BATCH_BYTES = 1 << 20
_MAX_THREADS = 32
_STALL_SECONDS = 0.5  # without a finished write, after which nobody waits for the disk
_RETRY_SECONDS = 0.5
_GATHER_SECONDS = 0.1  # after a write, so that a chatty process costs the disk few of them
_STDERR = 2


def older(path: Path) -> Path:
    """Where a log's earlier part is, once it has been rotated."""
    return path.with_name(f"{path.name}.1")


class _Writers:
    """The threads, which exist only while there is something to write. One lock guards all logs."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.logs: weakref.WeakValueDictionary[Path | None, LogFile] = weakref.WeakValueDictionary()
        self.due: deque[LogFile] = deque()
        self.waiting_bytes = 0
        self.set_up_thread: Callable[[], object] = lambda: None
        self._threads = 0

    def add(self, file: "LogFile") -> None:
        self.due.append(file)
        self.start_thread()

    def start_thread(self) -> None:
        if self.due and self._threads < _MAX_THREADS:
            try:
                threading.Thread(target=self._work, name="meshctl-log", daemon=True).start()
            except RuntimeError:  # there are too many threads; the next append tries again
                return
            self._threads += 1

    def _work(self) -> None:
        self.set_up_thread()
        while True:
            with self.changed:
                if not self.due:
                    self._threads -= 1
                    return
                file = self.due.popleft()
            file.take_turn()


_writers = _Writers()


class LogFile:
    """Get one from `at`, so that all who write to a file share its order and its bound."""

    def __init__(self, path: Path | None) -> None:
        self._path = path
        self._waiting = bytearray()
        self._waiting_times = log_times.Arrivals()
        self._dropped = 0  # bytes that came just before those that are waiting
        self._batch = b""  # being written
        self._batch_times = log_times.Arrivals()
        self._batch_offset: int | None = None  # in the file, while a write's outcome is unknown
        self._in_mid_line = False
        self._has_turn = False  # it is due, or a thread has it
        self._failing = False
        self._progressed_at = 0.0
        self._hurry = threading.Event()

    def append(self, data: bytes, *, patient: bool = False, is_first: bool = False) -> None:
        """Beyond the bound, the oldest is dropped. `patient` waits first, while the disk works.

        `is_first` tells readers that a new process's output begins, whatever the last one left.
        """
        with _writers.changed:
            while patient and len(self._waiting) + len(data) > self._bound():
                if not self._waiting or self.is_stalled():
                    break
                self._hurry.set()
                _writers.changed.wait(self._progressed_at + _STALL_SECONDS - time.monotonic())
            if self.is_written():
                self._progressed_at = time.monotonic()
            self._waiting += data
            self._waiting_times.add(len(data), is_first=is_first)
            _writers.waiting_bytes += len(data)
            if len(self._waiting) > self._bound() and (self.is_stalled() or not patient):
                self._drop(len(self._waiting) - self._bound())
            if len(self._waiting) >= _BATCH_BYTES:
                self._hurry.set()
            if not self._has_turn:
                self._has_turn = True
                _writers.add(self)
            elif self in _writers.due:
                _writers.start_thread()

    def is_written(self) -> bool:
        with _writers.changed:
            return not (self._waiting or self._batch)

    def is_stalled(self) -> bool:
        slow = time.monotonic() - self._progressed_at >= _STALL_SECONDS
        return self._failing or (slow and not self.is_written())

    def hurry(self) -> None:
        """Write what is waiting, and do not wait for more."""
        self._hurry.set()

    def take_turn(self) -> None:
        """For the threads: write one batch."""
        with _writers.changed:
            self._batch = self._batch or self._next_batch()
        self._hurry.clear()
        try:
            self._write()
        except (OSError, ValueError) as error:  # the latter for an impossible name
            if not self._failing:
                self._failing = True
                log.warning("could not write %s, so its output waits: %s", self._path, error)
            time.sleep(_RETRY_SECONDS)
        else:
            with _writers.changed:
                self._failing, self._progressed_at = False, time.monotonic()
                _writers.changed.notify_all()
            if not (self._batch or _writers.due or len(self._waiting) >= _BATCH_BYTES):
                self._hurry.wait(_GATHER_SECONDS)
        with _writers.changed:
            self._has_turn = not self.is_written()
            if self._has_turn:
                _writers.due.append(self)

    def _bound(self) -> int:
        crowded = _writers.waiting_bytes > _MAX_ALL_WAITING_BYTES
        return _MIN_WAITING_BYTES if crowded else MAX_WAITING_BYTES

    def _take(self, count: int) -> tuple[bytes, log_times.Arrivals]:
        taken = bytes(self._waiting[:count])
        del self._waiting[:count]
        _writers.waiting_bytes -= len(taken)
        return taken, self._waiting_times.take(count)

    def _drop(self, count: int) -> None:
        self._take(count)
        self._dropped += count

    def _next_batch(self) -> bytes:
        note = b""
        if self._dropped:
            self._drop(self._waiting.find(b"\n", 0, -1) + 1)  # the rest of a line that was cut
            note = b"\n" if self._in_mid_line else b""
            note += _note(f"{self._dropped} bytes of output were dropped, as the disk fell behind")
            self._dropped = 0
        data, self._batch_times = self._take(_BATCH_BYTES)
        self._batch_times.prepend(len(note))
        batch = note + data
        self._in_mid_line = not batch.endswith(b"\n")
        return batch

    def _write(self) -> None:
        if self._path is None:
            while self._batch:
                self._batch = self._batch[os.write(_STDERR, self._batch) :]
            return
        # Opened each time, because NFS shows a file's changes to other hosts on close.
        with self._path.open("ab", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            if self._batch_offset is not None:  # part of the failed write may have arrived
                arrived = max(0, size - self._batch_offset)
                self._batch = self._batch[arrived:]
                self._batch_times.take(arrived)
            self._batch_offset = size
            is_full = size + len(self._batch) >= MAX_FILE_BYTES
            whole_lines = self._batch.rfind(b"\n") + 1
            end = whole_lines if is_full and whole_lines else len(self._batch)
            spans = self._batch_times.placed(size, end)
            log_times.record(self._path, spans)
            written = 0
            while written < end:
                written += file.write(self._batch[written:end])
        self._batch_offset = None
        self._batch_times.take(end)
        rest = self._batch[end:]
        try:
            if is_full:
                note = _rotate(self._path)
                self._batch_times.prepend(len(note), spans[-1].time if spans else None)
                rest = note + rest
        finally:
            self._batch = rest


def _rotate(path: Path) -> bytes:
    """Returns the next file's first line. Readers tell the files apart by the time in it."""
    previous = older(path)
    fate = "; what came before that was dropped" if previous.exists() else ""
    with contextlib.suppress(OSError):  # first, so that no log is ever beside another's index
        log_times.index_of(previous).unlink()
    path.replace(previous)
    with contextlib.suppress(OSError):
        log_times.index_of(path).replace(log_times.index_of(previous))
    return _note(f"at {time.time():.6f}, older output went to {previous.name}{fate}")


def _note(text: str) -> bytes:
    return f"[meshctl: {text}]\n".encode(errors="backslashreplace")


def at(path: Path | None) -> LogFile:
    """The log at `path`, or with None our stderr, which has no cap. This does no I/O."""
    with _writers.changed:
        return _writers.logs.setdefault(path, LogFile(path))


def flush(seconds: float) -> bool:
    """Block until every log is written, for `seconds` at most. Returns whether they are."""
    with _writers.changed:
        logs = list(_writers.logs.values())
        for file in logs:
            file.hurry()
        return _writers.changed.wait_for(lambda: all(f.is_written() for f in logs), seconds)


def all_written() -> bool:
    return flush(0)


def set_up_threads_with(set_up: Callable[[], object]) -> None:
    """Have each writing thread call this first."""
    _writers.set_up_thread = set_up


def _start_afresh() -> None:
    """A fork has none of the threads, and must not write its parent's output again."""
    global _writers
    _writers = _Writers()


os.register_at_fork(after_in_child=_start_afresh)
