"""One rank of a mesh of processes, whichever process fills it now."""

import asyncio
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from meshctl import future, wire
from meshctl.actors import places
from meshctl.actors.allowance import Allowance
from meshctl.actors.line import Call, Line, ask
from meshctl.actors.places import Whereabouts
from meshctl.errors import SupervisionError
from meshctl.remote.host import Proc

_PROBE_SECONDS = 0.3  # that a call waits to learn whether a silent host is back
_LOOK_SECONDS = 10  # that it waits for the shared disk
_REVISIT_SECONDS = 1


class UnsentError(SupervisionError):
    """The call never left, so it may go elsewhere."""


class Slot:
    """A process has one for each rank, so its calls leave in order whichever handle makes them.

    Methods are for the background loop. Any thread may read the properties and `allowances`.
    """

    def __init__(self, mesh: str, rank: int, proc: Proc, mends_itself: bool) -> None:
        self.mesh, self.rank, self.proc, self.mends_itself = mesh, rank, proc, mends_itself
        self._begin()
        _slots[mesh, rank] = self

    def _begin(self) -> None:
        self.allowances: defaultdict[str, Allowance] = defaultdict(Allowance)  # by actor
        self.line: Line | None = None
        self.mending: asyncio.Task[None] | None = None
        self.not_mended = ""  # the reason, if mending has failed or been given up
        self.on_death: Callable[[Slot], None] | None = None  # set in the process that spawned it
        self._backlog: list[Call] = []
        self._delivering: asyncio.Task[None] | None = None
        self._probe: asyncio.Task[bool] | None = None
        self._looked_at = 0.0

    def __reduce__(self) -> tuple[Any, ...]:
        host = self.proc.host
        where = Whereabouts.of(self.proc), host.folder.path, host.timeout
        return _slot, (self.mesh, self.rank, self.mends_itself, *where)

    @property
    def is_down(self) -> bool:
        line = self.line
        return bool(self.mending or (line and line.is_broken))

    @property
    def is_dying(self) -> bool:
        """Its connection has gone, and its calls are about to be told why."""
        line = self.line
        return bool(line and line.is_broken and not line.end)

    def send(self, call: Call) -> None:
        if self.line and self.line.is_open and not (self.mending or self._backlog):
            self.line.send(call)
        else:
            self._backlog.append(call)
            self._delivering = self._delivering or asyncio.create_task(self._deliver())

    async def ask(self, request: wire.Request[wire.Reply]) -> wire.Reply:
        reply: wire.Reply = await ask(self.send, request)
        return reply

    def revisit(self) -> None:
        """Find out, for later calls, whether it is back."""
        if self.is_down and time.monotonic() > self._looked_at + _REVISIT_SECONDS:
            self._delivering = self._delivering or asyncio.create_task(self._deliver())

    def line_to(self, proc: Proc) -> Line:
        return Line(proc, self._ended)

    def _ended(self, line: Line) -> None:
        assert line.end
        if line is self.line and self.on_death and line.end.what != "connection":
            self.on_death(self)

    async def _deliver(self) -> None:
        line = await self._settled_line()
        if line.end and await self._is_back(line) and self.line is line:
            self.line = None
        line = await self._settled_line()
        backlog, self._backlog, self._delivering = self._backlog, [], None
        for call in backlog:
            if line.end:
                call.answer(UnsentError(f"{line.end.words}\n{self.not_mended}".strip()))
            else:
                line.send(call)

    async def _settled_line(self) -> Line:
        while True:
            if self.mending:
                await asyncio.wait([self.mending])
                continue
            line = self.line = self.line or self.line_to(self.proc)
            await line.settle()
            if line is self.line and not self.mending:
                return line

    async def _is_back(self, line: Line) -> bool:
        assert line.end
        self._looked_at = time.monotonic()
        if not self.on_death and await self.follow():
            return True
        if line.end.what != "host":
            return line.end.what == "connection"
        if self._probe is None:
            self._probe = asyncio.create_task(self.proc.host.answers(self.proc.host.timeout))
            await asyncio.wait([self._probe], timeout=_PROBE_SECONDS)
        probe = self._probe
        if not probe.done():
            return False
        self._probe = None
        return probe.result()

    async def follow(self) -> bool:
        """If the mesh's owner has mended this rank, move to the new process. Returns whether."""
        host = self.proc.host
        try:
            async with asyncio.timeout(_LOOK_SECONDS):
                place = (await future.in_thread(places.read, host.folder, self.mesh)).get(self.rank)
        except TimeoutError:
            return False
        if place is None or place.key == self.proc.key:
            return False
        self.proc, self.line = place.proc(host.folder.path, host.timeout), None
        return True


_slots: "weakref.WeakValueDictionary[tuple[str, int], Slot]" = weakref.WeakValueDictionary()
_expected: dict[tuple[str, int], Whereabouts] = {}
_lock = threading.Lock()


def expect(mesh: str, ranks: Mapping[int, Whereabouts]) -> None:
    """Handles that arrive from now on lead there, whatever place they were pickled with."""
    _expected.update({(mesh, rank): place for rank, place in ranks.items()})


def _slot(
    mesh: str, rank: int, mends_itself: bool, place: Whereabouts, run_dir: Path, timeout: float
) -> Slot:
    with _lock:
        known, place = _slots.get((mesh, rank)), _expected.get((mesh, rank), place)
        return known or Slot(mesh, rank, place.proc(run_dir, timeout), mends_itself)


def _begin_in_child() -> None:
    global _lock
    _lock = threading.Lock()
    for slot in list(_slots.values()):
        slot._begin()


os.register_at_fork(after_in_child=_begin_in_child)
