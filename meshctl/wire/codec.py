"""How requests, replies and errors are spelled, on every kind of connection.

A frame is its length, and then a msgpack array that ends with a kind and a body. The kind is a
request's name, "" for a reply, or "!" and an error's class.
"""

import functools
import logging
import traceback
import typing
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Generic, TypeVar

import msgspec

from meshctl import errors, text
from meshctl.errors import MeshError

log = logging.getLogger(__name__)

HEADER = 4  # bytes, which give a frame's length
MAX_FRAME = 128 << 20
_MAX_HEAD = 256  # of a frame, before its body
_MAX_ERROR = 1 << 20  # characters

Reply = TypeVar("Reply")


class Request(msgspec.Struct, Generic[Reply], frozen=True):
    """A message whose type parameter is the type of its reply.

    Its name and its fields' names travel with it, and a live run may be of an earlier release. So
    a class that is renamed keeps its old name as `wire_name`.
    """

    wire_name: ClassVar[str | None] = None


Handlers = Mapping[type[Request[Any]], Callable[[Any], Any]]
"""A function, plain or async, for each request. They are started in order of arrival."""

_encode = msgspec.msgpack.Encoder().encode


def name_of(request: type[Request[Any]]) -> str:
    return request.wire_name or request.__name__


def check_size(nbytes: int) -> None:
    if nbytes > MAX_FRAME:
        raise MeshError(
            f"a message of {text.size(nbytes)} is over the limit of {text.size(MAX_FRAME)}; "
            "move bulk data with RDMABuffer or torch.distributed"
        )


def encode(value: object) -> bytes:
    """A frame's body, which many frames can share."""
    body = _encode(value)
    check_size(len(body) + _MAX_HEAD)
    return body


def head(fields: tuple[object, ...], body: bytes) -> bytes:
    """What comes before `body` in its frame."""
    start = _encode((*fields, None))[:-1]  # None takes one byte, and held the body's place
    return (len(start) + len(body)).to_bytes(HEADER) + start


def is_request(kind: str) -> bool:
    return bool(kind) and not kind.startswith("!")


class Dispatcher:
    def __init__(self, handlers: Handlers) -> None:
        self._by_name = {name_of(kind): (kind, run) for kind, run in handlers.items()}

    def __call__(self, name: str, body: msgspec.Raw) -> Any:
        if name not in self._by_name:
            raise MeshError(f"unknown request {name}; do both ends run one version?")
        kind, run = self._by_name[name]
        return run(_decoder(kind)(body))


def refusal(error: Exception) -> tuple[str, bytes]:
    """The kind and the body that stand for `error`, whatever text it holds."""
    if isinstance(error, MeshError):
        public = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        words = str(error)
    else:  # a bug of ours, which keeps its traceback
        log.error("a request failed", exc_info=error)
        public, words = MeshError, "".join(traceback.format_exception(error))
    if len(words) > _MAX_ERROR:
        words = f"{words[: _MAX_ERROR // 2]}\n[cut short]\n{words[-_MAX_ERROR // 2 :]}"
    return f"!{public.__name__}", _encode(words.encode(errors="backslashreplace").decode())


def outcome(request: type[Request[Reply]], kind: str, body: msgspec.Raw) -> Reply | MeshError:
    if kind:
        error: MeshError = getattr(errors, kind.removeprefix("!"), MeshError)(_decoder(str)(body))
        return error
    reply: Reply = _decoder(_reply_type(request))(body)
    return reply


@functools.cache
def _decoder(kind: Any) -> Callable[[msgspec.Raw], Any]:
    return msgspec.msgpack.Decoder(kind).decode


@functools.cache
def _reply_type(request: Any) -> Any:
    return typing.get_args(request.__orig_bases__[0])[0]
