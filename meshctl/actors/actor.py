"""Actors: classes whose `@endpoint` methods can be called on a whole mesh of processes."""

import inspect
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, Self, TypeVar, overload

from meshctl import text
from meshctl.actors.endpoints import Endpoint
from meshctl.actors.replies import Callee
from meshctl.actors.shape import Mesh, Point
from meshctl.errors import MeshError

P = ParamSpec("P")
R = TypeVar("R")

_MARK = "__meshctl_endpoint__"

place: ContextVar[Point] = ContextVar("place")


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


class ActorMesh(Mesh[Callee]):
    """Handles on actors. It can be pickled and sent to other actors, which can then call them."""

    def __init__(
        self, sizes: Mapping[str, int], members: Sequence[Callee], name: str, kind: type
    ) -> None:
        super().__init__(sizes, members)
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
