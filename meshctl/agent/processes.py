"""The processes that an agent runs for its clients."""

import asyncio
import importlib
import logging
import math
import signal
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from meshctl import future, system, variables, wire, worker
from meshctl.agent import image, unseen_launchers
from meshctl.agent.children import Children
from meshctl.agent.leftovers import Belongings, Leftovers
from meshctl.agent.process import Process
from meshctl.agent.sights import Looking
from meshctl.agent.tasks import in_background
from meshctl.agent.templates import Templates
from meshctl.agent.warm import ForkServer
from meshctl.diagnosis.records import Sight
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote.protocol import Look, ProcSpec, ProcState, Warm
from meshctl.store.runfolder import RunFolder
from meshctl.worker import reports

log = logging.getLogger(__name__)
_KILL_SECONDS = 10  # for a process that is stuck in the kernel
_START_SECONDS = 1  # that a stop waits for a start, before it calls that off
_TAIL_BYTES = 4000
_ABANDON_SECONDS = 2  # of grace, for a process whose client has gone
_TERMINATED = (-signal.SIGTERM, system.shell_status(-signal.SIGTERM))
_STACKS_PAUSE, _STACKS_TRIES = 0.15, 10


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
        self._reserved: dict[str, socket.socket] = {}
        self._fork_server: ForkServer | None = None
        self._templates = Templates(children, folder, lambda: self._fork_server)
        self._leftovers = Leftovers()
        self._fenced_at: float | None = None

    def states(self) -> dict[str, ProcState]:
        return {key: self._state(p) for key, p in self._table.items() if p.started.is_set()}

    def supervised_groups(self) -> list[int]:
        return [group for p in self._table.values() if p.supervised for group in p.groups()]

    def set_fenced(self, fenced: bool) -> None:
        """Note whether something else holds the supervised processes with SIGSTOP.

        That time is not held against them, and we do not wake them. False without an earlier True
        stands for a fence of unknown length, and restarts their timers.
        """
        now = self._clock()
        if fenced:
            if self._fenced_at is None:
                self._fenced_at = now
            return
        length = math.inf if self._fenced_at is None else now - self._fenced_at
        self._fenced_at = None
        for process in self._table.values():
            if process.supervised:
                process.reported.excuse(length, now)

    def tell(self, key: str, line: str) -> None:
        """Send a line to a process that `reads_lines`, in place of any that is yet unsent.

        It never blocks. A process that has gone is no error.
        """
        process = self._table.get(key)
        if process and process.lines:
            process.lines.tell(line)

    def tell_of_lost(self, replica_ids: list[str]) -> None:
        """Tell the workers which replicas are lost, so that no collective waits for those."""
        for process in self._table.values():
            if process.supervised and (pid := process.watched(self._clock())):
                process.reports.tell_of_lost(pid, replica_ids)

    def reserve(self, key: str, port: int = 0) -> int:
        try:
            listener = wire.listening_socket(loopback=self._loopback, port=port)
        except (OSError, OverflowError) as error:
            raise MeshError(f"cannot listen on port {port} of {self._host}: {error}") from None
        self._reserved[key] = listener
        return int(listener.getsockname()[1])

    async def warm(self, request: Warm) -> bool:
        server = self._fork_server
        if server and (server.has_ended() or server.request.python != request.python):
            server.close()
            self._templates.forget()
            self._fork_server = None
        self._fork_server = self._fork_server or ForkServer(
            self._children, request, self._folder.log("forkserver", self._host)
        )
        self._templates.follow_the_run()
        return bool(await asyncio.shield(self._fork_server.ready))

    def spawn(
        self, spec: ProcSpec, caller: wire.Connection, *, supervised: bool = False
    ) -> asyncio.Future[int]:
        """The key is taken at once, so that a `stop` that comes next will find it."""
        if spec.key in self._table:
            raise MeshError(f"a process called {spec.key} is already running")
        log_file = self._folder.logs / Path(spec.log).name
        process = self._table[spec.key] = Process(spec, log_file, self._hear, supervised=supervised)
        if spec.runs_workers or not spec.tied:  # what an actor leaves is its client's business
            process.belongings = self._leftovers.track(reports.mark_for(process.reports.token))
        if spec.tied:

            def abandon(_: object) -> None:
                in_background(f"stop {spec.key}", self.stop([spec.key], _ABANDON_SECONDS))

            caller.closed.add_done_callback(abandon)
            process.untie = lambda: caller.closed.remove_done_callback(abandon)
        return asyncio.ensure_future(self._start(spec, process))

    async def _start(self, spec: ProcSpec, process: Process) -> int:
        listener = self._reserved.pop(spec.listener or "", None)
        fds = [listener.fileno()] if listener else []
        try:
            async with asyncio.timeout(None) as patience:
                process.call_off_start = lambda: patience.reschedule(0)
                process.pid, process.exit = await self._launch(spec, process, fds)
        except TimeoutError:
            raise MeshError(f"{spec.key} was stopped while its start was stuck") from None
        finally:
            process.call_off_start = lambda: None
            process.started.set()
            if process.exit is None:
                self._give_up(spec.key, process)
            if listener:
                listener.close()
            if process.lines:
                process.lines.begin()
            process.output.begin()
        if process.belongings:
            system.mark(process.belongings.mark, process.pid)
            self._children.spare_group(process.pid)
        if spec.numa is not None:
            with tolerate(log, f"bind {spec.key} to NUMA node {spec.numa}", OSError):
                system.bind_to_node(process.pid, spec.numa)
        process.reported.stepping.moved_at = self._clock()
        log.info("started %s as process %d", spec.key, process.pid)
        in_background(f"see {spec.key} end", self._await_exit(process, process.exit))
        in_background(f"sweep up after {spec.key}", self._sweep(process, process.exit))
        if spec.is_users and not spec.stops_last and spec.env.get("WORLD_SIZE", "1") != "1":
            in_background(f"look into {spec.key}", self._look_for_launchers(process, spec))
        self._changed()
        return process.pid

    async def _look_for_launchers(self, process: Process, spec: ProcSpec) -> None:
        if refusal := await unseen_launchers.find(process, spec.env):
            self._hear(process, "refusal", [refusal])

    def _give_up(self, key: str, process: Process) -> None:
        self._forget(key, process)
        process.hang_up()
        if process.belongings:
            self._leftovers.forget(process.belongings)
        for event in (process.announced, process.ended, process.swept):
            event.set()

    async def _launch(
        self, spec: ProcSpec, process: Process, fds: list[int]
    ) -> tuple[int, asyncio.Future[int]]:
        """Fork it from a template, the fork server or the agent if possible, or start it cold."""
        children, server, out = self._children, self._fork_server, process.output.fd
        env = {**spec.env, variables.REPORT: process.reports.address}
        if spec.warm_args and server and not spec.reads_lines:
            pid = await self._templates.fork(server, spec.warm_args, spec.cwd, env, [out, *fds])
            if pid:
                return pid, children.exit_of(pid)
        if fds:
            env[variables.LISTENER] = str(fds[0])
        module = spec.fork_module
        if module and not spec.reads_lines:

            def become() -> None:
                worker.set_up_fork(out, ".", env)
                importlib.import_module(module).main()

            return await children.fork_in(spec.cwd, "meshctl-actor", become, [out, *fds])
        argv, env = image.as_users(spec.argv, spec.cwd, env) if spec.is_users else (spec.argv, env)
        return await children.start(
            argv,
            cwd=spec.cwd,
            env=env,
            stdin=process.lines.fd if process.lines else None,
            stdout=out,
            stderr=out,
            pass_fds=fds,
            mark=process.belongings.mark if process.belongings else None,
        )

    async def _await_exit(self, process: Process, ended: asyncio.Future[int]) -> None:
        code, now = await ended, self._clock()
        try:
            log.info("process %d %s", process.pid, system.describe_exit(code))
            process.hang_up()
            process.reported.exited(code, now)
            await process.output.drain()
        finally:
            process.exit_code = code
            process.announced.set()
            process.ended.set()
            self._changed()

    async def _sweep(self, process: Process, ended: asyncio.Future[int]) -> None:
        # A scheduler's SIGTERM reaches a wrapper too, and the script below it may be saving.
        if await ended in _TERMINATED and process.scripts():
            process.terminate()
        try:
            if process.termination:
                await asyncio.wait([process.termination])
            if process.belongings:
                await self._leftovers.sweep(process.belongings, process.pid)
        finally:
            await process.ended.wait()
            process.swept.set()

    async def wait(self, key: str, *, for_port: bool) -> ProcState:
        process = self.find(key)
        await (process.announced if for_port else process.ended).wait()
        if process.exit is None:
            raise SupervisionError("the process did not start")
        return self._state(process)

    async def look(self, request: Look) -> dict[str, Sight]:
        """A frozen worker is left alone."""
        present = {key: self._table[key] for key in request.keys if key in self._table}
        wanted = {key: each for key, each in present.items() if self._fenced_since(each) is None}
        seen = await future.together(
            Looking(self._children, process, may_interrupt=request.may_interrupt).sight(
                self._clock(), is_stalled=key in request.stalled
            )
            for key, process in wanted.items()
        )
        return {key: sight for key, sight in zip(wanted, seen, strict=True) if sight}

    async def stacks(self, key: str) -> str:
        """Have a Python worker write its threads' stacks to its log, and return them."""
        process = self.find(key)
        before = seen = process.output.total
        if not process.scripts():
            return ""
        process.signal_script(reports.STACKS_SIGNAL)
        self._wake(process)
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
        for are_last in (False, True):
            batch = (process for process in doomed.values() if process.spec.stops_last == are_last)
            await asyncio.gather(*(self._end(process, grace) for process in batch))
        for key, process in doomed.items():
            self._forget(key, process)

    async def _end(self, process: Process, grace: float) -> None:
        if not await _happens(process.started, _START_SECONDS):
            call_off, process.call_off_start = process.call_off_start, lambda: None
            call_off()
            await process.started.wait()
        if process.belongings and process.is_alive():
            await self._look_at(process.belongings)
        if grace and not process.spec.stops_last:  # without grace, a save could not finish
            termination = process.terminate()
            self._wake(process)
            await asyncio.wait([termination], timeout=grace)
        if process.termination:
            process.termination.cancel()
        # A sweep kills the rest of the group, after a moment for those that clean up.
        if process.belongings:
            process.signal(signal.SIGKILL)
        else:
            process.signal_all(signal.SIGKILL)
        if not await _happens(process.swept, _KILL_SECONDS):
            process.signal_all(signal.SIGKILL)

    def _look_at(self, belongings: Belongings) -> asyncio.Future[None]:
        return in_background("note a worker's shared memory", self._leftovers.look(belongings))

    def _wake(self, process: Process) -> None:
        if self._fenced_since(process) is None:
            process.signal_all(signal.SIGCONT)

    def _fenced_since(self, process: Process) -> float | None:
        return self._fenced_at if process.supervised else None

    def signal(self, key: str, number: int, *, to_script: bool) -> None:
        process = self.find(key)
        if to_script:
            process.signal_script(number)
        else:
            process.signal(number)

    def find(self, key: str) -> Process:
        if key not in self._table:
            raise SupervisionError("the process has been stopped")
        return self._table[key]

    def _forget(self, key: str, process: Process) -> None:
        if self._table.get(key) is process:
            self._table.pop(key).untie()

    def _state(self, process: Process) -> ProcState:
        reported, now, output = process.reported, self._clock(), process.output
        process.forget_ended_watchers(now)
        pids = {process.pid, *process.scripts()} if process.is_alive() else ()
        if not any(map(system.is_stopped, pids)):
            reported.stopped_at, process.stopped_stack = None, ()
        elif reported.stopped_at is None:
            reported.stopped_at = now
        tail = "" if process.exit_code is None else output.since(output.total - _TAIL_BYTES)
        fenced_at = self._fenced_since(process)
        return reported.state(process.pid, process.exit_code, tail, now, fenced_at)

    def _hear(self, process: Process, kind: object, values: list[Any]) -> None:
        reported = process.reported
        had_stepped = reported.stepping.step is not None
        if kind == "sight" and values and process.answer and not process.answer.done():
            process.answer.set_result(values[0])
        self._templates.hear(process.spec, kind, values)
        if reported.hear(kind, values, self._clock()):
            self._changed()
        if reported.port:
            process.announced.set()
        if process.belongings and not had_stepped and reported.stepping.step is not None:
            self._look_at(process.belongings)


async def _happens(event: asyncio.Event, seconds: float) -> bool:
    await future.pause(seconds, unless=event)
    return event.is_set()
