"""The processes that an agent runs for its clients."""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import secrets
import signal
import socket
from collections.abc import Awaitable, Callable, Sequence
from pathlib import Path

from meshctl import system, variables, wire, worker
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.agent.reports import Reported
from meshctl.agent.warm import ForkServer
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote.protocol import ProcSpec, ProcState, Warm
from meshctl.store.runfolder import RunFolder
from meshctl.worker import reports

log = logging.getLogger(__name__)
_KILL_SECONDS = 10  # for a process that is stuck in the kernel
_TAIL_BYTES = 4000
_ABANDON_SECONDS = 2  # of grace, for a process whose client has gone
_STACKS_PAUSE, _STACKS_TRIES = 0.15, 10
_REPORTS_PER_TURN = 256


class Process:
    def __init__(self, output: OutputPipe) -> None:
        self.output = output
        self.token = secrets.token_hex(8)
        self.reported = Reported()
        self.pid = 0
        self.untie: Callable[[], object] = lambda: None
        self.exit_code: int | None = None
        self.started = asyncio.Event()
        self.announced = asyncio.Event()  # a port, or its end
        self.ended = asyncio.Event()

    def signal(self, number: int, *, group: bool = False) -> None:
        if self.pid and self.exit_code is None:
            send = os.killpg if group else os.kill
            with contextlib.suppress(ProcessLookupError):  # its exit is about to be seen
                send(self.pid, number)

    async def end(self, grace: float) -> None:
        await self.started.wait()
        for number, seconds in ((signal.SIGTERM, grace), (signal.SIGKILL, _KILL_SECONDS)):
            self.signal(number, group=True)
            self.signal(signal.SIGCONT, group=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self.ended.wait(), seconds)


