"""Carrying a process's output to its log, so that a slow or full disk troubles no one else."""

import asyncio
import contextlib
import logging
import os
import threading
from pathlib import Path
from typing import Self

from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_CHUNK = 1 << 16
_SMALL_CHUNK = 4096
_GATHER_SECONDS = 0.1  # after a small chunk, so that a chatty process costs the disk few writes


class OutputPipe:
    """A pipe, and a thread that empties it. The last `keep` bytes also stay in memory."""

    def __init__(self, file: Path | None, keep: int = 16 << 10) -> None:
        self._file, self._keep = file, keep
        self.kept = b""
        self.total = 0
        self._hurry = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._drained = asyncio.Event()
        self._source, self.fd = os.pipe()

    def __enter__(self) -> Self:
        """Start the process inside the block, with `fd` as its output."""
        return self

    def __exit__(self, *_: object) -> None:
        self.begin()

    def begin(self) -> None:
        """Call once the process has its copy of `fd`, or has failed to start."""
        os.close(self.fd)
        threading.Thread(target=self._pump, daemon=True).start()

    async def drain(self, seconds: float = 1) -> None:
        """Wait for the pipe's end. A child that escaped can hold it open, hence the limit."""
        self._hurry.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._drained.wait(), seconds)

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
            if self._file:
                # Opened each time, because NFS shows a file's changes to other hosts on close.
                with tolerate(log, f"write {self._file}", OSError), self._file.open("ab") as file:
                    file.write(chunk)
                if len(chunk) < _SMALL_CHUNK:
                    self._hurry.wait(_GATHER_SECONDS)
        os.close(self._source)
        with contextlib.suppress(RuntimeError):  # the agent has stopped
            self._loop.call_soon_threadsafe(self._drained.set)
