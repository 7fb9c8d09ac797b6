"""The process that holds buffers: its table of them, and the threads that answer for them."""

import asyncio
import concurrent.futures
import contextlib
import functools
import logging
import math
import os
import secrets
import socket
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

import msgspec

from meshctl import future, wire
from meshctl.errors import MeshError
from meshctl.rdma.buffers import gpu, membership, messages, rails, same_host
from meshctl.rdma.buffers.connection import BlockingConnection, Deadline, admit
from meshctl.rdma.buffers.memory import Memory
from meshctl.rdma.buffers.messages import ByteRange
from meshctl.rdma.verbs import Access
from meshctl.rdma.verbs.channel import Channel

log = logging.getLogger(__name__)


class Contact(NamedTuple):
    """Where an owner listens, and the key that it asks for."""

    ip: str
    port: int
    key: str


def out_of_reach(what: str) -> MeshError:
    return MeshError(
        f"{what} was sent from outside any run, or inherited by a fork, so nobody can reach it; "
        "pickle it while its owner is in a job"
    )


def ours_first(contacts: Iterable[Contact]) -> list[Contact]:
    """An owner that holds several jobs has a contact for each."""
    runs = membership.runs()
    return sorted(contacts, key=lambda contact: Path(contact.key) not in runs)


class Export(NamedTuple):
    memory: Memory
    read_only: bool

    @property
    def access(self) -> Access:
        if self.read_only:  # this process may still read into it
            return Access.READ_ONLY_TO_PEERS if self.memory.writable else Access.REMOTE_READ
        return Access.ALL


class Publication(Protocol):
    version: int
    manifest: bytes


class _Door(NamedTuple):
    """Where the members of one run reach this owner."""

    contact: Contact
    listening: concurrent.futures.Future[None]


class Owner:
    def __init__(self) -> None:
        self.id = secrets.token_hex(6)
        self._exports: dict[str, Export] = {}
        self._publications: dict[str, Publication] = {}
        self._doors: dict[Path, _Door] = {}  # by the run's key
        self._changed = threading.Condition()

    def export(self, memory: Memory, *, read_only: bool) -> str:
        name = secrets.token_hex(8)
        self._exports[name] = Export(memory, read_only or not memory.writable)
        return name

    def drop(self, name: str) -> None:
        if export := self._exports.pop(name, None):
            export.memory.close()

    def find(self, span: ByteRange, *, write: bool) -> Export:
        export = self._exports.get(span.buffer)
        if export is None:
            raise MeshError("the buffer has been dropped")
        if write and export.read_only:
            raise MeshError("the buffer is read-only")
        if not 0 <= span.offset <= span.offset + span.length <= export.memory.nbytes:
            raise MeshError("the transfer reaches outside the buffer")
        with export.memory.using():
            export.memory.synchronize()
        return export

    def publish(self, name: str, publication: Publication | None) -> None:
        with self._changed:
            if publication:
                self._publications[name] = publication
            else:
                self._publications.pop(name, None)
            self._changed.notify_all()

    def wait_for_publication(self, name: str, after: int, wait: float) -> Publication | None:
        def fresh() -> Publication | None:
            found = self._publications.get(name)
            return found if found and found.version > after else None

        with self._changed:
            return self._changed.wait_for(fresh, wait)

    def contacts(self) -> list[Contact]:
        """Listen for the members of each run that this process belongs to."""
        with self._changed:
            runs = membership.runs()
            for key in runs.keys() - self._doors.keys():
                prove = functools.partial(self._admit, key, key.read_bytes())
                listener = wire.listening_socket(loopback=runs[key].ip == "127.0.0.1")
                contact = Contact(runs[key].ip, listener.getsockname()[1], str(key))
                keeping = wire.Doorway(listener, prove).keep()
                listening = asyncio.run_coroutine_threadsafe(keeping, future.loop())
                self._doors[key] = _Door(contact, listening)
            return [self._doors[key].contact for key in runs]

    def leave(self, key: Path) -> None:
        with self._changed:
            membership.leave(key)
            if door := self._doors.pop(key, None):
                door.listening.cancel()

    async def _admit(self, key: Path, secret: bytes, sock: socket.socket) -> None:
        with contextlib.ExitStack() as unless_proven:
            unless_proven.enter_context(sock)
            await admit(sock, secret)
            session = _Session(self, BlockingConnection(sock, "the peer"), key)
            threading.Thread(target=session.serve, name="meshctl-buffers", daemon=True).start()
            unless_proven.pop_all()


