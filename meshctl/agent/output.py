"""Carrying a process's output to its log, so that a slow or full disk troubles no one else."""

import asyncio
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from meshctl import log_file, process_log, system, worker

_CHUNK = 1 << 16
_SMALL_CHUNK = 4096
_GATHER_SECONDS = 0.01  # after a small chunk, so that a chatty process wakes us less often
_DRAIN_SECONDS = 0.8
_FLUSH_SECONDS = 2
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.02


class OutputPipe:
    """A pipe, and a thread that empties it. The last `keep` bytes also stay in memory."""

    def __init__(self, file: Path | None, keep: int = 16 << 10) -> None:
        self._log = log_file.at(file) if file else None
        self._keep = keep
        self.kept = b""
        self.total = 0
        self._hurry = threading.Event()
        self._at_end = False
        self._source, self.fd = os.pipe()

    def __enter__(self) -> Self:
        """Start the process inside the block, with `fd` as its output."""
        return self

    def __exit__(self, *_: object) -> None:
        self.begin()

    def begin(self) -> None:
        """Call once the process has its copy of `fd`, or has failed to start."""
        os.close(self.fd)
        threading.Thread(target=self._pump, name="meshctl-output", daemon=True).start()

    async def drain(self, seconds: float = _DRAIN_SECONDS) -> None:
        """Wait for the pipe's end, and for the log unless its disk is in trouble.

        A child that escaped can hold the pipe open, hence the limit.
        """

        def is_drained() -> bool:
            if not self._at_end or not self._log:
                return self._at_end
            self._log.hurry()
            return self._log.is_written() or self._log.is_stalled()

        self._hurry.set()
        await _poll(is_drained, seconds)

    def since(self, total: int) -> str:
        """What was written after `total` bytes, as far as it is kept."""
        return self.kept[max(0, len(self.kept) - (self.total - total)) :].decode(errors="replace")

    def with_note(self) -> bytes:
        """What is kept, after a line that says so if more was written."""
        dropped = self.total - len(self.kept)
        note = f"[{dropped} earlier bytes dropped]\n" if dropped else ""
        return note.encode() + self.kept

    def _pump(self) -> None:
        while chunk := os.read(self._source, _CHUNK):
            self.kept = (self.kept + chunk)[-self._keep :]
            self.total += len(chunk)
            if self._log:
                self._log.append(chunk, patient=True, is_first=self.total == len(chunk))
                if len(chunk) < _SMALL_CHUNK:
                    self._hurry.wait(_GATHER_SECONDS)
        os.close(self._source)
        self._at_end = True


async def flush_logs(seconds: float = _FLUSH_SECONDS) -> None:
    """Wait until all of this process's logs are written, for `seconds` at most."""
    await _poll(log_file.all_written, seconds)


def start_own_log() -> None:
    """`process_log.start` for the agent, after which it holds no log open.

    A child closes its copy of each of our descriptors, and closing a file on a stalled disk blocks.
    So stdout and stderr become a pipe to our log, and the writing threads keep their files apart.
    """
    log_file.set_up_threads_with(system.keep_descriptors_apart)
    file = process_log.log_behind_stderr()
    process_log.start(file)
    if file:
        with OutputPipe(file, keep=1) as stray:
            os.dup2(stray.fd, worker.STDOUT)
            os.dup2(stray.fd, worker.STDERR)


async def _poll(is_done: Callable[[], bool], seconds: float) -> None:
    """The writing threads cannot wake the loop, as they do not share its descriptors."""
    deadline, pause = time.monotonic() + seconds, _FIRST_POLL_SECONDS
    while not is_done() and time.monotonic() < deadline:
        await asyncio.sleep(pause)
        pause = min(2 * pause, _LONGEST_POLL_SECONDS)
