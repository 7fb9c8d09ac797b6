"""The end that transfers: a connection and a thread for each owner, and the choice of channel."""

import concurrent.futures
import itertools
import logging
import os
import queue
import socket
import threading
import time
import warnings
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

from meshctl import variables, wire
from meshctl.errors import FabricError, MeshError, SupervisionError
from meshctl.rdma.buffers import gpu, membership, messages, rails, same_host, staging
from meshctl.rdma.buffers.connection import HOST_SECONDS, BlockingConnection, Deadline
from meshctl.rdma.buffers.move import Move
from meshctl.rdma.buffers.owner import Contact
from meshctl.rdma.verbs.channel import Channel

log = logging.getLogger(__name__)

T = TypeVar("T")

_MAX_QUEUED = 4096
_IDLE_SECONDS = 300  # after which the thread, the connection and its queue pairs go
_BACKOFF_SECONDS = 30  # before a rail that failed is tried again
_TICK_SECONDS = 0.25  # how soon an idle thread notices that the owner has hung up
_DIALS = 3  # an owner hangs up on a late proof, as when this process was paused while dialling
_MAX_QUEUE_SECONDS = 3600  # a deadline may be infinite, which Queue.put does not accept

# The reasons that have been reported, so that a loop of transfers reports each only once.
_reported_tcp: set[tuple[Path, str]] = set()
_reported_staging: set[str] = set()


class _NoVerbsError(Exception):
    """Verbs cannot carry this transfer, though the owner and its buffer may be fine."""


