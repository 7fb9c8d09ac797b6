"""The connection between a peer and an owner: proof of the run's key, messages, and bulk bytes.

It uses blocking sockets in threads, which move gigabytes without the GIL. Both ends prove that
they hold the key before anything is decoded. What follows is not encrypted, as verbs are not.
"""

import asyncio
import contextlib
import hmac
import secrets
import select
import socket
import time
from typing import Any

import msgspec

from meshctl import forks, wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.buffers.memory import Memory, view_at
from meshctl.wire import Request, codec

_NONCE = 32  # bytes
_PROOF = 32
HOST_SECONDS = 30  # of silence, after which the other end's host counts as dead
_PIECE = 4 << 20  # the most that one system call moves, since dropping a buffer waits for it
_DEFAULT_SECONDS = 60  # until the connection's user sets a deadline
_TICK_MS = 100  # how soon a wait notices that its deadline was moved


class Deadline:
    def __init__(self, seconds: float) -> None:
        self.seconds = seconds
        self._at = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._at - time.monotonic()

    def expire(self) -> None:
        self._at = 0

    def check(self) -> None:
        if time.monotonic() > self._at:
            raise TimeoutError("the transfer timed out, and has been stopped")


def _proofs(secret: bytes, owners_nonce: bytes, peers_nonce: bytes) -> tuple[bytes, bytes]:
    """The owner's, and the peer's."""
    nonces = owners_nonce + peers_nonce
    owners, peers = (hmac.digest(secret, role + nonces, "sha256") for role in (b"owner", b"peer"))
    return owners, peers


async def admit(sock: socket.socket, secret: bytes) -> None:
    """The owner's half of the proof, for which it spends no thread."""
    loop, nonce = asyncio.get_running_loop(), secrets.token_bytes(_NONCE)
    await loop.sock_sendall(sock, nonce)
    heard = b""
    while len(heard) < _NONCE + _PROOF:
        more = await loop.sock_recv(sock, _NONCE + _PROOF - len(heard))
        if not more:
            raise SupervisionError("the peer has hung up")
        heard += more
    own, expected = _proofs(secret, nonce, heard[:_NONCE])
    if not hmac.compare_digest(heard[_NONCE:], expected):
        raise SupervisionError("the peer does not hold this run's key")
    await loop.sock_sendall(sock, own)


class BlockingConnection:
    """One end of a connection. Every wait obeys `deadline`."""

    def __init__(self, sock: socket.socket, other: str) -> None:
        self._sock, self._other = forks.withhold(sock), other
        self.deadline = Deadline(_DEFAULT_SECONDS)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire.reset_on_close(sock)
        wire.probe_host(sock, HOST_SECONDS)
        self._poll = select.poll()

    def close(self) -> None:
        self._sock.close()

    def prove(self, secret: bytes) -> None:
        """The peer's half of the proof."""
        nonce = secrets.token_bytes(_NONCE)
        self._write(nonce)
        expected, own = _proofs(secret, self._read(_NONCE), nonce)
        self._write(own)
        if not hmac.compare_digest(self._read(_PROOF), expected):
            raise SupervisionError(f"{self._other} does not hold this run's key")

    def send(self, kind: str, body: bytes) -> None:
        self._write(codec.head((kind,), body) + body)

    def receive(self) -> tuple[str, msgspec.Raw]:
        length = int.from_bytes(self._read(codec.HEADER))
        codec.check_size(length)
        return msgspec.msgpack.decode(self._read(length), type=tuple[str, msgspec.Raw])

    def call(self, request: Request[wire.Reply]) -> wire.Reply:
        self.send(codec.name_of(type(request)), codec.encode(request))
        outcome = codec.outcome(type(request), *self.receive())
        if isinstance(outcome, MeshError):
            raise outcome
        return outcome

    @property
    def is_open(self) -> bool:
        """False once the other end has given up, even though bytes of its are still unread."""
        self._poll.register(self._sock, select.POLLRDHUP)
        return not self._poll.poll(0)

    def check_open(self) -> None:
        if not self.is_open:
            raise self._gone()

    def stream(self, memory: Memory, offset: int, length: int, *, out: bool) -> None:
        self._move_bytes(view_at(memory.address + offset, length), out=out, memory=memory)

    def _write(self, data: bytes) -> None:
        self._move_bytes(memoryview(data), out=True)

    def _read(self, length: int) -> bytes:
        data = bytearray(length)
        self._move_bytes(memoryview(data), out=False)
        return bytes(data)

    def _move_bytes(self, view: memoryview, *, out: bool, memory: Memory | None = None) -> None:
        move: Any = self._sock.send if out else self._sock.recv_into
        self._poll.register(
            self._sock, select.POLLRDHUP | (select.POLLOUT if out else select.POLLIN)
        )
        while view:
            self.deadline.check()
            ready = self._poll.poll(_TICK_MS)
            if not ready:
                if wire.host_is_silent(self._sock, HOST_SECONDS):
                    raise self._gone()
                continue
            _, events = ready[0]
            if events & ~(select.POLLIN | select.POLLOUT):  # a hang-up or an error
                raise self._gone()
            try:
                with memory.using() if memory else contextlib.nullcontext():
                    moved = move(view[:_PIECE])
                view = view[moved:]
            except BlockingIOError:  # the socket was not ready after all
                continue
            except OSError:
                raise self._gone() from None

    def _gone(self) -> SupervisionError:
        return SupervisionError(f"{self._other} is gone")
