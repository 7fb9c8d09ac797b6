"""RDMABuffer and RDMABatch."""

import concurrent.futures
import ctypes
import functools
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar

from meshctl.errors import ConfigError
from meshctl.future import Future
from meshctl.rdma.buffers import gpu, membership, messages, owner, peer
from meshctl.rdma.buffers.connection import Deadline
from meshctl.rdma.buffers.memory import Memory
from meshctl.rdma.buffers.messages import ByteRange
from meshctl.rdma.buffers.move import Move, Transfer
from meshctl.rdma.buffers.owner import Contact
from meshctl.rdma.verbs import Access

T = TypeVar("T")

TIMEOUT = 60.0


class RDMABuffer:
    """A contiguous tensor, array or memoryview that a run's processes can read and write.

    Nothing is copied, and the memory stays alive until `drop`. Pickling gives a small handle.
    """

    def __init__(self, data: Any, *, read_only: bool = False) -> None:
        memory, here = Memory(data), owner.this_process()
        self.nbytes: int = memory.nbytes
        self.read_only: bool = read_only or not memory.writable
        self._name = here.export(memory, read_only=read_only)
        self._owner, self._on_device = here.id, memory.on_device
        self._contact: Contact | None = None
        self._other_contacts: list[Contact] = []

    def __reduce__(self) -> tuple[Any, ...]:
        known = [self._contact, *self._other_contacts]
        contacts = owner.this_process().contacts() if self._is_local else filter(None, known)
        facts = self.nbytes, self.read_only, self._name, self._owner, self._on_device
        return _handle, (*facts, *(tuple(contact) for contact in contacts))

    def __repr__(self) -> str:
        access = ", read-only" if self.read_only else ""
        return f"RDMABuffer({self.nbytes} bytes{access})"

    def read_into(
        self, local: Any, *, offset: int | None = None, timeout: float = TIMEOUT
    ) -> Future[Transfer]:
        """Fill `local` from this buffer. Without `offset`, their sizes must match."""
        return RDMABatch().read_into(self, local, offset=offset).submit(timeout)

    def write_from(
        self, local: Any, *, offset: int | None = None, timeout: float = TIMEOUT
    ) -> Future[Transfer]:
        """Copy `local` into this buffer. Without `offset`, their sizes must match."""
        return RDMABatch().write_from(self, local, offset=offset).submit(timeout)

    def drop(self, timeout: float = TIMEOUT) -> Future[None]:
        """Withdraw the buffer, from any process. Once that is done, nothing touches its memory."""
        if self._is_local:
            return Future(_run_now(lambda: owner.this_process().drop(self._name)))
        there, request = self._peer(), messages.DropBuffer(self._name)
        return Future(there.submit(lambda: there.connection.call(request), Deadline(timeout)))

    @property
    def _is_local(self) -> bool:
        return self._owner == owner.this_process().id

    def _peer(self) -> peer.Peer:
        if self._contact is None:
            raise owner.out_of_reach("the buffer")
        return peer.for_owner(self._contact, self._owner)


def _handle(
    nbytes: int, read_only: bool, name: str, home: str, on_device: bool, *contacts: Any
) -> RDMABuffer:
    """Unpickle a buffer. Pickles name this function, so its name and arguments must stay."""
    buffer = RDMABuffer.__new__(RDMABuffer)
    buffer.nbytes, buffer.read_only, buffer._name = nbytes, read_only, name
    buffer._owner, buffer._on_device = home, on_device
    known = owner.ours_first(Contact(*each) for each in contacts if each)
    buffer._contact = known[0] if known else None
    buffer._other_contacts = known[1:]
    return buffer


