"""Reading logs as they grow, in bounded memory and at a bounded rate of file access."""

import atexit
import contextlib
import itertools
import os
import re
import sys
import threading
import time
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path

_CHUNK = 256 << 10
_MAX_LINE = 64 << 10
_MAX_BEHIND = 16 << 20
_FILES_PER_TURN = 64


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
        for _ in range(min(len(self._logs), _FILES_PER_TURN)):
            self._logs.rotate(-1)
            yield from self._read(self._logs[-1])

    def batches(self) -> Iterator[list[tuple[str, str]]]:
        """All that the logs hold by now, unfinished lines too, with a chunk of each in a batch."""
        behind = [(log, _size(log.path)) for log in self._logs]
        while behind:
            offsets = [log.offset for log, _ in behind]
            chunk = max(4096, _CHUNK * _FILES_PER_TURN // max(len(behind), _FILES_PER_TURN))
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


def label_of(
    file: str,
    replicas: Collection[int],
    ranks: Collection[int],
    hosts: Collection[str],
    *,
    system: bool,
) -> str | None:
    """The label for a file in a run's logs folder, or None if the filters leave it out."""
    if worker := re.fullmatch(r"replica(\d+)\.rank(\d+)\.(.+)\.log", file):
        replica, rank, host = int(worker[1]), int(worker[2]), worker[3]
        fits = (
            replica in (replicas or [replica])
            and rank in (ranks or [rank])
            and host in (hosts or [host])
        )
        return f"replica {replica} rank {rank}" if fits and not system else None
    kind, _, subject = file.removesuffix(".log").partition(".")
    fits = file.endswith(".log") and not (replicas or ranks) and subject in (hosts or [subject])
    return f"{kind} {subject}".strip() if fits and system != (kind == "proc") else None


class _RemoteOutput:
    """Prints, with labels, what the processes that this one spawned write."""

    def __init__(self) -> None:
        self._followers: dict[tuple[Path, str], Follower] = {}
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None

    def watch(self, run_dir: Path, key: str, log: Path, label: str) -> None:
        with self._lock:
            self._followers.setdefault((run_dir, key), Follower()).add(log, label)
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._print, name="meshctl-logs", daemon=True
                )
                self._thread.start()
                atexit.register(self.finish)

    def finish(self, run_dir: Path | None = None, key: str | None = None) -> None:
        """Print the rest for one process, one run or all, and stop watching them."""
        with self._lock:
            for watched in list(self._followers):
                if run_dir in (None, watched[0]) and key in (None, watched[1]):
                    _show(self._followers.pop(watched).rest())

    def _print(self) -> None:
        turn = 0
        while True:
            time.sleep(0.2)
            with self._lock:
                followers = list(self._followers.values())
                for _ in range(min(len(followers), _FILES_PER_TURN)):
                    turn += 1
                    _show(followers[turn % len(followers)].lines())


def _show(lines: Iterator[tuple[str, str]]) -> None:
    with contextlib.suppress(OSError, ValueError):  # our own stdout has been closed
        sys.stdout.write("".join(f"[{label}] {line}\n" for label, line in lines))
        sys.stdout.flush()


remote_output = _RemoteOutput()
