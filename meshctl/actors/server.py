"""The process behind one member of a ProcMesh. It answers on a socket that its agent passed it."""

import asyncio
import contextvars
import faulthandler
import inspect
import os
import queue
import socket
import sys
import threading
import traceback
from collections.abc import Callable
from typing import Any

from meshctl import future, variables, wire
from meshctl.actors import actor, calls
from meshctl.actors.shape import Point
from meshctl.errors import ActorError, ConfigError, MeshError
from meshctl.store import runfolder
from meshctl.worker import hooks


class Mailbox:
    """Runs work in order on one thread. With `interleave`, async work overlaps at its awaits.

    The connection bounds the queue: it stops reading while too many requests are unanswered.
    """

    def __init__(self, point: Point) -> None:
        self.point = point
        self._queue: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    def serve(self) -> None:
        actor.place.set(self.point)
        while work := self._queue.get():
            work()

    def close(self) -> None:
        self._queue.put(None)

    def interleave(self) -> None:
        """From the next piece of work on, run it all in an event loop."""
        self._context = contextvars.copy_context()
        self._loop = loop = asyncio.new_event_loop()
        self._queue.put(loop.run_forever)

    def post(
        self, what: str, work: Callable[[], Any], finish: Callable[[Any], Any]
    ) -> asyncio.Future[Any]:
        """The future of `finish(work())`, to be used on the caller's loop."""
        io = asyncio.get_running_loop()
        reply = io.create_future()

        def fail(error: BaseException) -> None:
            io.call_soon_threadsafe(reply.set_exception, self._explain(what, error))

        def plain() -> None:
            try:
                io.call_soon_threadsafe(reply.set_result, finish(work()))
            except BaseException as error:
                fail(error)

        async def awaited() -> None:
            try:
                result = work()
                result = await result if inspect.iscoroutine(result) else result
                io.call_soon_threadsafe(reply.set_result, finish(result))
            except BaseException as error:
                fail(error)

        def schedule() -> None:
            self._tasks.add(task := asyncio.ensure_future(awaited()))
            task.add_done_callback(self._tasks.discard)

        if self._loop:
            self._loop.call_soon_threadsafe(schedule, context=self._context)
        else:
            self._queue.put(plain)
        return reply

    def _explain(self, what: str, error: BaseException) -> ActorError:
        where = f"{what} failed on {self.point!r} ({os.environ['MESHCTL_HOST']})"
        trace = error.__traceback__
        while trace and trace.tb_frame.f_globals["__name__"] in (__name__, calls.__name__):
            trace = trace.tb_next
        if isinstance(error, MeshError) and trace is None:
            return ActorError(f"{where}: {error}")
        lines = traceback.format_exception(type(error), error, trace)
        return ActorError(f"{where}: {lines[-1].strip()}\n\n{''.join(lines)}".strip())


class ActorProcess:
    def __init__(self) -> None:
        self.main = Mailbox(Point(0, {}))
        self._mailboxes: dict[str, Mailbox] = {}
        self._actors: dict[str, object] = {}
        self._store: socket.socket | None = None

    def handlers(self) -> wire.Handlers:
        return {
            calls.Bootstrap: self._bootstrap,
            calls.CreateActor: self._create,
            calls.CallActor: self._call,
            calls.ListenForStore: self._listen_for_store,
            calls.JoinGroup: self._join_group,
        }

    def _bootstrap(self, request: calls.Bootstrap) -> asyncio.Future[None]:
        self.main.point = point = Point(request.rank, request.sizes)
        sys.path[:0] = [entry for entry in request.search_path if entry not in sys.path]

        def bootstrap() -> None:
            actor.place.set(point)
            if request.function:
                calls.loads(request.function, "the bootstrap function")()

        return self.main.post("the bootstrap function", bootstrap, lambda _: None)

    def _create(self, request: calls.CreateActor) -> asyncio.Future[None]:
        name = request.name
        if name in self._mailboxes:
            raise ConfigError(f"an actor called {name!r} is already there; choose another name")
        self._mailboxes[name] = mailbox = Mailbox(Point(request.rank, request.sizes))
        threading.Thread(target=mailbox.serve, name=name, daemon=True).start()

        def construct() -> None:
            try:
                kind, args, kwargs = calls.loads(request.recipe, "the actor's class or arguments")
                self._actors[name] = kind(*args, **kwargs)
            except BaseException:
                del self._mailboxes[name]
                mailbox.close()
                raise
            if any(map(inspect.iscoroutinefunction, actor.endpoints_of(kind).values())):
                mailbox.interleave()

        return mailbox.post(f"creating {name}", construct, lambda _: None)

    def _call(self, request: calls.CallActor) -> asyncio.Future[bytes]:
        what = f"{request.name}.{request.method}"

        def call() -> Any:
            args, kwargs = calls.loads(request.arguments, "an argument")
            return getattr(self._actors[request.name], request.method)(*args, **kwargs)

        def pack(result: object) -> bytes:
            return calls.dumps(result, "its result") if request.wants_reply else b""

        reply = self._mailboxes[request.name].post(what, call, pack)
        if not request.wants_reply:
            reply.add_done_callback(_print_error)
        return reply

    def _listen_for_store(self, _: calls.ListenForStore) -> int:
        self._store = wire.listening_socket(loopback=os.environ[variables.ADDRESS] == "127.0.0.1")
        return int(self._store.getsockname()[1])

    def _join_group(self, request: calls.JoinGroup) -> asyncio.Future[None]:
        store, self._store = self._store, None

        def join() -> None:
            os.environ.update(request.env)
            if store:
                hooks.serve_store_on_import(store)

        return self.main.post("setup_torch_env", join, lambda _: None)


def _print_error(reply: asyncio.Future[bytes]) -> None:
    if error := reply.exception():
        print(error, file=sys.stderr)


def main() -> None:
    faulthandler.enable()
    listener = socket.socket(fileno=int(os.environ.pop(variables.LISTENER)))
    listener.set_inheritable(False)
    hooks.patch_torchft_on_import()
    process, key = ActorProcess(), runfolder.current().key
    future.start(wire.serve(listener, key, process.handlers())).get()
    process.main.serve()


if __name__ == "__main__":
    main()
