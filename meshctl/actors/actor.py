"""Actors: classes whose `@endpoint` methods can be called on a whole mesh of processes."""

import asyncio
import concurrent.futures
import inspect
import random
import threading
from collections.abc import (
    AsyncIterator,
    Awaitable,
    Callable,
    Coroutine,
    Iterator,
    Mapping,
    Sequence,
)
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, Generic, ParamSpec, Self, TypeVar, overload

from meshctl import future, text, wire
from meshctl.actors import calls
from meshctl.actors.shape import Mesh, Point, ValueMesh
from meshctl.errors import ConfigError, MeshError
from meshctl.future import Future
from meshctl.remote.host import Proc

P = ParamSpec("P")
R = TypeVar("R")

MAX_IN_FLIGHT = 10_000
_ROOM_SECONDS = 300
_MARK = "__meshctl_endpoint__"

place: ContextVar[Point] = ContextVar("place")
_random = random.Random()  # the user may have seeded the shared one
_room = threading.BoundedSemaphore(MAX_IN_FLIGHT)


def current_rank() -> Point:
    """Inside an actor or a bootstrap function: its place in the mesh that spawned it."""
    if (point := place.get(None)) is None:
        raise MeshError("current_rank() works only inside an actor or a bootstrap function")
    return point


def current_size() -> dict[str, int]:
    """Inside an actor or a bootstrap function: the dimensions of the mesh that spawned it."""
    return dict(current_rank().sizes)


class Actor:
    """Base class of actors. Each instance lives in a thread of its own, in one process."""

    if TYPE_CHECKING:
        # `spawn` is typed as returning the actor's class, so that endpoints keep their types.
        # What it really returns is a mesh, which has these.
        def slice(self, **where: Any) -> Self: ...
        def split(self, **plan: Sequence[str] | int) -> Self: ...
        def flatten(self, dimension: str) -> Self: ...
        def size(self, dimension: str | None = None) -> int: ...


class Stream(Generic[R]):
    """Replies in the order that they arrive. Use `for` or `async for`."""

    def __init__(self, replies: Sequence["concurrent.futures.Future[bytes]"]) -> None:
        self._replies = replies

    def __iter__(self) -> Iterator[R]:
        for reply in concurrent.futures.as_completed(self._replies):
            yield calls.loads(reply.result(), "a reply")

    async def __aiter__(self) -> AsyncIterator[R]:
        for reply in asyncio.as_completed(map(asyncio.wrap_future, self._replies)):
            yield calls.loads(await reply, "a reply")


class Endpoint(Generic[P, R]):
    """One method of every actor in a mesh. Calls from one caller arrive in the order made."""

    def __init__(
        self, procs: Sequence[Proc], sizes: Mapping[str, int], actor: str, method: str
    ) -> None:
        self._procs, self._sizes, self._actor, self._method = procs, sizes, actor, method

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise ConfigError(f"use {self._method}.call(...), or call_one, choose, broadcast or stream")

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor. The first error is raised as soon as it arrives."""
        request = self._request(args, kwargs)

        async def gather() -> ValueMesh[R]:
            replies = await asyncio.gather(*(calls.send(proc, request) for proc in self._procs))
            return ValueMesh(self._sizes, [calls.loads(reply, "a reply") for reply in replies])

        return _start(gather())

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the actor of a mesh that has exactly one."""
        if len(self._procs) != 1:
            raise ConfigError(
                f"call_one needs one actor, not {len(self._procs)}; slice the mesh, or use choose"
            )
        return self.choose(*args, **kwargs)

    def choose(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one actor, picked at random."""
        request, proc = self._request(args, kwargs), _random.choice(self._procs)

        async def one() -> R:
            (reply,) = await asyncio.gather(calls.send(proc, request))
            value: R = calls.loads(reply, "a reply")
            return value

        return _start(one())

    def broadcast(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every actor without waiting. An exception goes to that actor's output."""
        request = self._request(args, kwargs, wants_reply=False)

        async def tell() -> None:
            await asyncio.gather(
                *(calls.send(p, request) for p in self._procs), return_exceptions=True
            )

        _start(tell())

    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Stream[R]:
        """Call every actor, and take the replies as they come."""
        request = self._request(args, kwargs)

        async def one(proc: Proc) -> bytes:
            return (await asyncio.gather(calls.send(proc, request)))[0]

        return Stream([_start(one(proc))._work for proc in self._procs])

    def _request(
        self, args: object, kwargs: object, *, wants_reply: bool = True
    ) -> calls.CallActor:
        arguments = calls.dumps((args, kwargs), f"an argument of {self._method}")
        wire.check_size(len(arguments) + 1024)
        return calls.CallActor(self._actor, self._method, arguments, wants_reply)


def _start(work: Coroutine[Any, Any, R]) -> Future[R]:
    """`work` must send through `gather`: then no kind of call reaches the wire ahead of another."""
    if not _room.acquire(timeout=_ROOM_SECONDS):
        work.close()
        raise MeshError(f"{MAX_IN_FLIGHT} calls are unanswered; wait for some before making more")
    started = future.start(work)
    started._work.add_done_callback(lambda _: _room.release())
    return started


@overload
def endpoint(method: Callable[Concatenate[Any, P], Awaitable[R]]) -> Endpoint[P, R]: ...
@overload
def endpoint(method: Callable[Concatenate[Any, P], R]) -> Endpoint[P, R]: ...
def endpoint(method: Any) -> Any:
    """Mark an actor's method, plain or async, as callable from other processes."""
    setattr(method, _MARK, True)
    return method


def endpoints_of(kind: type) -> dict[str, Callable[..., Any]]:
    return dict(inspect.getmembers_static(kind, lambda member: hasattr(member, _MARK)))


class ActorMesh(Mesh[Proc]):
    """Handles on actors. It can be pickled and sent to other actors, which can then call them."""

    def __init__(
        self, sizes: Mapping[str, int], procs: Sequence[Proc], name: str, kind: type
    ) -> None:
        super().__init__(sizes, procs)
        self._name, self._kind = name, kind.__name__
        self._endpoints = frozenset(endpoints_of(kind))

    def __getattribute__(self, name: str) -> Any:
        # Not __getattr__, because an endpoint called `size` must win over the mesh's method.
        own = object.__getattribute__
        if name in own(self, "__dict__").get("_endpoints", ()):
            return Endpoint(own(self, "_members"), own(self, "_sizes"), own(self, "_name"), name)
        return own(self, name)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        raise AttributeError(
            f"{self._kind} has no endpoint {name!r}; mark the method with @endpoint"
            + (f", or {text.suggest(name, self._endpoints)}" if self._endpoints else "")
        )

    def __repr__(self) -> str:
        return f"ActorMesh({self._name!r}, {self._kind}, {self._extent()})"
