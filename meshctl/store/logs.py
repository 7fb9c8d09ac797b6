"""Reading logs as they grow, in bounded memory and at a bounded rate of file access."""

import contextlib
import logging
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from meshctl import log_file
from meshctl.process_log import tolerate
from meshctl.store.log_reader import LogLine, LogReader, last_drawing

log = logging.getLogger(__name__)

_TAIL_BYTES = 8192
_MIN_CHUNK, _CHUNK = 4096, 256 << 10
_ALL_CHUNKS = 4 << 20
FILES_PER_TURN = 64


def chunk_for(logs: int) -> int:
    """How much to read of each at a time, when a part of every log is in memory."""
    return max(_MIN_CHUNK, min(_CHUNK, _ALL_CHUNKS // max(1, logs)))


def lines_so_far(reader: LogReader, chunk: int, *, keep_up: bool) -> Iterator[list[LogLine]]:
    """A chunk at a time, up to about where the log ends now, however fast it grows."""
    yield reader.read(chunk, keep_up=keep_up)
    end = reader.passed + reader.unread
    while reader.unread and reader.passed < end:
        yield reader.read(chunk, keep_up=keep_up)


class Follower:
    """Gives (label, line) pairs log by log. Far behind a flood, it skips ahead and says so."""

    def __init__(self) -> None:
        self._readers: deque[LogReader] = deque()
        self._known: set[Path] = set()

    def add(self, path: Path, label: str, *, last: int = 0) -> None:
        """With `last`, begin at the first whole line among the log's last so many bytes."""
        if path in self._known:
            return
        reader = LogReader(path, label)
        if last:
            reader.seek_last(last)
        self._known.add(path)
        self._readers.append(reader)

    def lines(self) -> Iterator[tuple[str, str]]:
        """Some of the new lines. The logs take turns."""
        for _ in range(min(len(self._readers), FILES_PER_TURN)):
            self._readers.rotate(-1)
            reader = self._readers[-1]
            yield from _pairs(reader.read(_CHUNK, keep_up=True) + reader.new_drawing())

    def rest(self, ended: Callable[[str], bool] = lambda _: True) -> Iterator[tuple[str, str]]:
        """All lines by now. An unfinished one counts if its label's process has `ended`."""
        for reader in list(self._readers):
            for lines in lines_so_far(reader, _CHUNK, keep_up=True):
                yield from _pairs(lines)
            if ended(reader.label):
                yield from _pairs(reader.unfinished())


def _pairs(lines: Iterable[LogLine]) -> Iterator[tuple[str, str]]:
    return ((line.label, line.text) for line in lines)


def tail(path: Path, lines: int = 15) -> str:
    """The last lines of a log, or nothing if it cannot be read."""
    with tolerate(log, f"read {path}", OSError):
        data = _last_bytes(path, _TAIL_BYTES)
        if len(data) < _TAIL_BYTES:
            with contextlib.suppress(FileNotFoundError):  # it was never rotated
                data = _last_bytes(log_file.older(path), _TAIL_BYTES - len(data)) + data
        return "\n".join(map(last_drawing, data.removesuffix(b"\n").split(b"\n")[-lines:]))
    return ""


def _last_bytes(path: Path, nbytes: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(0, file.seek(0, os.SEEK_END) - nbytes))
        return file.read(nbytes)
