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
        self.supervised = supervised
        self.output = OutputPipe(log_file)
        self.lines = LinePipe() if spec.reads_lines else None
        self.reports = ReportSocket(lambda kind, values: hear(self, kind, values))
        self.reported = Reported()
        self.belongings: Belongings | None = None  # if it is to be swept up after
        self.pid = 0
        self.termination: asyncio.Future[None] | None = None
        self.exit: asyncio.Future[int] | None = None
        self.exit_code: int | None = None  # set only once its output has been read too
        self.untie: Callable[[], object] = lambda: None  # stops waiting for its client to hang up
        self.call_off_start: Callable[[], object] = lambda: None
        self.started = asyncio.Event()  # set too if the start fails
        self.announced = asyncio.Event()  # it has reported a port, or has ended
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
        """Signal only its first process."""
        if self.is_alive():
            _send([self.pid], number)

    def signal_script(self, number: int) -> None:
        """Spare the wrappers above it and the data loaders below. With no script, signal all."""
        if scripts := self.scripts():
            _send(scripts, number)
        else:
            self.signal_all(number)

    def signal_all(self, number: int) -> None:
        for group in self.groups():
            system.signal_group(group, number)

    def terminate(self) -> asyncio.Future[None]:
        """Send SIGTERM. The future is done when every process that may be saving has ended.

        Later calls return the same future, since a second SIGTERM could cut a save short.
        """
        self.termination = self.termination or asyncio.ensure_future(self._terminate())
        return self.termination

    async def _terminate(self) -> None:
        """The script comes first: a wrapper would close its pipes, or signal it a second time."""
        scripts, shells = self.scripts(), set[int]()
        has_script = bool(scripts)
        while scripts:
            # Freeze the shells above it, or they would take its exit for success, and run on.
            shells |= {pid for script in scripts for pid in self._above(script) if _is_shell(pid)}
            _send(shells, signal.SIGSTOP)
            handlers = self.reported.handlers
            handlers_below = (pid for pid in handlers if {*scripts} & {*self._above(pid)})
            savers = list({*scripts, *handlers_below})
            _send(savers, signal.SIGTERM)
            await self._ends_of(savers)
            scripts = self.scripts(at_least="torch")  # that one may have been a launcher
        if not self.belongings:
            self.signal_all(signal.SIGTERM)
        elif self.is_alive() or not has_script:
            rest = self.belongings.processes()
            # What reads the script's pipes is left to end by itself.
            wrappers = {*shells, self.pid} if self.is_alive() else shells
            # Parents come first, or a shell would run on to its next command.
            everyone = dict.fromkeys([*wrappers, *rest])
            _send(wrappers if has_script and shells else everyone, signal.SIGTERM)
            _send(shells, signal.SIGCONT)
            if not has_script:
                await self._ends_of(rest)
        await self._ends_of([self.pid])

    def _above(self, pid: int) -> Iterator[int]:
        """Its ancestors within this worker."""
        if not self._is_ours(pid):
            return
        parent = system.parent_of(pid)
        while self._is_ours(parent):
            yield parent
            parent = system.parent_of(parent)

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
