"""The memory that parts are in, and which part gives way to a new one."""

import asyncio
import contextlib
import math
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import xxhash

from meshctl import future, system, text
from meshctl.errors import MeshError
from meshctl.health import memory
from meshctl.rdma.buffers.buffer import RDMABuffer
from meshctl.remote.vaults import Part, Version

SLOTS = 3  # for one rank: the version that is safe, the one being copied, and the next
COPIES = 2  # as a rule, for another host's rank: the one that is safe, and the next
HEADROOM = 1 << 30  # bytes that are left to the scribe and the workers

_PIECE = 16 << 20
_hashers = ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0))), "meshctl-checksum")
_GRAIN = 256 << 10  # of a slot's size, so that objects may grow a little


def checksum(data: mmap.mmap, ranges: Iterable[tuple[int, int]]) -> int:
    """On several threads, none of which holds the GIL."""
    view = memoryview(data)
    pieces = (
        view[at : min(end, at + _PIECE)]
        for start, end in ranges
        for at in range(start, end, _PIECE)
    )
    return xxhash.xxh3_64_intdigest(b"".join(_hashers.map(_digest, pieces)))


def _digest(piece: memoryview) -> bytes:
    digest = xxhash.xxh3_64()
    digest.update(piece)
    return digest.digest()


class PartSlot:
    """Memory with no name: no other user can open it, and it goes with the vault."""

    def __init__(self, nbytes: int) -> None:
        self.fd = system.memory_file("meshctl-checkpoint")
        os.fchmod(self.fd, 0o600)
        self.part: Part | None = None
        self.is_copy = False
        self.pins = 0
        self.verified: tuple[str, asyncio.Future[bool]] | None = None  # for which reading
        self._checksum: asyncio.Future[int] | None = None
        self._buffer: RDMABuffer | None = None
        self._map(nbytes)

    def _map(self, nbytes: int) -> None:
        os.ftruncate(self.fd, nbytes)
        self.memory = mmap.mmap(self.fd, nbytes)

    @property
    def buffer(self) -> RDMABuffer:
        """It is kept, so that the adapter registers the memory once."""
        self._buffer = self._buffer or RDMABuffer(self.memory, read_only=True)
        return self._buffer

    def empty(self, nbytes: int) -> None:
        """It never shrinks, as a thread may still be reading it."""
        self.part = self._checksum = self.verified = None
        if nbytes > len(self.memory):
            self._drop_buffer()
            self._map(nbytes)

    def fill(self, part: Part) -> None:
        self.part, self.is_copy = part, False

    async def accept_copy(self, part: Part, expected: int) -> bool:
        """Whether the bytes have that checksum. Until that is known, nobody can find the part."""
        self._checksum = asyncio.ensure_future(self._measure(part.marks[-1]))
        if await self._checksum != expected:
            return False
        self.part, self.is_copy = part, True
        return True

    def seal(self) -> asyncio.Future[int]:
        """The checksum of the part as it was when this was first called."""
        assert self.part
        self._checksum = self._checksum or asyncio.ensure_future(self._measure(self.part.marks[-1]))
        return asyncio.shield(self._checksum)

    async def _measure(self, size: int) -> int:
        return await future.in_thread(checksum, self.memory, [(0, size)])

    async def is_intact(self) -> bool:
        assert self.part
        size, was_sealed = self.part.marks[-1], self._checksum is not None
        sealed = await self.seal()
        return not was_sealed or await self._measure(size) == sealed

    @contextlib.contextmanager
    def pinned(self) -> Iterator[None]:
        self.pins += 1
        try:
            yield
        finally:
            self.pins -= 1

    def close(self) -> None:
        self._drop_buffer()
        os.close(self.fd)

    def _drop_buffer(self) -> None:
        if self._buffer:
            self._buffer.drop().get()
            self._buffer = None


def victim(slots: Sequence[PartSlot], spare: Sequence[Version]) -> tuple[PartSlot | None, bool]:
    """The slot to reuse, and whether a new one would be better.

    It would if all are pinned, or if even that slot holds one of `spare`: the versions to keep,
    the most important first.
    """

    def worth(slot: PartSlot) -> tuple[int, tuple[object, ...]]:
        if not slot.part:
            return 0, ()
        version = slot.part.version
        importance = len(spare) - spare.index(version) if version in spare else 0
        return importance, version.age

    least = min((slot for slot in slots if not slot.pins), key=worth, default=None)
    return least, least is None or worth(least)[0] > 0


class Shelves:
    """A shelf has the slots of one rank, whether that runs on this host or on another."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._shelves: dict[tuple[str, int, int], list[PartSlot]] = {}

    def __iter__(self) -> Iterator[PartSlot]:
        return (slot for shelf in self._shelves.values() for slot in shelf)

    def _shelf(self, version: Version, rank: int) -> list[PartSlot]:
        return self._shelves.setdefault((version.folder, version.replica, rank), [])

    def find(self, version: Version, rank: int) -> PartSlot:
        for slot in self._shelf(version, rank):
            if slot.part and slot.part.version == version:
                return slot
        raise MeshError(f"{self._host} no longer has rank {rank}'s part")

    def take(self, version: Version, rank: int, nbytes: int, spare: Sequence[Version]) -> PartSlot:
        """An empty slot for a part of that size. Memory is added only to save one of `spare`."""
        shelf, nbytes = self._shelf(version, rank), math.ceil(nbytes / _GRAIN) * _GRAIN
        slot, wants_another = victim(shelf, spare)
        # All can be pinned only for as long as a dead host's transfer takes to time out.
        most_slots = SLOTS if slot else 2 * SLOTS
        if wants_another and len(shelf) < most_slots and _has_room(nbytes):
            slot = PartSlot(nbytes)
            shelf.append(slot)
        if not slot or (nbytes > len(slot.memory) and not _has_room(nbytes - len(slot.memory))):
            raise MeshError(f"{self._host} has no memory for another {text.size(nbytes)}")
        slot.empty(nbytes)
        return slot

    def check_room(self, parts: int) -> None:
        """Raise unless there is room for `parts` bytes of this host's ranks, and for a peer's."""
        needed = (SLOTS + COPIES) * parts + HEADROOM
        spare = memory.spare() + sum(len(slot.memory) for slot in self)
        if needed > spare:
            raise MeshError(
                f"checkpoints in memory need {text.size(needed)} on {self._host}, which has "
                f"{text.size(max(0, spare))} to spare; raise the job's memory, such as slurm.mem"
            )

    def supersede(self, safe: Version) -> None:
        """Free the parts that earlier sessions of its replica have left."""
        for (folder, replica, _), shelf in self._shelves.items():
            if (folder, replica) != (safe.folder, safe.replica):
                continue
            for slot in list(shelf):
                if slot.part and slot.part.version.session < safe.session and not slot.pins:
                    shelf.remove(slot)
                    slot.close()


def _has_room(nbytes: int) -> bool:
    return memory.spare() - nbytes > HEADROOM // 2
