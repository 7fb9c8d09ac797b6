"""One process that an agent runs, with all that descends from it."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from meshctl import system
from meshctl.agent.leftovers import Belongings
from meshctl.agent.lines import LinePipe
from meshctl.agent.output import OutputPipe
from meshctl.agent.reports import Reported, ReportSocket
from meshctl.config.launchers import SHELLS
from meshctl.diagnosis.records import Stack
from meshctl.remote.protocol import ProcSpec

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.002, 0.05


class Process:
    """Its *script* is the Python process that trains, which may be below any number of wrappers."""

    def __init__(
        self,
        spec: ProcSpec,
        log_file: Path,
        hear: Callable[["Process", object, list[Any]], None],
        *,
        supervised: bool,
    ) -> None:
        self.spec = spec
        self.supervised, self.stops_last = supervised, spec.stops_last
        self.output = OutputPipe(log_file)
        self.lines = LinePipe() if spec.reads_lines else None
        self.reports = ReportSocket(lambda kind, values: hear(self, kind, values))
        self.reported = Reported()
        self.belongings: Belongings | None = None  # if it is to be swept up after
        self.pid = 0
        self.termination: asyncio.Future[None] | None = None
        self.exit: asyncio.Future[int] | None = None
        self.exit_code: int | None = None  # once its output is in, too
        self.untie: Callable[[], object] = lambda: None
        self.call_off_start: Callable[[], object] = lambda: None
        self.started = asyncio.Event()  # or failed to
        self.announced = asyncio.Event()  # a port, or its end
        self.ended = asyncio.Event()
        self.swept = asyncio.Event()  # it has ended, and what it left has gone
        self.being_looked_at = asyncio.Lock()
        self.answer: asyncio.Future[object] | None = None  # that its watcher is to give
        self.stopped_stack: Stack = ()  # kept, since taking it may wake the process

    def is_alive(self) -> bool:
        return self.exit is not None and not self.exit.done()

    def scripts(self, at_least: str = "python") -> list[int]:
        """The live processes that have given the surest sign of being its script."""
        return self.reported.scripts(self._is_ours, at_least)

    def watched(self, now: float) -> int | None:
        self.forget_ended_watchers(now)
        return self.reported.watched()

    def forget_ended_watchers(self, now: float) -> None:
        self.reported.forget_ended_watchers(self._is_ours, now)

    def groups(self) -> set[int]:
        """The process groups to freeze. A wrapper such as `timeout` makes one of its own."""
        found = {self.pid} if self.is_alive() else set()
        for pid in self.scripts():
            with contextlib.suppress(ProcessLookupError):
                found.add(os.getpgid(pid))
        return found

    def signal(self, number: int) -> None:
        """Its first process."""
        _send([self.pid] if self.is_alive() else [], number)

    def signal_script(self, number: int) -> None:
        """Neither the wrappers above it, nor the data loaders below. If it has none, all."""
        if scripts := self.scripts():
            _send(scripts, number)
        else:
            self.signal_all(number)

    def signal_all(self, number: int) -> None:
        for group in self.groups():
            system.signal_group(group, number)

    def terminate(self) -> asyncio.Future[None]:
        """Done when all that may be saving has ended. Only once: twice could cut a save short."""
        self.termination = self.termination or asyncio.ensure_future(self._terminate())
        return self.termination

    async def _terminate(self) -> None:
        """The script first, since a wrapper would take its pipes along, or pass the signal on."""
        scripts, shells = self.scripts(), set[int]()
        has_script = bool(scripts)
        while scripts:
            # Or a shell would take the script's exit for success, and run its next line.
            shells |= {pid for script in scripts for pid in self._above(script) if _is_shell(pid)}
            _send(shells, signal.SIGSTOP)
            below = (pid for pid in self.reported.handlers if {*scripts} & {*self._above(pid)})
            savers = list({*scripts, *below})
            _send(savers, signal.SIGTERM)
            await self._ends_of(savers)
            scripts = self.scripts(at_least="torch")  # that one may have been a launcher
        if not self.belongings:
            self.signal_all(signal.SIGTERM)
        elif self.is_alive() or not has_script:
            rest = self.belongings.processes()
            # What reads the script's pipes is left to end by itself.
            first = {*shells, *([self.pid] if self.is_alive() else [])}
            _send(first if has_script and shells else {*first, *rest}, signal.SIGTERM)
            _send(shells, signal.SIGCONT)
            await self._ends_of([] if has_script else rest)
        await self._ends_of([self.pid])

    def _above(self, pid: int) -> Iterator[int]:
        """Its ancestors within this worker."""
        while self._is_ours(pid) and self._is_ours(pid := system.parent_of(pid)):
            yield pid

    async def _ends_of(self, pids: list[int]) -> None:
        if self.pid in pids and self.exit:
            await asyncio.wait([self.exit])
        pause = _FIRST_POLL_SECONDS
        while any(pid != self.pid and self._is_ours(pid) for pid in pids):
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_POLL_SECONDS)

    def _is_ours(self, pid: int) -> bool:
        """Whether it lives, and is no other process that has been given the same id."""
        if pid == self.pid:
            return self.is_alive()
        is_marked = self.belongings and system.mark_of(pid) == self.belongings.mark
        return bool(is_marked) and system.is_alive(pid)

    def hang_up(self) -> None:
        self.reports.close()
        if self.lines:
            self.lines.close()


def _is_shell(pid: int) -> bool:
    """By its program, since a script that is executed gives the process its own name."""
    with contextlib.suppress(OSError):
        return Path(f"/proc/{pid}/exe").readlink().name in SHELLS
    return False


def _send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):  # it has just ended
            os.kill(pid, number)
