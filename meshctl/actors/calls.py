"""Calls into an actor process: the messages, and the connection that keeps them in order."""

import asyncio
import contextlib
import os
import pickle
from typing import Any, TypeVar

from meshctl import system, variables, wire
from meshctl.errors import ActorError, ConfigError, MeshError, SupervisionError
from meshctl.remote import protocol
from meshctl.remote.host import Proc

R = TypeVar("R")

_START_SECONDS = 120  # for a new process to answer its first handshake


class Bootstrap(wire.Request[None], frozen=True):
    rank: int
    sizes: dict[str, int]
    search_path: list[str]
    function: bytes | None


class CreateActor(wire.Request[None], frozen=True):
    name: str
    rank: int
    sizes: dict[str, int]
    recipe: bytes  # the class and its arguments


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
    try:
        return pickle.loads(data)
    except (ImportError, AttributeError) as error:
        host = os.environ.get(variables.HOST, "the caller")
        raise ActorError(
            f"{host} cannot import {what}: {error}; install it there, keep it on a shared file "
            "system, or define it in the main script"
        ) from None


class ProcConnection:
    """The one connection from this process to another. Requests leave in the order of `send`."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self._connection: wire.Connection | None = None
        self._backlog: list[tuple[wire.Request[Any], asyncio.Future[Any]]] = []
        self._dialling = asyncio.ensure_future(self._dial())

    async def _dial(self) -> None:
        proc, host = self._proc, self._proc.host
        address = wire.Address(host.address.ip, proc.port)
        try:
            self._connection = await wire.connect(
                address, host.folder.key, "it", _START_SECONDS, keepalive=host.timeout
            )
            self._connection.closed.add_done_callback(lambda _: self._forget())
        except SupervisionError as error:
            self._forget()
            for _, sent in self._still_wanted():
                sent.set_exception(error)
        else:
            for request, sent in self._still_wanted():
                try:
                    sent.set_result(self._connection.send(request))
                except MeshError as error:
                    sent.set_exception(error)
        self._backlog.clear()

    def _still_wanted(self) -> list[tuple[wire.Request[Any], asyncio.Future[Any]]]:
        return [(request, sent) for request, sent in self._backlog if not sent.cancelled()]

    def _forget(self) -> None:
        _connections.pop((self._proc.host.name, self._proc.key), None)

    async def send(self, request: wire.Request[R]) -> R:
        try:
            if self._connection:
                return await self._connection.send(request)
            sent = asyncio.get_running_loop().create_future()
            self._backlog.append((request, sent))
            reply: R = await (await sent)
            return reply
        except SupervisionError as error:
            raise SupervisionError(await self._explain(error)) from None

    async def _explain(self, error: SupervisionError) -> str:
        proc = self._proc
        who = f"process {proc.pid} on {proc.host.name}"
        if isinstance(error, wire.SilenceError):
            return f"{who} is gone: its host has stopped answering"
        with contextlib.suppress(TimeoutError):
            try:
                state = await asyncio.wait_for(proc.host.call(protocol.Wait(proc.key)), 1)
            except SupervisionError as why:
                return f"{who} is gone: {why}"
            last_words = state.tail.strip()[-1000:]
            return f"{who} {system.describe_exit(state.exit_code or 0)}\n{last_words}".strip()
        return f"{who} is gone: {error}"


_connections: dict[tuple[str, str], ProcConnection] = {}
os.register_at_fork(after_in_child=_connections.clear)


async def send(proc: Proc, request: wire.Request[R]) -> R:
    """Takes its place in the order before it first yields."""
    connection = _connections.get((proc.host.name, proc.key))
    if connection is None:
        connection = _connections[proc.host.name, proc.key] = ProcConnection(proc)
    return await connection.send(request)
