"""The connection between a peer and an owner: proof of the run's key, messages, and bulk bytes.

It uses blocking sockets in threads, which move gigabytes without the GIL. Both ends prove that
they hold the key before anything is decoded. What follows is not encrypted, as verbs are not.
"""

import contextlib
import hmac
import secrets
import select
import socket
import time
from pathlib import Path
from typing import Any

import msgspec

from meshctl import wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.buffers.memory import Memory, view_at
from meshctl.wire import Request

_NONCE = 32  # bytes
_HEADER = 4  # bytes, which give a frame's length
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


class BlockingConnection:
    """One end of a connection. Every wait obeys `deadline`."""

    def __init__(self, sock: socket.socket, other: str) -> None:
        self._sock, self._other = sock, other
        self.deadline = Deadline(_DEFAULT_SECONDS)
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        wire.reset_on_close(sock)
        self._poll = select.poll()

    def close(self) -> None:
        self._sock.close()

    def authenticate(self, key: Path, *, as_owner: bool) -> None:
        secret, mine = key.read_bytes(), secrets.token_bytes(_NONCE)
        self._write(mine)
        theirs = self._read(_NONCE)
        nonces = mine + theirs if as_owner else theirs + mine
        roles = (b"owner", b"peer") if as_owner else (b"peer", b"owner")
        own, expected = (hmac.digest(secret, role + nonces, "sha256") for role in roles)
        if not as_owner:
            self._write(own)
        if not hmac.compare_digest(self._read(len(expected)), expected):
            raise SupervisionError(f"{self._other} does not hold this run's key")
        if as_owner:
            self._write(own)

    def send(self, kind: str, body: object) -> None:
        frame = msgspec.msgpack.encode((kind, body))
        wire.check_size(len(frame))
        self._write(len(frame).to_bytes(_HEADER) + frame)

    def receive(self) -> tuple[str, msgspec.Raw]:
        length = int.from_bytes(self._read(_HEADER))
        wire.check_size(length)
        return msgspec.msgpack.decode(self._read(length), type=tuple[str, msgspec.Raw])

    def call(self, request: Request[wire.Reply]) -> wire.Reply:
        self.send(wire.name_of(type(request)), request)
        kind, body = self.receive()
        if kind:
            raise MeshError(msgspec.msgpack.decode(body, type=str))
        reply: wire.Reply = msgspec.msgpack.decode(body, type=wire.reply_type(type(request)))
        return reply

    def check_open(self) -> None:
        """Raise if the other end has given up, even though bytes of its are still unread."""
        self._poll.register(self._sock, select.POLLRDHUP)
        if self._poll.poll(0):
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
