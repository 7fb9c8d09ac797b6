"""Reading one log as timed lines, across rotations. No file stays open between two calls."""

import bisect
import contextlib
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, NamedTuple

from meshctl import log_file, log_times
from meshctl.log_times import TimedSpan
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_HEAD_BYTES = 64  # enough for the time in the first line after a rotation
_LOOK_BACK_BYTES = 4096
_MAX_LINE = 64 << 10
_MAX_BEHIND = 16 << 20
_FIRST_DRAWING_SECONDS, _SLOWEST_DRAWING_SECONDS = 1, 30  # between two lines for a progress bar
_DRAWING_SLOWDOWN = 1.25  # by which that pause grows with each line
# Logs without times sort before all others, and among themselves a block of each at a time.
_BLOCK_BYTES, _ORDER_PER_BLOCK, _ORDER_PER_MOVE = 16 << 10, 0.5, 100_000


class LogLine(NamedTuple):
    label: str
    text: str
    time: float | None  # at which its last byte came, if that is known
    order: float  # what it sorts by: its time, a neighbour's, or its place in a log without any
    is_first: bool = False  # of its process


class LogReader:
    """`moves` is how many hosts the log's rank had been on before, which orders untimed logs."""

    def __init__(self, path: Path, label: str, moves: int = 0) -> None:
        self.path, self.label, self._moves = path, label, moves
        self.unread = 0  # bytes, as of the last read
        self.rewind()

    def rewind(self) -> None:
        # How the file that the offset is in begins. After a rotation it has another name, and inode
        # numbers are reused.
        self._head, self._offset = b"", 0
        self.passed = 0  # bytes, of all files
        self._partial = b""
        self._time: float | None = None  # of the last byte that was read
        self._order = -math.inf
        self._is_first = False
        self._shown = ""  # of a line that is yet to end
        self._drawn_at = -math.inf
        self._drawing_pause: float = _FIRST_DRAWING_SECONDS

    def read(self, chunk: int, *, keep_up: bool = False) -> list[LogLine]:
        """The lines that end in the next `chunk` bytes. `keep_up` skips most of a flood."""
        try:
            with contextlib.ExitStack() as opened:
                files, lost = self._locate(opened)
                unread = sum(map(_end, files)) - self._offset
                skipped = unread - chunk if keep_up and unread > _MAX_BEHIND else 0
                file, offset = _within(files, self._offset + skipped)
                head, data = _head(file), os.pread(file.fileno(), chunk, offset)
                spans = _spans(file, offset, len(data)) if data else []
        except OSError as error:
            log.debug("could not read %s: %s", self.path, error)
            self.unread = 0
            return []
        if head:  # an empty file could not be known again
            self._head, self._offset = head, offset + len(data)
        self.passed += skipped
        self.unread = max(0, unread - skipped - len(data))
        lines = []
        if lost:
            lines.append(self._note("... some output was rotated away before it could be shown"))
        if skipped:
            lines.append(self._note(f"... {skipped} bytes not shown; they are in {self.path}"))
        for piece, when, order, is_first in self._pieces(data, offset, spans):
            if is_first:
                lines += self.unfinished()
                self._partial, self._shown, self._is_first = b"", "", True
            self._time, self._order = when, max(order, self._order)  # a clock can be set back
            self.passed += len(piece)
            lines += self._split(piece)
        return lines

    def unfinished(self, *, before: float = math.inf) -> list[LogLine]:
        """The line that has not ended, if it is news, and if it last changed `before`."""
        text = last_drawing(self._partial)
        is_due = text not in ("", self._shown) and self._order < before
        if is_due:
            self._shown = text
        return [self._line(text)] if is_due else []

    def new_drawing(self) -> list[LogLine]:
        """How a progress bar looks now, if it has yet to end its line. Given ever less often."""
        now = time.monotonic()
        is_bar = b"\r" in self._partial and last_drawing(self._partial).strip()
        drawn = self.unfinished() if is_bar and now - self._drawn_at >= self._drawing_pause else []
        if drawn:
            self._drawn_at = now
            self._drawing_pause = min(
                _DRAWING_SLOWDOWN * self._drawing_pause, _SLOWEST_DRAWING_SECONDS
            )
        return drawn

    def seek_last(self, nbytes: int) -> None:
        """Go to the first whole line among the last `nbytes` of the newest file."""
        with self._looking() as files:
            if files and _end(files[-1]) > nbytes:
                file = files[-1]
                offset = file.seek(-nbytes, os.SEEK_END) + len(file.readline(nbytes))
                self._head, self._offset = _head(file), offset

    def seek(self, order: float, since: float) -> bool:
        """Pass what sorts before `order` or came before `since`, apart from a line perhaps.

        Returns False for a log that has output and no times.
        """
        is_timed = True
        with self._looking() as files:
            found = [_offset_of(file, max(order, since)) for file in files]
            sizes = [_end(file) for file in files]
            if any(sizes) and all(offset is None for offset in found):
                is_timed = False
                blocks = (order - self._untimed_order(0)) / _ORDER_PER_BLOCK
                position = int(min(max(0, blocks * _BLOCK_BYTES), sum(sizes)))
            else:
                ends = (sum(sizes[:n]) + offset for n, offset in enumerate(found) if offset)
                position = max(ends, default=0)
            if position:
                file, offset = _within(files, position)
                self._head, self._offset = _head(file), _line_start(file, offset)
                self.passed = position - offset + self._offset
        return is_timed

    def order_before_end(self, nbytes: int) -> float:
        """What the byte so far from the end sorts by. Minus infinity if there is none."""
        with self._looking() as files:
            position = sum(map(_end, files)) - nbytes
            if position > 0:
                spans = _spans(*_within(files, position), 1)
                return spans[0].time if spans else self._untimed_order(position)
        return -math.inf

    @contextlib.contextmanager
    def _looking(self) -> Iterator[list[BinaryIO]]:
        """Rewind, and open the log's files. What cannot be read is left to `read`."""
        self.rewind()
        looking = tolerate(log, f"look through {self.path}", OSError, level=logging.DEBUG)
        with looking, contextlib.ExitStack() as opened:
            try:
                files, _ = self._locate(opened)
            except OSError:
                files = []
            yield files

    def _locate(self, opened: contextlib.ExitStack) -> tuple[list[BinaryIO], bool]:
        """The file that we are in and any later one, and whether the one we were in has gone."""
        files: list[BinaryIO] = []
        for path in (self.path, log_file.older(self.path)):
            with contextlib.suppress(FileNotFoundError):  # never rotated, or being rotated now
                files.insert(0, opened.enter_context(path.open("rb")))
                if self._is_in(files[0]):
                    break
        if not files:
            raise FileNotFoundError("there is no such log")
        if len(files) > 1 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
            del files[1]  # it was rotated between our two looks
        if self._is_in(files[0]):
            return files, False
        lost = bool(self._head)
        self._head, self._offset = _head(files[0]), 0
        return files, lost

    def _is_in(self, file: BinaryIO) -> bool:
        is_same = bool(self._head) and _head(file).startswith(self._head)
        return is_same and _end(file) >= self._offset

    def _pieces(
        self, data: bytes, offset: int, spans: list[TimedSpan]
    ) -> Iterator[tuple[bytes, float | None, float, bool]]:
        """`data` in parts, each with its time and order, and whether it begins a process's."""
        end, starts = offset + len(data), [span.offset for span in spans]
        edges = [*starts, *(span.end for span in spans)]
        if not spans:
            edges += range(offset - self.passed % _BLOCK_BYTES, end, _BLOCK_BYTES)
        cuts = sorted({offset, end, *(edge for edge in edges if offset < edge < end)})
        for start, stop in itertools.pairwise(cuts):
            piece = data[start - offset : stop - offset]
            if spans:
                span = spans[max(0, bisect.bisect_right(starts, start) - 1)]
                when = span.time if span.offset <= start < span.end else None
                yield piece, when, span.time, span.is_first and start == span.offset
            else:
                yield piece, None, self._untimed_order(self.passed), False

    def _untimed_order(self, position: int) -> float:
        return self._moves * _ORDER_PER_MOVE + position // _BLOCK_BYTES * _ORDER_PER_BLOCK

    def _split(self, piece: bytes) -> list[LogLine]:
        *ended, partial = (self._partial + piece).split(b"\n")
        last_redraw = max(0, partial.rstrip(b"\r").rfind(b"\r"))
        self._partial = partial[last_redraw:]
        if len(self._partial) > _MAX_LINE:
            ended.append(self._partial)
            self._partial = b""
        texts = list(map(last_drawing, ended))
        if texts and self._shown:
            if texts[0] == self._shown:  # it was given out before its newline came
                del texts[0]
            self._shown = ""
        return list(map(self._line, texts))

    def _line(self, text: str) -> LogLine:
        is_first, self._is_first = self._is_first, False
        return LogLine(self.label, text, self._time, self._order, is_first)

    def _note(self, text: str) -> LogLine:
        self._partial = b""
        return LogLine(self.label, text, None, max(0, self._order))


