"""The process behind one member of a ProcMesh. It answers on a socket that its agent passed it."""

import asyncio
import faulthandler
import inspect
import os
import socket
import sys
import threading
from dataclasses import dataclass
from typing import Any

from meshctl import future, variables, wire
from meshctl.actors import actor, messages, slot
from meshctl.actors.mailbox import Mailbox
from meshctl.actors.shape import Point
from meshctl.errors import ActorError, ConfigError, SupervisionError
from meshctl.store import runfolder
from meshctl.worker import hooks

_CALLER_HOST_SECONDS = 600  # of silence, after which its connection is let go


@dataclass
class _Resident:
    attempt: str
    mailbox: Mailbox
    instance: object = None


class ActorProcess:
    def __init__(self) -> None:
        self.main = Mailbox(Point(0, {}))
        self._actors: dict[str, _Resident] = {}
        self._undone: set[str] = set()  # the names of spawns that failed
        self._store: socket.socket | None = None

    def handlers(self) -> wire.Handlers:
        return {
            messages.Greet: _greet,
            messages.Bootstrap: self._bootstrap,
            messages.CreateActor: self._create,
            messages.DestroyActor: self._destroy,
            messages.CountActors: lambda _: len(self._actors),
            messages.ExpectPlaces: lambda request: slot.expect(request.mesh, request.ranks),
            messages.CallActor: self._call,
            messages.ListenForStore: self._listen_for_store,
            messages.JoinGroup: self._join_group,
        }

    def _bootstrap(self, request: messages.Bootstrap) -> asyncio.Future[None]:
        self.main.point = point = Point(request.rank, request.sizes)
        sys.path[:0] = [
            each for each in map(os.fsdecode, request.search_path) if each not in sys.path
        ]

        def bootstrap() -> None:
            actor.place.set(point)
            if request.function:
                messages.loads(request.function, "the bootstrap function")()

        return self.main.post("the bootstrap function", bootstrap)

    def _create(self, request: messages.CreateActor) -> asyncio.Future[None]:
        name = request.name
        if name in self._actors:
            raise ConfigError(f"an actor called {name!r} is already there; choose another name")
        if name in self._undone and _is_between_torch_groups():
            raise ActorError(
                f"the last attempt at {name!r} left a torch group half formed, and the processes "
                "hold other actors, so were not started again; stop them, and spawn new ones"
            )
        mailbox = Mailbox(Point(request.rank, request.sizes))
        self._actors[name] = resident = _Resident(request.attempt, mailbox)
        threading.Thread(target=mailbox.serve, name=name, daemon=True).start()

        def construct() -> None:
            kind, args, kwargs = messages.loads(request.recipe, "the actor's class or arguments")
            resident.instance = kind(*args, **kwargs)
            if any(map(inspect.iscoroutinefunction, actor.endpoints_of(kind).values())):
                mailbox.interleave()

        return mailbox.post(f"creating {name}", construct)

    def _destroy(self, request: messages.DestroyActor) -> None:
        """Its name is free at once, though its constructor may still be running."""
        resident = self._actors.get(request.name)
        if resident and resident.attempt == request.attempt:
            del self._actors[request.name]
            self._undone.add(request.name)
            resident.mailbox.post("dropping it", lambda: setattr(resident, "instance", None))
            resident.mailbox.close()

    def _call(self, request: messages.CallActor) -> asyncio.Future[bytes]:
        if (resident := self._actors.get(request.name)) is None:
            raise ActorError(
                f"this process was started again without {request.name!r}; mending constructs only "
                "the actors that were spawned by the process that called spawn_procs"
            )

        def call() -> Any:
            args, kwargs = messages.loads(request.arguments, "an argument")
            return getattr(resident.instance, request.method)(*args, **kwargs)

        def pack(result: object) -> bytes:
            packed = messages.dumps(result, "its result") if request.wants_reply else b""
            wire.codec.check_size(len(packed))
            return packed

        reply = resident.mailbox.post(f"{request.name}.{request.method}", call, pack)
        if not request.wants_reply:
            reply.add_done_callback(_print_error)
        return reply

    def _listen_for_store(self, _: messages.ListenForStore) -> int:
        self._store = wire.listening_socket(loopback=os.environ[variables.ADDRESS] == "127.0.0.1")
        return int(self._store.getsockname()[1])

    def _join_group(self, request: messages.JoinGroup) -> asyncio.Future[None]:
        store, self._store = self._store, None

        def join() -> None:
            os.environ.update(request.env)
            if store:
                hooks.serve_store_on_import(store)

        return self.main.post("setup_torch_env", join)


def _is_between_torch_groups() -> bool:
    """torch counts a group before its ranks meet, and ranks whose counts differ never do."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    world = getattr(c10d, "_world", None)  # it may be in the middle of its import
    return bool(world and world.group_count and world.default_pg is None)


def _greet(request: messages.Greet) -> None:
    if request.pid not in (os.getpid(), os.getpgid(0)):  # the latter behind a wrapper
        raise SupervisionError("another process has its port")


def _print_error(reply: asyncio.Future[bytes]) -> None:
    if error := reply.exception():
        print(error, file=sys.stderr)


def main() -> None:
    faulthandler.enable()
    listener = socket.socket(fileno=int(os.environ.pop(variables.LISTENER)))
    listener.set_inheritable(False)
    hooks.patch_torchft_on_import()
    process, key = ActorProcess(), runfolder.current().key
    wire.probe_host(listener, _CALLER_HOST_SECONDS)
    serving = future.start(wire.serve(listener, key, process.handlers(), always_reads=True)).get()
    process.main.serve()
    future.soon(serving.cancel)


if __name__ == "__main__":
    main()
