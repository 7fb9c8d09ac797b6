"""Reading logs as they grow, in bounded memory and at a bounded rate of file access."""

import contextlib
import itertools
import os
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_CHUNK = 256 << 10
_MAX_LINE = 64 << 10
_MAX_BEHIND = 16 << 20
FILES_PER_TURN = 64


@dataclass
class _Log:
    path: Path
    label: str
    offset: int = 0
    partial: bytes = b""


class Follower:
    """With `keep_up`, a reader that falls far behind a flood skips ahead, and says so."""

    def __init__(self, *, keep_up: bool = True) -> None:
        self._keep_up = keep_up
        self._logs: deque[_Log] = deque()
        self._known: set[Path] = set()

    def add(self, path: Path, label: str, *, last: int = 0) -> None:
        """With `last`, begin at the first whole line among the log's last so many bytes."""
        if path in self._known:
            return
        offset = 0
        with contextlib.suppress(OSError), path.open("rb") as file:
            if last and (size := file.seek(0, os.SEEK_END)) > last:
                file.seek(size - last)
                offset = size - last + len(file.readline(last))
        self._known.add(path)
        self._logs.append(_Log(path, label, offset))

    def lines(self) -> Iterator[tuple[str, str]]:
        """Some of the new (label, line) pairs. The logs take turns."""
        for _ in range(min(len(self._logs), FILES_PER_TURN)):
            self._logs.rotate(-1)
            yield from self._read(self._logs[-1])

    def batches(self) -> Iterator[list[tuple[str, str]]]:
        """All that the logs hold by now, unfinished lines too, with a chunk of each in a batch."""
        behind = [(log, _size(log.path)) for log in self._logs]
        while behind:
            offsets = [log.offset for log, _ in behind]
            chunk = max(4096, _CHUNK * FILES_PER_TURN // max(len(behind), FILES_PER_TURN))
            yield [line for log, _ in behind for line in self._read(log, chunk)]
            behind = [
                (log, size)
                for (log, size), before in zip(behind, offsets, strict=True)
                if before < log.offset < size
            ]
        yield [
            (log.label, log.partial.decode(errors="replace")) for log in self._logs if log.partial
        ]
        for log in self._logs:
            log.partial = b""

    def rest(self) -> Iterator[tuple[str, str]]:
        return itertools.chain.from_iterable(self.batches())

    def _read(self, log: _Log, chunk: int = _CHUNK) -> Iterator[tuple[str, str]]:
        try:
            with log.path.open("rb") as file:
                behind = file.seek(0, os.SEEK_END) - log.offset
                skipped = behind - chunk if self._keep_up and behind > _MAX_BEHIND else 0
                file.seek(log.offset + skipped)
                data = file.read(chunk)
        except OSError:
            return
        if skipped:
            log.partial = b""
            yield log.label, f"... {skipped} bytes not shown; they are in {log.path}"
        log.offset += skipped + len(data)
        *lines, log.partial = (log.partial + data).split(b"\n")
        if len(log.partial) > _MAX_LINE:
            lines.append(log.partial)
            log.partial = b""
        for line in lines:
            # A progress bar redraws its line. Only the last drawing matters.
            yield log.label, line.rstrip(b"\r").rpartition(b"\r")[2].decode(errors="replace")


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except OSError:
        return 0
