"""Moving parts between vaults, by RDMABuffer, and checking what arrives."""

import asyncio
import logging
import mmap
import os
import pickle
from collections.abc import Sequence

from meshctl import future, system
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.buffers.buffer import RDMABatch, RDMABuffer
from meshctl.remote import vaults
from meshctl.remote.vaults import Version
from meshctl.store import events as ev
from meshctl.vault.circle import Circle
from meshctl.vault.shelves import PartSlot, Shelves, checksum
from meshctl.wire import Address

log = logging.getLogger(__name__)

_BASE_SECONDS = 30
_SLOWEST = 10 << 20  # bytes a second
_GAP = 64 << 10  # between two ranges, below which they are read as one


def patience_for(nbytes: int) -> float:
    return _BASE_SECONDS + nbytes / _SLOWEST


def merged(ranges: Sequence[tuple[int, int]]) -> list[tuple[int, int]]:
    """The ranges in order, with those joined that overlap or lie close together."""
    found: list[tuple[int, int]] = []
    for start, end in sorted(ranges):
        if found and start <= found[-1][1] + _GAP:
            found[-1] = found[-1][0], max(end, found[-1][1])
        elif start < end:
            found.append((start, end))
    return found


class Copies:
    def __init__(self, shelves: Shelves, circle: Circle) -> None:
        self._shelves, self._circle = shelves, circle
        self._dialling = asyncio.Lock()
        self._channel = ""  # of the last copy that came

    async def send(self, slot: PartSlot, spare: list[Version]) -> None:
        part = slot.part
        assert part
        sealed = await slot.seal()
        async with self._dialling:
            peer = await self._circle.peer()
        if peer:
            request = vaults.KeepCopy(part, sealed, pickle.dumps(slot.buffer), spare)
            await peer.call(request, 2 * patience_for(len(slot.memory)))

    async def keep(self, request: vaults.KeepCopy) -> None:
        await self._circle.neighbourhood()
        part, source = request.part, pickle.loads(request.buffer)
        slot = self._shelves.take(part.version, part.rank, source.nbytes, request.spare)
        fits = len(slot.memory) == source.nbytes
        target = slot.buffer if fits else memoryview(slot.memory)[: source.nbytes]
        with slot.pinned():
            channel = await _carry(RDMABatch().read_into(source, target), source.nbytes)
            if channel != self._channel:
                log.info("copies arrive by %s", channel)
                self._channel = channel
            if not await slot.accept_copy(part, request.checksum):
                raise MeshError(f"a copy arrived damaged on {self._circle.host}")

    async def verified(self, version: Version, rank: int, reading: str) -> PartSlot:
        """A part that fails its checksum is forgotten."""
        slot = self._shelves.find(version, rank)
        with slot.pinned():
            if not slot.verified or slot.verified[0] != reading:
                slot.verified = reading, asyncio.ensure_future(slot.is_intact())
            if await asyncio.shield(slot.verified[1]):
                return slot
        damage = f"rank {rank}'s part of step {version.step} fails its checksum"
        if slot.part:
            slot.part = None
            self._circle.tell(ev.Notice(f"in the memory of {self._circle.host}, {damage}"))
        raise MeshError(damage)

    async def lend(self, request: vaults.Lend) -> tuple[bytes, int, int]:
        await self._circle.neighbourhood()
        slot = await self.verified(request.version, request.rank, request.reading)
        with slot.pinned():
            expected = await future.in_thread(checksum, slot.memory, request.ranges)
            return pickle.dumps(slot.buffer), len(slot.memory), expected

    async def read(self, wanted: vaults.Lend, holders: Sequence[Address]) -> tuple[bool, int]:
        """Whether the part was saved on this host, and a descriptor for the caller to close."""
        try:
            slot = await self.verified(wanted.version, wanted.rank, wanted.reading)
            return not slot.is_copy, os.dup(slot.fd)
        except MeshError as error:
            problem = error
        for holder in holders:
            with tolerate(log, f"read rank {wanted.rank}'s part from {holder}", MeshError):
                return False, await self._borrow(wanted, holder)
        raise MeshError(f"{problem}, and no other host could give it")

    async def _borrow(self, wanted: vaults.Lend, holder: Address) -> int:
        """Only the wanted ranges take memory."""
        nbytes = sum(end - start for start, end in wanted.ranges)
        pickled, size, expected = await self._circle.call(holder, wanted, patience_for(nbytes))
        source: RDMABuffer = pickle.loads(pickled)
        with os.fdopen(system.memory_file("meshctl-loan"), "r+b") as file:
            os.fchmod(file.fileno(), 0o600)
            file.truncate(size)
            memory, batch = mmap.mmap(file.fileno(), size), RDMABatch()
            for start, end in wanted.ranges:
                batch.read_into(source, memoryview(memory)[start:end], offset=start)
            await _carry(batch, nbytes)
            if await future.in_thread(checksum, memory, wanted.ranges) != expected:
                raise MeshError("it arrived damaged")
            return os.dup(file.fileno())


async def _carry(batch: RDMABatch, nbytes: int) -> str:
    """Returns the channel."""
    try:
        return (await batch.submit(patience_for(nbytes))).channel
    except OSError as error:  # which a timeout is too
        raise MeshError(str(error)) from None
