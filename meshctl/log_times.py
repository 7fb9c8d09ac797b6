"""The index beside each log, which tells when its bytes came.

The index of X.log is .X.log.times: a header that names the version, then a record for each span of
the log, in order. It is only an aid. Bytes that no sound record covers have no time.
"""

import bisect
import contextlib
import os
import struct
import time
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

_RECORD = struct.Struct("<IId?")  # a TimedSpan
_HEADER = b"meshctl times v1\n"  # as long as a record
_RECORDS_PER_READ = 128
_OPEN_ENDED = 2**32 - 1  # the length of a span that lasts until the next one
EARLIEST, _LATEST = 1e9, 1e11  # any other time is damage

# Bytes that come within this time share a span. It doubles as spans pile up, which bounds them.
_FINEST_SECONDS = 0.002
_WAITING_PER_DOUBLING = 1024
_STORED_PER_DOUBLING = 1 << 16
_CROWDED = 1 << 18  # stored spans, beyond which they are thinned


class TimedSpan(NamedTuple):
    offset: int
    length: int
    time: float
    is_first: bool  # it begins a process's output, and so a new line

    @property
    def end(self) -> int:
        return self.offset + self.length


def index_of(log: Path) -> Path:
    """Hidden, so that no pattern for logs matches it."""
    return log.with_name(f".{log.name}.times")


class Arrivals:
    """When the bytes in a queue came. Their spans get offsets only when they are written."""

    def __init__(self) -> None:
        self._spans: deque[TimedSpan] = deque()

    def add(self, length: int, *, is_first: bool) -> None:
        now, spans = time.time(), self._spans
        resolution = _FINEST_SECONDS * 2 ** (len(spans) // _WAITING_PER_DOUBLING)
        if spans and not is_first and 0 <= now - spans[-1].time < resolution:
            spans[-1] = spans[-1]._replace(length=spans[-1].length + length)
        else:
            spans.append(TimedSpan(0, length, now, is_first))

    def prepend(self, length: int, when: float | None = None) -> None:
        """Bytes that are put in front came `when`, or else with the first of the others."""
        when = when or (self._spans[0].time if self._spans else time.time())
        self._spans.appendleft(TimedSpan(0, length, when, False))

    def take(self, count: int) -> "Arrivals":
        """Remove those of the first `count` bytes, and return them."""
        taken = Arrivals()
        while count and self._spans:
            span = self._spans.popleft()
            if span.length > count:
                self._spans.appendleft(TimedSpan(0, span.length - count, span.time, False))
                span = span._replace(length=count)
            taken._spans.append(span)
            count -= span.length
        return taken

    def placed(self, offset: int, count: int) -> list[TimedSpan]:
        """The spans of the first `count` bytes, if those go to `offset` in the log."""
        spans, end = [], offset + count
        for span in self._spans:
            if length := min(span.length, end - offset):
                spans.append(TimedSpan(offset, length, span.time, span.is_first))
                offset += length
        return spans


def record(log: Path, spans: list[TimedSpan]) -> None:
    """Call before the bytes are written, so that no reader finds them without their times.

    If that fails, they just have none.
    """
    with contextlib.suppress(OSError, struct.error), _open(log, "ab+") as fd:
        index = Index(fd)
        kept = index.count
        last = index.span(kept - 1)
        # A write that failed has left records of bytes that never reached the log.
        if last and spans and last.offset >= spans[0].offset:
            kept = index.count_while(lambda span: span.offset < spans[0].offset)
            last = index.span(kept - 1)
        size = _position(kept) if kept else 0
        if os.fstat(fd).st_size != size:  # those records, or a torn one, must go
            os.ftruncate(fd, size)
        if kept >= _CROWDED:
            resolution = _FINEST_SECONDS * 2 ** (kept // _STORED_PER_DOUBLING)
            spans = list(_thinned(spans, last, resolution))
        os.write(fd, (b"" if kept else _HEADER) + b"".join(_RECORD.pack(*span) for span in spans))


def _thinned(
    spans: list[TimedSpan], last: TimedSpan | None, resolution: float
) -> Iterator[TimedSpan]:
    for span in spans:
        is_covered = last and last.length == _OPEN_ENDED and abs(span.time - last.time) < resolution
        if span.is_first or not is_covered:
            last = span._replace(length=_OPEN_ENDED)
            yield last


@contextlib.contextmanager
def _open(log: Path, mode: str) -> Iterator[int]:
    with index_of(log).open(mode, buffering=0) as file:
        yield file.fileno()


def _position(number: int) -> int:
    return len(_HEADER) + number * _RECORD.size


class Index:
    """An open index, of which only the parts that are asked for are read."""

    def __init__(self, fd: int | None) -> None:
        self._fd = -1 if fd is None else fd
        self.count = 0
        with contextlib.suppress(OSError):
            if os.pread(self._fd, len(_HEADER), 0) == _HEADER:
                self.count = (os.fstat(self._fd).st_size - len(_HEADER)) // _RECORD.size

    def span(self, number: int) -> TimedSpan | None:
        return next(self._read(number, 1), None) if 0 <= number < self.count else None

    def count_while(self, holds: Callable[[TimedSpan], bool]) -> int:
        """How many spans come before the first that fails. Damage can make it fewer."""

        def fails(number: int) -> bool:
            span = self.span(number)
            return not (span and holds(span))

        return bisect.bisect_left(range(self.count), True, key=fails)

    def from_last(self, holds: Callable[[TimedSpan], bool]) -> Iterator[TimedSpan]:
        """The spans from the last for which `holds` is true, or from the first if there is none."""
        start, held = max(0, self.count_while(holds) - 1), None
        blocks = range(start, self.count, _RECORDS_PER_READ)
        spans = (span for first in blocks for span in self._read(first, _RECORDS_PER_READ))
        for span in spans:
            if not holds(span):
                yield from (held, span) if held else (span,)
                yield from spans
                return
            held = span
        if held:
            yield held

    def _read(self, first: int, count: int) -> Iterator[TimedSpan]:
        try:
            data = os.pread(self._fd, count * _RECORD.size, _position(first))
        except OSError:
            return
        for fields in _RECORD.iter_unpack(data[: len(data) - len(data) % _RECORD.size]):
            span = TimedSpan(*fields)
            if span.length and EARLIEST < span.time < _LATEST:
                yield span


@contextlib.contextmanager
def open_index(log: Path) -> Iterator[Index]:
    """One that is missing, unreadable or of another version is empty."""
    with contextlib.ExitStack() as opened:
        try:
            fd = opened.enter_context(_open(log, "rb"))
        except OSError:
            fd = None
        yield Index(fd)
