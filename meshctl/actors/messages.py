"""What is asked of an actor process, and how users' objects travel in that."""

import os
import pickle
from typing import Any

from meshctl import variables, wire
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


class CallActor(wire.Request[bytes], frozen=True):
    name: str
    method: str
    arguments: bytes
    wants_reply: bool


class ListenForStore(wire.Request[int], frozen=True):
    pass


class JoinGroup(wire.Request[None], frozen=True):
    env: dict[str, str]


def dumps(value: object, what: str) -> bytes:
    import cloudpickle

    try:
        data: bytes = cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(f"{what} cannot be pickled, so cannot be sent: {error}") from error
    return data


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
