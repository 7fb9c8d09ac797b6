"""Reading logs as they grow, in bounded memory and at a bounded rate of file access."""

import itertools
import logging
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_TAIL_BYTES = 8192
_MIN_CHUNK = 4096
_CHUNK = 256 << 10
_MAX_LINE = 64 << 10
_MAX_BEHIND = 16 << 20
FILES_PER_TURN = 64


@dataclass
class _Cursor:
    path: Path
    label: str
    offset: int = 0
    partial: bytes = b""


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
        offset = 0
        if last:
            with tolerate(log, f"find the end of {path}", OSError, level=logging.DEBUG):
                offset = _line_start_near_end(path, last)
        self._known.add(path)
        self._cursors.append(_Cursor(path, label, offset))

    def lines(self) -> Iterator[tuple[str, str]]:
        """Some of the new (label, line) pairs. The logs take turns."""
        for _ in range(min(len(self._cursors), FILES_PER_TURN)):
            self._cursors.rotate(-1)
            yield from self._read(self._cursors[-1])

    def batches(self) -> Iterator[list[tuple[str, str]]]:
        """All that the logs hold by now, unfinished lines too, with a chunk of each in a batch."""
        behind = [(cursor, _size(cursor.path)) for cursor in self._cursors]
        while behind:
            offsets = [cursor.offset for cursor, _ in behind]
            share = _CHUNK * FILES_PER_TURN // len(behind)  # so that a batch's size is bounded
            chunk = max(_MIN_CHUNK, min(_CHUNK, share))
            yield [line for cursor, _ in behind for line in self._read(cursor, chunk)]
            behind = [
                (cursor, size)
                for (cursor, size), before in zip(behind, offsets, strict=True)
                if before < cursor.offset < size
            ]
        yield [
            (cursor.label, cursor.partial.decode(errors="replace"))
            for cursor in self._cursors
            if cursor.partial
        ]
        for cursor in self._cursors:
            cursor.partial = b""

    def rest(self) -> Iterator[tuple[str, str]]:
        return itertools.chain.from_iterable(self.batches())

    def _read(self, cursor: _Cursor, chunk: int = _CHUNK) -> Iterator[tuple[str, str]]:
        try:
            with cursor.path.open("rb") as file:
                behind = file.seek(0, os.SEEK_END) - cursor.offset
                skipped = behind - chunk if self._keep_up and behind > _MAX_BEHIND else 0
                file.seek(cursor.offset + skipped)
                data = file.read(chunk)
        except OSError as error:
            log.debug("could not read %s: %s", cursor.path, error)
            return
        if skipped:
            cursor.partial = b""
            yield cursor.label, f"... {skipped} bytes not shown; they are in {cursor.path}"
        cursor.offset += skipped + len(data)
        *lines, cursor.partial = (cursor.partial + data).split(b"\n")
        if len(cursor.partial) > _MAX_LINE:
            lines.append(cursor.partial)
            cursor.partial = b""
        for line in lines:
            # A progress bar redraws its line. Only the last drawing matters.
            yield cursor.label, line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


def _line_start_near_end(path: Path, nbytes: int) -> int:
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        if size <= nbytes:
            return 0
        return file.seek(size - nbytes) + len(file.readline(nbytes))


def _size(path: Path) -> int:
    with tolerate(log, f"read {path}", OSError, level=logging.DEBUG):
        return path.stat().st_size
    return 0


def tail(path: Path, lines: int = 15) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    with tolerate(log, f"read {path}", OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - _TAIL_BYTES))
        return "\n".join(file.read().decode(errors="replace").splitlines()[-lines:])
    return ""