def last_drawing(line: bytes) -> str:
    """What follows the last carriage return, with which a progress bar redraws its line."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


def _head(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _HEAD_BYTES, 0)


def _end(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _within(files: list[BinaryIO], position: int) -> tuple[BinaryIO, int]:
    """The file and the offset of a position that counts from the start of the first."""
    if len(files) > 1 and position >= _end(files[0]):
        return files[1], position - _end(files[0])
    return files[0], position


def _spans(file: BinaryIO, offset: int, length: int) -> list[TimedSpan]:
    """Those of a part of the file, or the nearest. Empty only if the file has no times at all."""
    spans: list[TimedSpan] = []
    with log_times.open_index(Path(file.name)) as index:
        for span in index.from_last(lambda span: span.offset <= offset):
            if spans and span.offset >= offset + length:
                break
            spans.append(span)
    return spans


def _offset_of(file: BinaryIO, when: float) -> int | None:
    """Where what is known to have come before `when` ends. None if the file has no times."""
    with log_times.open_index(Path(file.name)) as index:
        spans = index.from_last(lambda span: span.time < when)
        first, second = next(spans, None), next(spans, None)
    if first is None:
        return None
    if first.time >= when:
        return 0
    return min(first.end, second.offset if second else first.end, _end(file))


def _line_start(file: BinaryIO, offset: int) -> int:
    for nbytes in (_LOOK_BACK_BYTES, _MAX_LINE):
        start = max(0, offset - nbytes)
        newline = os.pread(file.fileno(), offset - start, start).rfind(b"\n")
        if newline >= 0 or not start:
            break
    return start + newline + 1
