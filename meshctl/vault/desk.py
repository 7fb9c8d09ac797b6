"""What a vault does for one worker. `checkpoints.session` is the other end."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from meshctl.checkpoints.folder import WRITE_SECONDS
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import vaults
from meshctl.remote.vaults import Part, Version
from meshctl.store import events as ev
from meshctl.vault.circle import Circle, wholes
from meshctl.vault.copies import Copies, merged
from meshctl.vault.disk import Writer
from meshctl.vault.shelves import PartSlot, Shelves
from meshctl.wire import Address

log = logging.getLogger(__name__)

_FAILED_COPIES = 3  # in a row, before the user hears of them: a lost peer is soon replaced


class _Ask(Struct, frozen=True, tag_field="ask", tag=lambda name: name[1:].lower()):
    pass


class _Attach(_Ask, frozen=True):
    version: Version  # of which only the folder, the replica and the session count
    rank: int


class _Reserve(_Ask, frozen=True):
    """The answer is this vault's address."""

    nbytes: int


class _Confirm(_Ask, frozen=True):
    """Every rank has reserved. Refused if there is no room for all of this host's."""

    leader: Address  # rank 0's vault


class _Status(_Ask, frozen=True):
    """Whether a copy is under way, whether the last one failed, and whether files are written."""


class _Take(_Ask, frozen=True):
    """The answer comes with the descriptor of a slot to fill."""

    nbytes: int
    spare: list[Version | None]


class _Commit(_Ask, frozen=True):
    version: Version
    marks: list[int]
    copy: bool
    write: bool
    safe: Version | None  # the newest that all ranks have copied


class _Locate(_Ask, frozen=True):
    pass


class _Read(_Ask, frozen=True):
    version: Version
    rank: int
    holders: list[Address]
    ranges: list[tuple[int, int]]
    reading: str


class _Loaded(_Ask, frozen=True):
    step: int
    source: Literal["memory", "peer", "files"]
    seconds: float


Ask = _Attach | _Reserve | _Confirm | _Status | _Take | _Commit | _Locate | _Read | _Loaded


class Rooms(NamedTuple):
    """What all desks of a vault share."""

    port: int
    shelves: Shelves
    circle: Circle
    copies: Copies
    writer: Writer
    desks: set["Desk"]  # of the workers that are attached
    leaders: dict[tuple[str, int], tuple[str, Address]]  # by folder and replica, with the session
    writing: dict[tuple[str, int, int], asyncio.Task[None]]  # the latest of each shelf
    tasks: asyncio.TaskGroup


class Desk:
    def __init__(self, rooms: Rooms) -> None:
        self._rooms = rooms
        self.whose: Version
        self.rank = self.reserved = self._failed_copies = 0
        self._taken: PartSlot | None = None
        self._copying: asyncio.Task[None] | None = None
        self._has_superseded = False

    async def answer(self, ask: Ask) -> tuple[object, list[int]]:
        """With descriptors, which the caller closes."""
        rooms = self._rooms
        match ask:
            case _Attach():
                await rooms.circle.neighbourhood(fresh=True, everyone=not ask.rank)
                self.whose, self.rank = ask.version, ask.rank
                rooms.desks.add(self)
            case _Reserve():
                self.reserved = ask.nbytes
                return Address((await rooms.circle.neighbourhood()).own.ip, rooms.port), []
            case _Confirm():
                whose = self.whose
                rooms.leaders[whose.folder, whose.replica] = whose.session, ask.leader
                rooms.shelves.check_room(sum(desk.reserved for desk in rooms.desks))
            case _Status():
                return [_runs(self._copying), self._failed_copies > 0, self._is_writing()], []
            case _Take():
                return None, [self._take(ask)]
            case _Commit():
                self._commit(ask)
            case _Locate():
                return await self._locate(), []
            case _Read():
                wanted = vaults.Lend(ask.version, ask.rank, merged(ask.ranges), ask.reading)
                was_local, fd = await rooms.copies.read(wanted, ask.holders)
                return was_local, [fd]
            case _Loaded():
                event = ev.CheckpointLoaded(self.whose.replica, ask.step, ask.source, ask.seconds)
                rooms.circle.tell(event)
        return None, []

    def leave(self) -> None:
        """The worker has gone. Its parts may be kept for long, so each now gets a checksum."""
        self._rooms.desks.discard(self)
        for slot in self._rooms.shelves:
            if slot.part and slot.part.rank == self.rank:
                slot.seal()

    def _is_writing(self) -> bool:
        """A write outlasts the worker that began it, and keeps its slot."""
        return _runs(self._rooms.writing.get((self.whose.folder, self.whose.replica, self.rank)))

    def _take(self, ask: _Take) -> int:
        spare = [version for version in ask.spare if version]
        self._taken = self._rooms.shelves.take(self.whose, self.rank, ask.nbytes, spare)
        return os.dup(self._taken.fd)

    def _commit(self, ask: _Commit) -> None:
        slot, self._taken = self._taken, None
        assert slot
        slot.fill(Part(ask.version, self.rank, ask.marks))
        if ask.copy:
            self._copying = self._while_pinned(slot, self._copy(slot, ask.safe))
        if ask.write:
            writing = self._while_pinned(slot, self._write(ask.version))
            self._rooms.writing[self.whose.folder, self.whose.replica, self.rank] = writing
        # Once a version of this session is safe, rank 0 has those of earlier sessions freed.
        is_due = self.rank == 0 and not self._has_superseded
        if is_due and ask.safe and ask.safe.session == self.whose.session:
            self._has_superseded = True
            self._rooms.tasks.create_task(self._supersede(ask.safe))

    def _while_pinned(self, slot: PartSlot, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `work` as a task. The slot is pinned at once, before that task begins."""
        pin = contextlib.ExitStack()
        pin.enter_context(slot.pinned())

        async def run() -> None:
            with pin:
                await work

        return self._rooms.tasks.create_task(run())

    async def _copy(self, slot: PartSlot, safe: Version | None) -> None:
        try:
            await self._rooms.copies.send(slot, [safe] if safe else [])
            self._failed_copies = 0
        except MeshError as error:
            log.warning("could not copy rank %d's part: %s", self.rank, error)
            self._failed_copies += 1
            if self._failed_copies == _FAILED_COPIES:
                host = self._rooms.circle.host
                self._rooms.circle.tell(ev.Notice(f"{host}'s checkpoints have no copy: {error}"))

    async def _write(self, version: Version) -> None:
        """The leader does it once, however many ask."""
        _, leader = self._rooms.leaders[version.folder, version.replica]
        with tolerate(log, f"have step {version.step} written", MeshError):
            await self._rooms.circle.call(leader, vaults.WriteVersion(version), 2 * WRITE_SECONDS)

    async def _supersede(self, safe: Version) -> None:
        circle = self._rooms.circle
        for vault, stock in (await circle.survey()).items():
            if any(part.version.session < safe.session for part in stock.saved + stock.copies):
                with tolerate(log, f"free older parts at {vault}", MeshError):
                    await circle.call(vault, vaults.Supersede(safe))

    async def _locate(self) -> list[vaults.Whole]:
        """The versions to load from. A replica that still trains will soon overwrite its own."""
        stocks, whose = await self._rooms.circle.survey(), self.whose
        training = {session for stock in stocks.values() for session in stock.sessions}
        return [
            whole
            for whole in wholes(stocks)
            if whole.version.folder == whose.folder
            if whole.version.replica == whose.replica or whole.version.session not in training
        ]


def _runs(task: asyncio.Task[None] | None) -> bool:
    return bool(task and not task.done())
