"""What is asked of an actor process, and how users' objects travel in that."""

import functools
import io
import marshal
import os
import pickle
import traceback
import types
from collections import ChainMap
from typing import Any

from meshctl import variables, wire
from meshctl.actors.places import Whereabouts
from meshctl.errors import ActorError, ConfigError


class Greet(wire.Request[None], frozen=True):
    """Fails if another process has been given the port since."""

    pid: int


class Bootstrap(wire.Request[None], frozen=True):
    rank: int
    sizes: dict[str, int]
    search_path: list[bytes]
    function: bytes | None


class CreateActor(wire.Request[None], frozen=True):
    name: str
    attempt: str  # tells this spawn from another of the same name
    rank: int
    sizes: dict[str, int]
    recipe: bytes  # the class and its arguments


class DestroyActor(wire.Request[None], frozen=True):
    name: str
    attempt: str


class CountActors(wire.Request[int], frozen=True):
    pass


class ExpectPlaces(wire.Request[None], frozen=True):
    """Where the processes are that start again now, for the handles in their actors' arguments."""

    mesh: str
    ranks: dict[int, Whereabouts]


class CallActor(wire.Request[bytes], frozen=True):
    name: str
    method: str
    arguments: bytes
    wants_reply: bool


class ListenForStore(wire.Request[int], frozen=True):
    pass


class JoinGroup(wire.Request[None], frozen=True):
    env: dict[str, str]


@functools.cache
def _pickler() -> type[pickle.Pickler]:
    """cloudpickle's, but code keeps its file's name, so that a remote traceback shows its lines."""
    import cloudpickle

    by_marshal = {types.CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))}
    table = {"dispatch_table": ChainMap(by_marshal, cloudpickle.Pickler.dispatch_table)}
    return type("Pickler", (cloudpickle.Pickler,), table)


def dumps(value: object, what: str) -> bytes:
    data = io.BytesIO()
    try:
        _pickler()(data).dump(value)
    except Exception as error:
        why = "".join(traceback.format_exception_only(error)).strip()
        raise ConfigError(f"{what} cannot be pickled, so cannot be sent: {why}") from error
    return data.getvalue()


def loads(data: bytes, what: str) -> Any:
    host = os.environ.get(variables.HOST, "the caller")
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        raise ActorError(
            f"{host} cannot import {what}: {error}; install it there, keep it on a shared file "
            "system, or define it in the main script"
        ) from None
    except Exception as error:
        raise ActorError(f"{host} cannot unpickle {what}: {error!r}") from error
