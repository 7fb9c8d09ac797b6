"""One connection: requests go out and are matched to replies; requests come in and are handled."""

import asyncio
import functools
import inspect
import itertools
import logging
import math
import socket
import typing
from collections import deque
from contextvars import ContextVar
from typing import Any

import msgspec

from meshctl import text
from meshctl.errors import SupervisionError
from meshctl.wire import codec
from meshctl.wire.codec import HEADER, Handlers, Reply, Request

log = logging.getLogger(__name__)

_MAX_HANDLING = 4096  # requests in progress before the connection stops reading
_PIECE = 256 << 10  # the most that is encrypted at once, so that a large body is never copied


class UnreachableError(SupervisionError):
    """The peer gave no answer. An error that a live peer raised is never of this kind."""


class SilenceError(UnreachableError):
    """Nothing came from the peer in time."""


class _Frame(msgspec.Struct, array_like=True):
    id: int
    kind: str
    body: msgspec.Raw


_decode_frame = msgspec.msgpack.Decoder(_Frame).decode
_caller: ContextVar["Connection"] = ContextVar("caller")


class Connection(asyncio.Protocol):
    """Either end of a connection. Use it only from the event loop that made it.

    With `always_reads`, it is for the peer to bound its requests.
    """

    def __init__(
        self, peer: str, handlers: Handlers | None = None, *, always_reads: bool = False
    ) -> None:
        self.peer = peer
        self._loop = asyncio.get_running_loop()
        self.closed: asyncio.Future[str] = self._loop.create_future()
        self.unsent = 0  # bytes
        self._dispatch = codec.Dispatcher(handlers or {})
        self._ids = itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Any], type[Request[Any]]]] = {}
        self._handling: set[asyncio.Future[Any]] = set()
        self._max_handling = math.inf if always_reads else _MAX_HANDLING
        self._buffer = bytearray()
        self._outbox: deque[bytes | memoryview] = deque()
        self._is_gathering = self._is_full = False
        self._failure = UnreachableError

    @staticmethod
    def caller() -> "Connection":
        """Inside a handler: the connection that its request came on."""
        return _caller.get()

    @property
    def local_address(self) -> str:
        return str(self._transport.get_extra_info("sockname")[0])

    def send(self, request: Request[Reply], encoded: bytes = b"") -> asyncio.Future[Reply]:
        """Queue a request now, behind earlier ones. Its future fails if the connection does."""
        if self.closed.done():
            raise self._failure(self.closed.result())
        number = next(self._ids)
        self._write(number, codec.name_of(type(request)), encoded or codec.encode(request))
        reply: asyncio.Future[Reply] = self._loop.create_future()
        self._waiting[number] = (reply, type(request))
        return reply

    async def call(self, request: Request[Reply], timeout: float) -> Reply:
        """Send a request and wait for its reply. Silence raises SupervisionError."""
        try:
            async with asyncio.timeout(timeout):
                return await self.send(request)
        except TimeoutError:
            waited = text.duration(timeout)
            raise SilenceError(f"{self.peer} did not answer within {waited}") from None

    def close(self, reason: str = "was closed") -> None:
        if not self.closed.done():
            self._flush()
            self.closed.set_result(f"the connection to {self.peer} {reason}")
            self._transport.abort()
        self._outbox.clear()
        self.unsent = 0
        for reply, _ in self._waiting.values():
            if not reply.done():
                reply.set_exception(self._failure(self.closed.result()))
        self._waiting.clear()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = typing.cast(asyncio.Transport, transport)
        sock = transport.get_extra_info("socket")
        if sock.family != socket.AF_UNIX:  # asyncio does this only for sockets that it made
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def connection_lost(self, exc: Exception | None) -> None:
        if isinstance(exc, TimeoutError):
            self._failure = SilenceError
        self._outbox.clear()
        self.close("timed out" if isinstance(exc, TimeoutError) else "was lost")

    # Writing

    def pause_writing(self) -> None:
        self._is_full = True

    def resume_writing(self) -> None:
        self._is_full = False
        self._loop.call_soon(self._flush)

    def _write(self, number: int, kind: str, body: bytes) -> None:
        """The first frame of a turn of the loop leaves at once, and the others together."""
        if self.closed.done():
            return
        head = codec.head((number, kind), body)
        self._outbox += (head, body)
        self.unsent += len(head) + len(body)
        if not self._is_gathering:
            self._is_gathering = True
            self._flush()
            self._loop.call_soon(self._end_gathering)

    def _end_gathering(self) -> None:
        self._is_gathering = False
        self._flush()

    def _flush(self) -> None:
        while self._outbox and not self._is_full and not self._transport.is_closing():
            parts, room = [], _PIECE
            while self._outbox and room:
                part = self._outbox.popleft()
                if len(part) > room:
                    whole = memoryview(part)
                    part = whole[:room]
                    self._outbox.appendleft(whole[room:])
                parts.append(part)
                room -= len(part)
            self.unsent -= _PIECE - room
            self._transport.write(b"".join(parts))

    # Reading

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= HEADER and not self.closed.done():
            end = HEADER + int.from_bytes(buffer[:HEADER])
            if end - HEADER > codec.MAX_FRAME:
                return self.close("sent a frame over the size limit")
            if len(buffer) < end:
                break
            payload = buffer[HEADER:end]
            del buffer[:end]
            try:
                self._receive(_decode_frame(payload))
            except msgspec.DecodeError as error:
                return self.close(f"sent a malformed frame ({error})")
        return None

    def _receive(self, frame: _Frame) -> None:
        if codec.is_request(frame.kind):
            self._handle(frame)
        elif frame.id in self._waiting:
            reply, request = self._waiting[frame.id]
            if not reply.done():
                outcome = codec.outcome(request, frame.kind, frame.body)
                (reply.set_exception if frame.kind else reply.set_result)(outcome)
            del self._waiting[frame.id]

    def _handle(self, frame: _Frame) -> None:
        _caller.set(self)
        log.debug("handling %s", frame.kind)
        try:
            result = self._dispatch(frame.kind, frame.body)
            if not inspect.isawaitable(result):
                self._write(frame.id, "", codec.encode(result))
                return
        except Exception as error:
            self._write(frame.id, *codec.refusal(error))
            return
        task = asyncio.ensure_future(result)
        task.add_done_callback(functools.partial(self._handled, frame.id))
        self._handling.add(task)
        if len(self._handling) == self._max_handling:
            self._transport.pause_reading()

    def _handled(self, number: int, task: asyncio.Future[Any]) -> None:
        if len(self._handling) == self._max_handling and not self.closed.done():
            self._transport.resume_reading()
        self._handling.discard(task)
        try:
            self._write(number, "", codec.encode(task.result()))
        except asyncio.CancelledError:
            self._write(number, *codec.refusal(SupervisionError("the process is stopping")))
        except Exception as error:
            self._write(number, *codec.refusal(error))
