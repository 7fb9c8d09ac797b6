"""One connection: requests go out and are matched to replies; requests come in and are handled."""

import asyncio
import functools
import inspect
import itertools
import logging
import socket
import traceback
import typing
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from meshctl import errors, text
from meshctl.errors import MeshError, SupervisionError

log = logging.getLogger(__name__)

MAX_FRAME = 128 << 20
_MAX_HANDLING = 4096  # requests in progress before the connection stops reading
_HEADER = 4

Reply = TypeVar("Reply")


class UnreachableError(SupervisionError):
    """The peer gave no answer. An error that a live peer raised is never of this kind."""


class SilenceError(UnreachableError):
    """Nothing came from the peer in time."""


class Request(msgspec.Struct, Generic[Reply], frozen=True):
    """A message whose type parameter is the type of its reply.

    Its name and its fields' names travel with it, and a live run may be of an earlier release. So
    a class that is renamed keeps its old name as `wire_name`.
    """

    wire_name: ClassVar[str | None] = None


def name_of(request: type[Request[Any]]) -> str:
    return request.wire_name or request.__name__


Handlers = Mapping[type[Request[Any]], Callable[[Any], Any]]
"""A function, plain or async, for each request. They are started in order of arrival."""


def check_size(nbytes: int) -> None:
    if nbytes > MAX_FRAME:
        raise MeshError(
            f"a message of {text.size(nbytes)} is over the limit of {text.size(MAX_FRAME)}; "
            "move bulk data with RDMABuffer or torch.distributed"
        )


class _Frame(msgspec.Struct, array_like=True):
    id: int
    kind: str  # a request's class name, "" for a reply, or "!" and an error's class name
    body: msgspec.Raw


_encode = msgspec.msgpack.Encoder().encode
_decode_frame = msgspec.msgpack.Decoder(_Frame).decode
_caller: ContextVar["Connection"] = ContextVar("caller")


@functools.cache
def _decoder(kind: Any) -> Callable[[msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(kind).decode


@functools.cache
def reply_type(request: Any) -> Any:
    return typing.get_args(request.__orig_bases__[0])[0]


class Connection(asyncio.Protocol):
    """Either end of a connection. Use it only from the event loop that made it."""

    def __init__(self, peer: str, handlers: Handlers | None = None) -> None:
        self.peer = peer
        self.closed: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        self._handlers = {name_of(kind): (kind, run) for kind, run in (handlers or {}).items()}
        self._ids = itertools.count()
        self._waiting: dict[int, tuple[asyncio.Future[Any], Any]] = {}
        self._handling: set[asyncio.Future[Any]] = set()
        self._buffer = bytearray()
        self._failure = UnreachableError

    @staticmethod
    def caller() -> "Connection":
        """Inside a handler: the connection that its request came on."""
        return _caller.get()

    @property
    def local_address(self) -> str:
        return str(self._transport.get_extra_info("sockname")[0])

    def send(self, request: Request[Reply]) -> asyncio.Future[Reply]:
        """Queue a request now, behind earlier ones. Its future fails if the connection does."""
        if self.closed.done():
            raise self._failure(self.closed.result())
        number = next(self._ids)
        self._write(number, name_of(type(request)), request)
        reply: asyncio.Future[Reply] = self.closed.get_loop().create_future()
        self._waiting[number] = (reply, reply_type(type(request)))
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
            self.closed.set_result(f"the connection to {self.peer} {reason}")
            self._transport.abort()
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
        self.close("timed out" if isinstance(exc, TimeoutError) else "was lost")

    def data_received(self, data: bytes) -> None:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= _HEADER and not self.closed.done():
            end = _HEADER + int.from_bytes(buffer[:_HEADER])
            if end - _HEADER > MAX_FRAME:
                return self.close("sent a frame over the size limit")
            if len(buffer) < end:
                break
            payload = buffer[_HEADER:end]
            del buffer[:end]
            try:
                self._receive(_decode_frame(payload))
            except msgspec.DecodeError as error:
                return self.close(f"sent a malformed frame ({error})")
        return None

    def _write(self, number: int, kind: str, body: object) -> None:
        frame = _encode((number, kind, body))
        check_size(len(frame))
        if not self.closed.done():
            self._transport.write(len(frame).to_bytes(_HEADER) + frame)

    def _receive(self, frame: _Frame) -> None:
        if frame.kind and not frame.kind.startswith("!"):
            self._handle(frame)
            return
        reply, kind = self._waiting.get(frame.id, (None, None))
        if reply is not None and not reply.done():
            if frame.kind:
                error = getattr(errors, frame.kind[1:], MeshError)
                reply.set_exception(error(_decoder(str)(frame.body)))
            else:
                reply.set_result(_decoder(kind)(frame.body))
        self._waiting.pop(frame.id, None)

    def _handle(self, frame: _Frame) -> None:
        _caller.set(self)
        log.debug("handling %s", frame.kind)
        try:
            if frame.kind not in self._handlers:
                raise MeshError(f"unknown request {frame.kind}; do both ends run one version?")
            kind, run = self._handlers[frame.kind]
            result = run(_decoder(kind)(frame.body))
            if not inspect.isawaitable(result):
                self._write(frame.id, "", result)
                return
        except Exception as error:
            self._refuse(frame.id, error)
            return
        task = asyncio.ensure_future(result)
        task.add_done_callback(functools.partial(self._handled, frame.id))
        self._handling.add(task)
        if len(self._handling) == _MAX_HANDLING:
            self._transport.pause_reading()

    def _handled(self, number: int, task: asyncio.Future[Any]) -> None:
        if len(self._handling) == _MAX_HANDLING and not self.closed.done():
            self._transport.resume_reading()
        self._handling.discard(task)
        try:
            self._write(number, "", task.result())
        except asyncio.CancelledError:
            self._refuse(number, SupervisionError("the process is stopping"))
        except Exception as error:
            self._refuse(number, error)

    def _refuse(self, number: int, error: Exception) -> None:
        if isinstance(error, MeshError):
            public = next(
                kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__
            )
            self._write(number, f"!{public.__name__}", str(error))
        else:  # a bug of ours, which keeps its traceback
            log.error("a request failed", exc_info=error)
            self._write(number, "!MeshError", "".join(traceback.format_exception(error)))