class _Session:
    """All that an owner holds on behalf of one peer."""

    def __init__(self, owner: Owner, connection: BlockingConnection, key: Path) -> None:
        self._owner, self._connection, self._key = owner, connection, key
        self._streaming: messages.StreamBytes | None = None
        self._channels: dict[int, Channel] = {}
        self._stage: gpu.Stage | None = None
        self._slots: list[str] = []
        self._pinned: Publication | None = None

    def serve(self) -> None:
        self._connection.deadline = Deadline(math.inf)  # the peer has the deadlines, and hangs up
        dispatch = wire.codec.Dispatcher(self._handlers())
        try:
            while True:
                self._answer(dispatch)
        except (MeshError, OSError) as error:  # every session ends so, when its peer hangs up
            log.debug("stopped serving buffers to a peer: %s", error)
        except msgspec.DecodeError as error:
            log.warning("hung up on a peer that sent a malformed frame: %s", error)
        finally:
            self._close()

    def _handlers(self) -> wire.Handlers:
        return {
            messages.Handshake: self._handshake,
            messages.LocateRanges: self._locate,
            messages.ConnectRail: self._connect_rail,
            messages.StreamBytes: self._accept_stream,
            messages.CopyFromCaller: self._copy_from_caller,
            messages.DropBuffer: lambda request: self._owner.drop(request.buffer),
            messages.GetManifest: self._get_manifest,
            messages.OpenStagingSlots: self._open_stage,
            messages.StartStagedCopy: self._copy,
            messages.AwaitStagedCopy: self._await_copy,
        }

    def _answer(self, dispatch: wire.codec.Dispatcher) -> None:
        name, body = self._connection.receive()
        try:
            reply = "", wire.codec.encode(dispatch(name, body))
        except Exception as error:
            reply = wire.codec.refusal(error)
        self._connection.send(*reply)
        request, self._streaming = self._streaming, None
        if request:  # from here on, failing means hanging up
            for span in request.spans:
                memory = self._owner.find(span, write=request.write).memory
                self._connection.stream(memory, span.offset, span.length, out=not request.write)

    def _close(self) -> None:
        self._connection.close()
        self._pinned = None
        for channel in self._channels.values():
            channel.qp.close()
        for name in self._slots:
            self._owner.drop(name)

    def _handshake(self, request: messages.Handshake) -> messages.HandshakeReply:
        self._caller, allowed = request.identity, membership.channels(self._key)
        count = len(membership.rails()) if "verbs" in allowed else 0
        reads = same_host.can_read(request.identity)
        return messages.HandshakeReply(same_host.identity(), reads, allowed, count, self._owner.id)

    def _locate(self, request: messages.LocateRanges) -> list[tuple[int, list[int]]]:
        found = []
        for span in request.spans:
            export = self._owner.find(span, write=request.write)
            memory = export.memory
            keys = [memory.region(rails.device(rail), export.access).rkey for rail in request.rails]
            found.append((memory.address + span.offset, keys))
        return found

    def _connect_rail(self, request: messages.ConnectRail) -> object:
        if old := self._channels.pop(request.rail, None):
            old.qp.close()
        self._channels[request.rail] = channel = rails.open_channel(request.rail)
        rails.connect(channel, request.endpoint)
        return channel.endpoint

    def _accept_stream(self, request: messages.StreamBytes) -> None:
        for span in request.spans:
            self._owner.find(span, write=request.write)
        self._streaming = request

    def _copy_from_caller(self, request: messages.CopyFromCaller) -> None:
        span = request.span
        memory = self._owner.find(span, write=True).memory
        for at in range(0, span.length, same_host.PIECE):
            self._connection.check_open()
            with memory.using():
                target = memory.address + span.offset + at
                length = min(same_host.PIECE, span.length - at)
                same_host.read(self._caller.pid, request.address + at, target, length)

    def _get_manifest(self, request: messages.GetManifest) -> bytes | None:
        self._pinned = None  # let the old version go before waiting for a new one
        self._pinned = self._owner.wait_for_publication(request.name, request.after, request.wait)
        return self._pinned.manifest if self._pinned else None

    def _open_stage(self, _: messages.OpenStagingSlots) -> list[str]:
        if self._stage is None:
            self._stage = gpu.Stage()
            self._slots = [self._owner.export(slot, read_only=False) for slot in self._stage.slots]
        return self._slots

    def _copy(self, request: messages.StartStagedCopy) -> None:
        assert self._stage
        span, upload = request.span, request.upload
        memory = self._owner.find(span, write=upload).memory
        self._stage.copy(request.slot, memory, span.offset, span.length, upload=upload)

    def _await_copy(self, request: messages.AwaitStagedCopy) -> None:
        if self._stage:
            self._stage.synchronize(request.slot)


_owners: dict[int, Owner] = {}


def this_process() -> Owner:
    """A forked child gets an owner of its own, and reaches its parent's buffers as a peer."""
    return _owners.get(os.getpid()) or _owners.setdefault(os.getpid(), Owner())