class Processes:
    def __init__(
        self,
        children: Children,
        folder: RunFolder,
        host: str,
        clock: Callable[[], float],
        changed: Callable[[], None],
        *,
        loopback: bool,
    ) -> None:
        self._children, self._folder, self._host, self._clock = children, folder, host, clock
        self._changed, self._loopback = changed, loopback
        self._table: dict[str, Process] = {}
        self._by_token: dict[str, Process] = {}
        self._reserved: dict[str, socket.socket] = {}
        self._fork_server: ForkServer | None = None
        self._tasks: set[asyncio.Future[None]] = set()
        self._reports = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._reports_name = f"meshctl-{secrets.token_hex(8)}"
        self._reports.bind(f"\0{self._reports_name}")
        asyncio.get_running_loop().add_reader(self._reports, self._read_reports)

    def states(self) -> dict[str, ProcState]:
        return {key: self._state(p) for key, p in self._table.items() if p.started.is_set()}

    def reserve(self, key: str) -> int:
        self._reserved[key] = listener = wire.listening_socket(loopback=self._loopback)
        return int(listener.getsockname()[1])

    async def warm(self, request: Warm) -> bool:
        if self._fork_server and self._fork_server.exit.done():
            self._fork_server.close()
            self._fork_server = None
        self._fork_server = self._fork_server or ForkServer(
            self._children, request, self._folder.log("forkserver", self._host)
        )
        return bool(await asyncio.shield(self._fork_server.ready))

    def spawn(self, spec: ProcSpec, caller: wire.Connection) -> asyncio.Future[int]:
        """The key is taken at once, so that a `stop` that comes next will find it."""
        if spec.key in self._table:
            raise MeshError(f"a process called {spec.key} is already running")
        process = Process(OutputPipe(self._folder.logs / Path(spec.log).name))
        self._table[spec.key] = self._by_token[process.token] = process
        if spec.tied:

            def abandon(_: object) -> None:
                self._keep(self.stop([spec.key], _ABANDON_SECONDS))

            caller.closed.add_done_callback(abandon)
            process.untie = lambda: caller.closed.remove_done_callback(abandon)
        return asyncio.ensure_future(self._start(spec, process))

    def _keep(self, work: Awaitable[None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _start(self, spec: ProcSpec, process: Process) -> int:
        env = {**spec.env, variables.REPORT: f"{self._reports_name}:{process.token}"}
        listener = self._reserved.pop(spec.listener or "", None)
        fds = [listener.fileno()] if listener else []
        try:
            process.pid, ended = await self._launch(spec, env, process.output.fd, fds)
        except MeshError:
            self._forget(spec.key)
            process.ended.set()
            raise
        finally:
            process.output.begin()
            process.started.set()
            if listener:
                listener.close()
        if spec.numa is not None:
            with tolerate(log, f"bind {spec.key} to NUMA node {spec.numa}", OSError):
                system.bind_to_node(process.pid, spec.numa)
        log.info("started %s as process %d", spec.key, process.pid)
        self._keep(self._await_exit(process, ended))
        return process.pid

    async def _launch(
        self, spec: ProcSpec, env: dict[str, str], out: int, fds: list[int]
    ) -> tuple[int, asyncio.Future[int]]:
        """By the quickest way that is open: the fork server, a fork of the agent, or cold."""
        children, server = self._children, self._fork_server
        if spec.warm_args and server:
            pid = await server.fork(spec.warm_args, spec.cwd, env, [out, *fds])
            if pid:
                return pid, children.exit_of(pid)
        env |= {variables.LISTENER: str(fds[0])} if fds else {}
        # A folder that is missing gets its error from a cold start.
        module = spec.fork_module
        if module and os.access(spec.cwd, os.X_OK):

            def become() -> None:
                worker.set_up_fork(out, spec.cwd, env)
                importlib.import_module(module).main()

            return children.fork("meshctl-actor", become, [out, *fds])
        return children.start(
            spec.argv, cwd=spec.cwd, env=env, stdout=out, stderr=out, pass_fds=fds
        )

    async def _await_exit(self, process: Process, ended: asyncio.Future[int]) -> None:
        code, now = await ended, self._clock()
        log.info("process %d %s", process.pid, system.describe_exit(code))
        self._read_reports()
        if code and process.reported.failed_at is None:
            process.reported.failed_at = now
        await process.output.drain()
        process.exit_code = code
        process.announced.set()
        process.ended.set()
        self._changed()

    async def wait(self, key: str, *, for_port: bool) -> ProcState:
        process = self.find(key)
        await (process.announced if for_port else process.ended).wait()
        return self._state(process)

    async def stacks(self, key: str) -> str:
        """Have a Python worker write its threads' stacks to its log, and return them."""
        process = self.find(key)
        before = seen = process.output.total
        process.signal(reports.STACKS_SIGNAL)
        process.signal(signal.SIGCONT)
        for _ in range(_STACKS_TRIES):
            await asyncio.sleep(_STACKS_PAUSE)
            has_written = process.output.total > before
            if has_written and process.output.total == seen:
                break
            seen = process.output.total
        return process.output.since(before)

    async def stop(self, prefixes: Sequence[str], grace: float) -> None:
        starts = tuple(prefixes)
        for key in [key for key in self._reserved if key.startswith(starts)]:
            self._reserved.pop(key).close()
        doomed = {key: process for key, process in self._table.items() if key.startswith(starts)}
        await asyncio.gather(*(process.end(grace) for process in doomed.values()))
        for key, process in doomed.items():
            if self._table.get(key) is process:
                self._forget(key)

    def find(self, key: str) -> Process:
        if key not in self._table:
            raise SupervisionError("the process has been stopped")
        return self._table[key]

    def _forget(self, key: str) -> None:
        self._by_token.pop(self._table.pop(key).token).untie()

    def _state(self, process: Process) -> ProcState:
        reported, now, output = process.reported, self._clock(), process.output
        if process.exit_code is not None or not system.is_stopped(process.pid):
            reported.stopped_at = None
        elif reported.stopped_at is None:
            reported.stopped_at = now
        tail = "" if process.exit_code is None else output.since(output.total - _TAIL_BYTES)
        return reported.state(process.pid, process.exit_code, tail, now)

    def _read_reports(self) -> None:
        for _ in range(_REPORTS_PER_TURN):
            try:
                token, kind, *values = json.loads(self._reports.recv(1 << 16))
                process = self._by_token[token]
            except BlockingIOError:
                return
            except (ValueError, TypeError, KeyError, RecursionError) as error:
                # Any local user can write to the socket, but not guess a token.
                log.debug("ignoring a report: %s", type(error).__name__)
                continue
            if process.reported.hear(kind, values, self._clock()):
                self._changed()
            if process.reported.port:
                process.announced.set()