class Peer:
    def __init__(
        self, contact: Contact, owner_id: str = "", *, idle_seconds: float = _IDLE_SECONDS
    ) -> None:
        self._idle_seconds = idle_seconds
        self._contact, self._owner_id, self._key = contact, owner_id, Path(contact.key)
        self._connection: BlockingConnection | None = None
        self._channels: dict[int, Channel] = {}
        self._failed_rails: dict[int, tuple[float, str]] = {}  # by rail: until when, and why
        self._stage: gpu.Stage | None = None
        self._queue: queue.Queue[Callable[[], None] | None] = queue.Queue(_MAX_QUEUED)
        self._working = False
        self._lock = threading.Lock()

    def submit(self, work: Callable[[], T], deadline: Deadline) -> "concurrent.futures.Future[T]":
        """Run `work` on this peer's thread, after all that was submitted before."""
        result: concurrent.futures.Future[T] = concurrent.futures.Future()

        def run() -> None:
            if not result.set_running_or_notify_cancel():
                return
            try:
                deadline.check()
                self._connect(deadline)
                result.set_result(work())
            except BaseException as error:
                self._hang_up()  # it may be in the middle of a message
                result.set_exception(error)

        try:
            self._queue.put(run, timeout=min(deadline.seconds, _MAX_QUEUE_SECONDS))
        except queue.Full:
            raise TimeoutError(f"{_MAX_QUEUED} transfers are waiting for one owner") from None
        with self._lock:
            if not self._working:
                self._working = True
                threading.Thread(target=self._work, name="meshctl-transfers", daemon=True).start()
        return result

    def _work(self) -> None:
        used_at = time.monotonic()
        while True:
            try:
                work = self._queue.get(timeout=_TICK_SECONDS)
            except queue.Empty:
                work = None
                if self._is_connected and time.monotonic() < used_at + self._idle_seconds:
                    continue
            if work:
                work()
                del work  # it holds the caller's memory
                used_at = time.monotonic()
                continue
            with self._lock:
                if self._queue.empty():
                    self._hang_up()
                    self._working = False
                    return

    def close(self) -> None:
        """Hang up once all that was submitted is done."""
        self._queue.put(None)

    @property
    def connection(self) -> BlockingConnection:
        assert self._connection
        return self._connection

    @property
    def _is_connected(self) -> bool:
        return bool(self._connection and self._connection.is_open)

    def _connect(self, deadline: Deadline) -> None:
        if self._is_connected:
            self.connection.deadline = deadline
            return
        if self._connection:
            self._hang_up()
        who = f"the buffer's owner at {wire.Address(self._contact.ip, self._contact.port)}"
        self._dial(who, deadline)
        self._owner = self.connection.call(messages.Handshake(same_host.identity()))
        if self._owner_id and self._owner.owner not in ("", self._owner_id):
            raise SupervisionError(f"{who} is gone")
        self._reads_owner = same_host.can_read(self._owner.identity)
        self._slots: list[str] = []

    def _dial(self, who: str, deadline: Deadline) -> None:
        try:
            secret = self._key.read_bytes()
        except OSError:
            raise MeshError(
                f"only members of its run can reach a buffer: cannot read {self._key}"
            ) from None
        for dials_left in reversed(range(_DIALS)):
            try:
                sock = socket.create_connection(
                    self._contact[:2], min(deadline.seconds, HOST_SECONDS)
                )
            except OSError as error:
                deadline.check()
                raise SupervisionError(f"{who} is gone: {error.strerror or error}") from None
            self._connection = BlockingConnection(sock, who)
            self._connection.deadline = deadline
            try:
                self._connection.prove(secret)
                return
            except SupervisionError:
                if not dials_left:
                    raise
                self._connection.close()

    def _hang_up(self) -> None:
        while self._channels:
            self._channels.popitem()[1].qp.close()
        if self._stage:
            self._stage.close()
        if self._connection:
            self._connection.close()
        self._connection = self._stage = None

    def transfer(self, moves: Sequence[Move]) -> set[str]:
        """Carry out the moves in order, and return the channels that carried them."""

        def kind(move: Move) -> tuple[bool, bool]:
            return move.write, move.remote_on_device or move.local.on_device

        used = set()
        for (_, on_device), group in itertools.groupby(moves, kind):
            alike = list(group)
            for move in alike:
                move.local.synchronize()
            used |= self._on_device(alike) if on_device else {self._on_host(alike)}
        return used

    def _on_host(self, moves: list[Move]) -> str:
        allowed = [name for name in membership.channels(self._key) if name in self._owner.channels]
        write = moves[0].write
        if "memory" in allowed and (self._owner.reads_caller if write else self._reads_owner):
            self._by_memory(moves)
            return "memory"
        try:
            self._by_verbs(moves)
            return "verbs"
        except _NoVerbsError as problem:
            self._locate(moves)  # a dropped buffer or a dead owner is the better explanation
            if membership.mode(self._key) == "require" or "tcp" not in allowed:
                raise FabricError(f"RDMA is required, but {problem}") from None
            if "verbs" in membership.channels(self._key):
                self._warn_of_tcp(str(problem))
        self._by_tcp(moves)
        return "tcp"

    def _warn_of_tcp(self, problem: str) -> None:
        if (self._key, problem) not in _reported_tcp:
            _reported_tcp.add((self._key, problem))
            message = f"RDMABuffer is using TCP: {problem}"
            log.info("%s", message)  # below WARNING, as the program is warned in its own way
            if membership.is_first_to_say(self._key, problem):
                warnings.warn_explicit(message, RuntimeWarning, "<meshctl>", 0)

    def _locate(self, moves: list[Move], on: Sequence[int] = ()) -> list[tuple[int, list[int]]]:
        return self.connection.call(
            messages.LocateRanges([move.span for move in moves], moves[0].write, list(on))
        )

    def _by_memory(self, moves: list[Move]) -> None:
        places = self._locate(moves)
        try:
            for move, (remote, _) in zip(moves, places, strict=True):
                local, length = move.local.address + move.local_offset, move.span.length
                with move.local.using():
                    if move.write:
                        self.connection.call(messages.CopyFromCaller(move.span, local))
                        continue
                    for at in range(0, length, same_host.PIECE):
                        self.connection.deadline.check()
                        size = min(same_host.PIECE, length - at)
                        same_host.read(self._owner.identity.pid, remote + at, local + at, size)
        finally:
            self._locate(moves)  # if it was dropped meanwhile, what we read may be anything

    def _by_tcp(self, moves: list[Move]) -> None:
        self.connection.call(messages.StreamBytes([move.span for move in moves], moves[0].write))
        try:
            for move in moves:
                self.connection.stream(
                    move.local, move.local_offset, move.span.length, out=move.write
                )
            self._locate(moves)  # answered once the owner has taken in every byte
        except SupervisionError:  # it hangs up on a dropped buffer too, so ask which it was
            deadline = self.connection.deadline
            self.connection.close()
            self._connection = None
            self._connect(deadline)
            self._locate(moves)
            raise

    def _by_verbs(self, moves: list[Move], only: str | None = None) -> None:
        """Use the rails of the device `only`, or all rails if it has none."""
        connected = self._connect_rails()
        on = [rail for rail in connected if only in (None, membership.rails()[rail].device)]
        on = on or connected
        if empty := [move for move in moves if not move.span.length]:
            self._locate(empty)
        moves = [move for move in moves if move.span.length]
        if not moves:
            return
        try:
            pieces = self._register_both_ends(moves, on)
            rails.move(self._channels, pieces, self.connection.deadline, write=moves[0].write)
        except SupervisionError:
            raise
        except MeshError as error:
            self._locate(moves)
            self._back_off(on, str(error))
            raise _NoVerbsError(error) from None
        self._back_off(on, "it failed in a transfer")

    def _register_both_ends(self, moves: list[Move], on: list[int]) -> list[rails.Piece]:
        """Register each move's memory on the rails `on`: first here, then at the owner."""
        local_keys = [
            [move.local.region(rails.device(rail), move.access).lkey for rail in on]
            for move in moves
        ]
        places = self._locate(moves, on)
        pieces = []
        for move, lkeys, (remote, rkeys) in zip(moves, local_keys, places, strict=True):
            keys = {rail: (lkey, rkey) for rail, lkey, rkey in zip(on, lkeys, rkeys, strict=True)}
            local = move.local.address + move.local_offset
            pieces.append(rails.Piece(local, remote, move.span.length, keys))
        return pieces

    def _back_off(self, tried: list[int], why: str) -> None:
        """Leave alone, for a while, those of the `tried` rails that have lost their channel."""
        failed = [rail for rail in tried if rail not in self._channels]
        self._failed_rails |= dict.fromkeys(failed, (time.monotonic() + _BACKOFF_SECONDS, why))

    def _connect_rails(self) -> list[int]:
        if "verbs" not in membership.channels(self._key) or not membership.rails():
            raise _NoVerbsError(f"{socket.gethostname()} has no RDMA port that can be used")
        if not self._owner.rails:
            raise _NoVerbsError("the buffer's owner has no RDMA port that can be used")
        for rail in range(min(self._owner.rails, len(membership.rails()))):
            retry_at, _ = self._failed_rails.get(rail, (0, ""))
            if rail in self._channels or time.monotonic() < retry_at:
                continue
            try:
                self._channels[rail] = channel = rails.open_channel(rail)
                theirs = self.connection.call(messages.ConnectRail(rail, channel.endpoint))
                rails.connect(channel, theirs)
            except SupervisionError:
                raise
            except MeshError as error:
                log.warning("could not connect rail %d to %s: %s", rail, self._contact.ip, error)
                if broken := self._channels.pop(rail, None):
                    broken.qp.close()
                self._back_off([rail], str(error))
        if not self._channels:
            _, why = next(iter(self._failed_rails.values()))
            raise _NoVerbsError(f"no rail works: {why}")
        return list(self._channels)

    def _on_device(self, moves: list[Move]) -> set[str]:
        """GPUDirect from the nearest NIC if both ends can register the memory, else staged."""
        try:
            self._by_verbs(moves, only=os.environ.get(variables.NIC))
            return {"verbs"}
        except _NoVerbsError as problem:
            if str(problem) not in _reported_staging:
                _reported_staging.add(str(problem))
                log.info("staging GPU memory through the host: %s", problem)
            return {channel for move in moves for channel in self._staged(move)}

    def _staged(self, move: Move) -> set[str]:
        if move.remote_on_device and not self._slots:
            self._slots = self.connection.call(messages.OpenStagingSlots())
        if move.local.on_device and not self._stage:
            self._stage = gpu.Stage()
        stage = self._stage if move.local.on_device else None
        slots = self._slots if move.remote_on_device else []
        return staging.transfer(move, stage, self.connection, slots, self._on_host)


# A peer's thread keeps it for as long as it has a connection.
_peers: "weakref.WeakValueDictionary[tuple[int, str], Peer]" = weakref.WeakValueDictionary()


def for_owner(contact: Contact, owner_id: str) -> Peer:
    key = os.getpid(), f"{owner_id} {contact.key}"
    return _peers.get(key) or _peers.setdefault(key, Peer(contact, owner_id))
