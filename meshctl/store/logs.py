"""Reading logs as they grow, in bounded memory and at a bounded rate of file access."""

import contextlib
import itertools
import logging
import math
import os
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from meshctl import log_file
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_TAIL_BYTES = 8192
_HEAD_BYTES = 64  # enough for the time in the first line after a rotation
_MIN_CHUNK = 4096
_CHUNK = 256 << 10
_MAX_LINE = 64 << 10
_MAX_BEHIND = 16 << 20
FILES_PER_TURN = 64
_FIRST_DRAWING_SECONDS, _SLOWEST_DRAWING_SECONDS = 1, 30  # between two lines for a progress bar


@dataclass
class _Cursor:
    path: Path
    label: str
    offset: int = 0
    partial: bytes = b""
    # How the file that `offset` is in begins. After a rotation it has another name, and inode
    # numbers are reused.
    head: bytes = b""
    passed: int = 0  # bytes, of all files
    unread: int = 0  # as of the last read
    drawing: str = ""  # of a progress bar that is yet to end its line, as last shown
    drawn_at: float = -math.inf
    drawing_pause: float = _FIRST_DRAWING_SECONDS

    def new_drawing(self, now: float) -> str | None:
        if b"\r" not in self.partial or now - self.drawn_at < self.drawing_pause:
            return None
        latest = _last_drawing(self.partial)
        if latest == self.drawing or not latest.strip():
            return None
        self.drawing, self.drawn_at = latest, now
        self.drawing_pause = min(1.25 * self.drawing_pause, _SLOWEST_DRAWING_SECONDS)
        return latest

    def is_in(self, file: BinaryIO) -> bool:
        return bool(self.head) and _head(file).startswith(self.head) and _end(file) >= self.offset

    def move_to(self, file: BinaryIO) -> None:
        self.head, self.offset = _head(file), 0


class Follower:
    """With `keep_up`, a reader that falls far behind a flood skips ahead, and says so."""

    def __init__(self, *, keep_up: bool = True) -> None:
        self._keep_up = keep_up
        self._cursors: deque[_Cursor] = deque()
        self._known: set[Path] = set()

    def add(self, path: Path, label: str, *, last: int = 0) -> None:
        """With `last`, begin at the first whole line among the log's last so many bytes."""
        if path in self._known:
            return
        cursor = _Cursor(path, label)
        if last:
            finding = tolerate(log, f"find the end of {path}", OSError, level=logging.DEBUG)
            with finding, path.open("rb") as file:
                cursor.head, cursor.offset = _head(file), _line_start_near_end(file, last)
        self._known.add(path)
        self._cursors.append(cursor)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Some of the new (label, line) pairs. The logs take turns."""
        for _ in range(min(len(self._cursors), FILES_PER_TURN)):
            self._cursors.rotate(-1)
            cursor = self._cursors[-1]
            yield from self._read(cursor)
            if drawing := cursor.new_drawing(time.monotonic()):
                yield cursor.label, drawing

    def batches(self) -> Iterator[list[tuple[str, str]]]:
        """All that the logs hold by now, unfinished lines too, with a chunk of each in a batch."""
        behind: list[tuple[_Cursor, int | None]] = [(cursor, None) for cursor in self._cursors]
        while behind:
            share = _CHUNK * FILES_PER_TURN // len(behind)  # so that a batch's size is bounded
            chunk = max(_MIN_CHUNK, min(_CHUNK, share))
            batch: list[tuple[str, str]] = []
            still_behind = []
            for cursor, goal in behind:
                before = cursor.passed
                batch += self._read(cursor, chunk)
                end = cursor.passed + cursor.unread if goal is None else goal
                if before < cursor.passed < end:
                    still_behind.append((cursor, end))
            yield batch
            behind = list(still_behind)
        ends = ((cursor, _last_drawing(cursor.partial)) for cursor in self._cursors)
        yield [(cursor.label, end) for cursor, end in ends if end not in ("", cursor.drawing)]
        for cursor in self._cursors:
            cursor.partial = b""

    def rest(self) -> Iterator[tuple[str, str]]:
        return itertools.chain.from_iterable(self.batches())

    def _read(self, cursor: _Cursor, chunk: int = _CHUNK) -> Iterator[tuple[str, str]]:
        try:
            with contextlib.ExitStack() as opened:
                files, lost = _locate(cursor, opened)
                if lost:
                    cursor.partial = b""
                    yield cursor.label, "... some output was rotated away before it could be shown"
                unread = sum(map(_end, files)) - cursor.offset
                skipped = unread - chunk if self._keep_up and unread > _MAX_BEHIND else 0
                offset, file = cursor.offset + skipped, files[0]
                if len(files) > 1 and offset >= _end(file):
                    offset, file = offset - _end(file), files[1]
                head = _head(file)
                file.seek(offset)
                data = file.read(chunk)
        except OSError as error:
            log.debug("could not read %s: %s", cursor.path, error)
            return
        if skipped:
            cursor.partial = b""
            yield cursor.label, f"... {skipped} bytes not shown; they are in {cursor.path}"
        if head:  # an empty file could not be known again
            cursor.head, cursor.offset = head, offset + len(data)
        cursor.passed += skipped + len(data)
        cursor.unread = unread - skipped - len(data)
        *lines, cursor.partial = (cursor.partial + data).split(b"\n")
        cursor.partial = cursor.partial[max(0, cursor.partial.rstrip(b"\r").rfind(b"\r")) :]
        if len(cursor.partial) > _MAX_LINE:
            lines.append(cursor.partial)
            cursor.partial = b""
        for line in lines:
            yield cursor.label, _last_drawing(line)


def _last_drawing(line: bytes) -> str:
    """A progress bar redraws its line."""
    return line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


def _locate(cursor: _Cursor, opened: contextlib.ExitStack) -> tuple[list[BinaryIO], bool]:
    """The cursor's file and any later one, and whether the file that it was in has gone."""
    files: list[BinaryIO] = []
    for path in (cursor.path, log_file.older(cursor.path)):
        with contextlib.suppress(FileNotFoundError):  # never rotated, or being rotated just now
            files.insert(0, opened.enter_context(path.open("rb")))
            if cursor.is_in(files[0]):
                break
    if not files:
        raise FileNotFoundError("there is no such log")
    if len(files) > 1 and os.path.sameopenfile(files[0].fileno(), files[1].fileno()):
        del files[1]  # it was rotated between our two looks
    if cursor.is_in(files[0]):
        return files, False
    lost = bool(cursor.head)
    cursor.move_to(files[0])
    return files, lost


def _head(file: BinaryIO) -> bytes:
    return os.pread(file.fileno(), _HEAD_BYTES, 0)


def _end(file: BinaryIO) -> int:
    return file.seek(0, os.SEEK_END)


def _line_start_near_end(file: BinaryIO, nbytes: int) -> int:
    size = _end(file)
    if size <= nbytes:
        return 0
    return file.seek(size - nbytes) + len(file.readline(nbytes))


def tail(path: Path, lines: int = 15) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    with tolerate(log, f"read {path}", OSError):
        data = _last_bytes(path, _TAIL_BYTES)
        if len(data) < _TAIL_BYTES:
            with contextlib.suppress(FileNotFoundError):  # it was never rotated
                data = _last_bytes(log_file.older(path), _TAIL_BYTES - len(data)) + data
        return "\n".join(map(_last_drawing, data.removesuffix(b"\n").split(b"\n")[-lines:]))
    return ""


def _last_bytes(path: Path, nbytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, _end(file) - nbytes))
        return file.read(nbytes)