class RDMABatch:
    """Transfers that are submitted as one: pipelined for each owner, and in parallel across owners.

    `local` may be an RDMABuffer of this process, whose registration is then reused. Transfers in a
    batch may run in any order, so one that writes must not overlap another.
    """

    def __init__(self) -> None:
        self._planned: list[tuple[RDMABuffer, Any, int | None, bool]] = []

    def read_into(self, buffer: RDMABuffer, local: Any, *, offset: int | None = None) -> Self:
        self._planned.append((buffer, local, offset, False))
        return self

    def write_from(self, buffer: RDMABuffer, local: Any, *, offset: int | None = None) -> Self:
        self._planned.append((buffer, local, offset, True))
        return self

    def submit(self, timeout: float = TIMEOUT) -> Future[Transfer]:
        """Bad arguments raise here, before any byte moves."""
        began, deadline = time.perf_counter(), Deadline(timeout)
        moves: dict[peer.Peer | None, list[Move]] = {}
        for buffer, local, offset, write in self._planned:
            there = None if buffer._is_local else buffer._peer()
            moves.setdefault(there, []).append(_plan(buffer, local, offset, write=write))
        # These stay registered after the transfer, since they belong to buffers of our own.
        own_buffers = [local for _, local, *_ in self._planned if isinstance(local, RDMABuffer)]
        kept = {id(_memory_of(buffer)) for buffer in own_buffers}

        def carry(there: peer.Peer | None) -> set[str]:
            try:
                return there.transfer(moves[there]) if there else _copy_here(moves[there])
            finally:
                for move in moves[there]:
                    if id(move.local) not in kept:
                        move.local.close()

        # The key None stands for this process, whose share is copied on the caller's thread.
        parts = [
            there.submit(functools.partial(carry, there), deadline) for there in moves if there
        ]
        if None in moves:
            parts.append(_run_now(lambda: carry(None)))
        nbytes = sum(move.span.length for group in moves.values() for move in group)

        def outcome() -> Transfer:
            used = {"memory"}.union(*(part.result() for part in parts))
            slowest = max(used, key=membership.CHANNELS.index)
            return Transfer(slowest, nbytes, time.perf_counter() - began)

        return _TransferFuture(parts, outcome, deadline)


class _TransferFuture(Future[Transfer]):
    """A `get` that times out stops the transfer too, so that its memory is safe to reuse."""

    def __init__(
        self,
        parts: Sequence["concurrent.futures.Future[Any]"],
        outcome: Callable[[], Transfer],
        deadline: Deadline,
    ) -> None:
        super().__init__(concurrent.futures.Future())
        self._parts, self._outcome, self._deadline = parts, outcome, deadline
        self._once = threading.Lock()
        for part in parts:
            part.add_done_callback(self._finish)
        self._finish()

    def _finish(self, _: object = None) -> None:
        if all(part.done() for part in self._parts) and self._once.acquire(blocking=False):
            try:
                self._work.set_result(self._outcome())
            except concurrent.futures.CancelledError:
                self._work.set_exception(TimeoutError("the transfer timed out before it began"))
            except Exception as error:
                self._work.set_exception(error)

    def get(self, timeout: float | None = None) -> Transfer:
        self._refuse_if_inherited()
        if not concurrent.futures.wait([self._work], timeout).done:
            self._deadline.expire()
            for part in self._parts:
                part.cancel()
        return self._work.result()


def _run_now(work: Callable[[], T]) -> "concurrent.futures.Future[T]":
    result: concurrent.futures.Future[T] = concurrent.futures.Future()
    try:
        result.set_result(work())
    except Exception as error:
        result.set_exception(error)
    return result


def _export_of(buffer: RDMABuffer) -> owner.Export:
    if not buffer._is_local:
        raise ConfigError("one end of a transfer must be in this process")
    return owner.this_process().find(ByteRange(buffer._name, 0, 0), write=False)


def _memory_of(buffer: RDMABuffer) -> Memory:
    return _export_of(buffer).memory


def _plan(buffer: RDMABuffer, local: Any, offset: int | None, *, write: bool) -> Move:
    if isinstance(local, RDMABuffer):
        export = _export_of(local)
        memory, access = export.memory, export.access
        memory.mark_produced()
    else:
        memory = Memory(local)
        access = Access.NONE if write else Access.LOCAL_WRITE
    if write and buffer.read_only:
        raise ConfigError("the buffer is read-only")
    if not write and not memory.writable:
        raise ConfigError(
            "cannot read into read-only memory; pass a bytearray, an array or a tensor"
        )
    if offset is None and memory.nbytes != buffer.nbytes:
        raise ConfigError(
            f"the buffer has {buffer.nbytes} bytes, but the local memory has {memory.nbytes}; "
            "give an offset to transfer a part"
        )
    offset = offset or 0
    if not 0 <= offset <= buffer.nbytes - memory.nbytes:
        raise ConfigError(
            f"{memory.nbytes} bytes at offset {offset} do not fit the buffer's {buffer.nbytes}"
        )
    return Move(
        ByteRange(buffer._name, offset, memory.nbytes), buffer._on_device, memory, access, write
    )


def _copy_here(moves: Sequence[Move]) -> set[str]:
    for move in moves:
        shared = owner.this_process().find(move.span, write=move.write).memory
        if move.write:
            source, start, target, to = move.local, 0, shared, move.span.offset
        else:
            source, start, target, to = shared, move.span.offset, move.local, 0
        length = move.span.length
        with target.using(), source.using():
            if length and (target.on_device or source.on_device):
                gpu.as_bytes(target, to, length).copy_(gpu.as_bytes(source, start, length))
            else:
                ctypes.memmove(target.address + to, source.address + start, length)
    return {"memory"}
