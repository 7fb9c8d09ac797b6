"""Removing the processes and the shared memory that a worker leaves behind, and nobody else's.

A process is a worker's if it descends from the agent and bears the worker's mark (`system.mark`).
A block of shared memory is a worker's if it is newer than the worker, one of the worker's processes
was seen to use it as memory, and nobody else uses it when the worker has gone.
"""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from meshctl import files, system
from meshctl.agent import shared_memory
from meshctl.agent.tasks import in_background
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)
T = TypeVar("T")

# These remove their owner's shared memory when it has died, and then exit.
_CLEANERS = ("resource_tracker import main", "torch_shm_manager")
_CLEANER_SECONDS = 0.5
_KILL_SECONDS = 1  # one that takes longer is stuck in the kernel, and runs no more of its own code
_POLL_SECONDS = 0.005
_LOOK_SECONDS = 0.25  # for a look at a worker's processes, where a restart waits for it
_SEARCH_SECONDS = 3  # for a look at all of the host's processes
_WATCH_SECONDS = 0.5  # between two looks at /dev/shm, at least
_REST_PER_WORK = 50  # which keeps watching to 2% of a core
_LOOKS_PER_CHANGE = 2  # a block is made first, and mapped a moment later
_THREADS = 4


@dataclass(eq=False)
class Belongings:
    mark: int
    earlier_blocks: frozenset[int]
    blocks: set[int] = field(default_factory=set)

    def processes(self) -> list[int]:
        """Parents first. The agent adopts orphans, so each is its marked child, or below one."""
        found = [pid for pid in system.children_of(os.getpid()) if system.mark_of(pid) == self.mark]
        for pid in found:  # the list grows as it is walked
            found += system.children_of(pid)
        return found


class Leftovers:
    def __init__(self) -> None:
        self._workers: set[Belongings] = set()
        self._watching: asyncio.Future[None] | None = None
        # Not the loop's own threads, which a stalled disk may have used up.
        self._threads = ThreadPoolExecutor(_THREADS, "meshctl-leftovers")

    def track(self, mark: int) -> Belongings:
        """Call this before the worker starts, and `sweep` or `forget` when it has ended."""
        worker = Belongings(mark, frozenset(shared_memory.blocks()))
        self._workers.add(worker)
        if self._watching is None or self._watching.done():
            self._watching = in_background("watch shared memory", self._watch())
        return worker

    def forget(self, worker: Belongings) -> None:
        self._workers.discard(worker)

    async def look(self, worker: Belongings) -> None:
        """Note the blocks that it uses now."""
        present = shared_memory.blocks().keys()
        worker.blocks &= present
        if unknown := present - worker.earlier_blocks - worker.blocks:

            def note() -> None:
                for pid in worker.processes():
                    used = shared_memory.used_by(pid, as_memory=True) & unknown
                    loop.call_soon_threadsafe(worker.blocks.update, used)

            loop = asyncio.get_running_loop()
            await self._in_thread("see a worker's shared memory", note, _LOOK_SECONDS)

    async def sweep(self, worker: Belongings, group: int) -> None:
        """Remove what is left of a worker whose first process, which led `group`, has ended."""
        try:
            if left := worker.processes():
                await self.look(worker)
                cleaners = await self._in_thread(
                    "name a worker's processes", lambda: _cleaners_among(left), _LOOK_SECONDS
                )
                if cleaners:
                    await _kill(worker, _CLEANER_SECONDS, spare=cleaners)
            system.signal_group(group, signal.SIGKILL)
            await _kill(worker, _KILL_SECONDS)
            await self._remove_blocks(worker)
        finally:
            self.forget(worker)

    async def _remove_blocks(self, worker: Belongings) -> None:
        names = shared_memory.blocks()
        unused = worker.blocks & names.keys()
        if not unused:
            return
        users = await self._in_thread(
            "see who uses shared memory", lambda: shared_memory.users(unused), _SEARCH_SECONDS
        )
        if users is None:
            return
        workers = {other.mark: other for other in self._workers}
        heirs = {pid: workers.get(system.mark_of(pid) or 0) for pid in users}
        foreign = {block for pid, heir in heirs.items() if not heir for block in users[pid]}
        for pid, heir in heirs.items():
            if heir and heir is not worker:  # ranks share blocks, and the last one to go removes
                heir.blocks |= users[pid] - foreign
                unused -= users[pid]
        for block in unused - foreign:
            shared_memory.remove(block, names[block])

    async def _watch(self) -> None:
        """A worker can die without warning, so its blocks are noted as they appear."""
        seen, looks_due, took = shared_memory.changed_at(), _LOOKS_PER_CHANGE, 0.0
        while self._workers:
            await asyncio.sleep(max(_WATCH_SECONDS, min(took, _LOOK_SECONDS) * _REST_PER_WORK))
            began, changed_at = time.monotonic(), shared_memory.changed_at()
            if changed_at != seen:
                seen, looks_due = changed_at, _LOOKS_PER_CHANGE
            if looks_due:
                looks_due -= 1
                for worker in list(self._workers):
                    await self.look(worker)
            took = time.monotonic() - began

    async def _in_thread(self, doing: str, work: Callable[[], T], seconds: float) -> T | None:
        """None if it takes too long, as when a process is stuck on a page from a stalled disk."""
        with tolerate(log, doing, TimeoutError):
            running = asyncio.get_running_loop().run_in_executor(self._threads, work)
            return await asyncio.wait_for(running, seconds)
        return None


def _cleaners_among(pids: Collection[int]) -> set[int]:
    commands = {pid: files.read_text(Path(f"/proc/{pid}/cmdline")) or "" for pid in pids}
    return {pid for pid, words in commands.items() if any(name in words for name in _CLEANERS)}


async def _kill(worker: Belongings, seconds: float, spare: Collection[int] = ()) -> None:
    """Kill its processes apart from `spare`, and wait for them all to be gone."""
    deadline = time.monotonic() + seconds
    while (left := worker.processes()) and time.monotonic() < deadline:
        for pid in left:
            with tolerate(log, f"kill process {pid}", OSError, level=logging.DEBUG):
                # One that is spared may have been frozen with its worker.
                os.kill(pid, signal.SIGCONT if pid in spare else signal.SIGKILL)
        await asyncio.sleep(_POLL_SECONDS)
