"""The agent: its requests, its state, and its life from start to shutdown."""

import asyncio
import contextlib
import logging
import os
import re
import resource
import signal
import sys
from collections import deque
from typing import NoReturn

import msgspec

from meshctl import process_log, system, text, variables, wire
from meshctl.agent import output
from meshctl.agent.candidate import Candidate
from meshctl.agent.children import Children
from meshctl.agent.execute import execute
from meshctl.agent.probes import Probes
from meshctl.agent.processes import Processes
from meshctl.agent.relay import Relay
from meshctl.config.spec import Plan
from meshctl.errors import SupervisionError
from meshctl.rdma.host import addresses, gpus
from meshctl.rdma.host.watch import PortWatch
from meshctl.remote import protocol
from meshctl.remote.arguments import HostArgs
from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)
_WATCH_SECONDS = 5  # between two looks at the RDMA ports
_SHUTDOWN_GRACE = 2  # for processes that outlive their run
_SUPERVISOR_SECONDS = 20  # for this host's supervisor to finish
_REPLY_SECONDS = 0.05  # for an answer to leave before an injected crash


class Agent:
    def __init__(
        self, folder: RunFolder, plan: Plan, job: str, host: str, children: Children
    ) -> None:
        self._folder, self._plan, self._job, self._host = folder, plan, job, host
        self._children = children
        self._local = plan.on_one_machine
        self._clock = system.AwakeClock()
        timeout = plan.config.recovery.host_timeout
        self._processes = Processes(
            children, folder, host, self._clock, self._changed, loopback=self._local
        )
        self._candidate = Candidate(folder, host, timeout, self._clock, children)
        self._probes = Probes(children, folder.key, folder.log("prober", host), timeout)
        self._relay = Relay()
        self._lighthouse: wire.Address | None = None
        self._revision = 0
        self._news = asyncio.Event()
        self._watched: list[str] = []
        self._port_changes: deque[tuple[int, str, str]] = deque(maxlen=32)
        self._look_at_ports = asyncio.Event()
        self._leaving = asyncio.Event()
        self._draining = False

    async def run(self) -> None:
        listener = wire.listening_socket(loopback=self._local)
        self._relay_port = await self._relay.start()
        self._info = protocol.AgentInfo(
            self._host, listener.getsockname()[1], os.getpid(), self._interfaces(), gpus.granted()
        )
        server = await wire.serve(listener, self._folder.key, self._handlers())
        announcement = self._folder.agent_file(self._job, self._host)
        atomic.replace(announcement, msgspec.json.encode(self._info))
        listed = ", ".join(f"{each.ip} ({each.name})" for each in self._info.interfaces)
        log.info("listening on port %d of %s; GPUs: %s", self._info.port, listed, self._info.gpus)
        async with asyncio.TaskGroup() as group:
            duties = [group.create_task(c) for c in (self._candidate.run(self), self._watch())]
            await self._leaving.wait()
            for duty in duties:
                duty.cancel()
        grace = self._plan.config.recovery.checkpoint_time if self._draining else _SHUTDOWN_GRACE
        await self._processes.stop([""], grace)
        await self._candidate.wait_for_own(_SUPERVISOR_SECONDS)
        await output.flush_logs()
        server.close()

    def drain(self) -> None:
        """The scheduler is taking the host back. Workers get time to save."""
        if not self._leaving.is_set():
            self._draining = True
        self._changed()
        self.shut_down("SIGTERM has come")

    def shut_down(self, why: str) -> None:
        log.info("shutting down: %s", why)
        self._leaving.set()

    def isolate(self) -> None:
        self._relay.aim(None)

    async def stop_workers(self) -> None:
        await self._processes.stop([""], 0)

    def _interfaces(self) -> list[addresses.Interface]:
        if self._local:
            return [addresses.LOOPBACK]
        found = addresses.ranked(addresses.interfaces())
        if len(found) <= 1:  # which spares a lookup that may be slow
            return found
        return addresses.ranked(found, addresses.own_name_resolves_to())

    def _handlers(self) -> wire.Handlers:
        processes = self._processes
        return {
            **self._probes.handlers(),
            protocol.Hello: lambda _: msgspec.structs.replace(self._info, draining=self._draining),
            protocol.Configure: self._configure,
            protocol.Poll: self._poll,
            protocol.HearsSupervisor: lambda _: self._candidate.hears_supervisor(),
            protocol.Warm: processes.warm,
            protocol.Reserve: lambda r: processes.reserve(r.key),
            protocol.Spawn: self._spawn,
            protocol.Wait: lambda r: processes.wait(r.key, for_port=r.for_port),
            protocol.Signal: lambda r: processes.find(r.key).signal(r.number),
            protocol.Stacks: lambda r: processes.stacks(r.key),
            protocol.Stop: self._stop,
            protocol.Execute: lambda r: execute(self._children, r),
            protocol.Shutdown: self._shutdown,
        }

    def _changed(self) -> None:
        self._revision += 1
        self._news.set()
        self._news = asyncio.Event()
        self._look_at_ports.set()  # a port that has just flapped may be the cause

    def _configure(self, request: protocol.Configure) -> int:
        self._candidate.admit(request.epoch)
        self._candidate.place = request.place
        self._relay.aim(request.lighthouse)
        self._lighthouse = request.lighthouse
        if request.watch != self._watched:
            self._watched = request.watch
            self._look_at_ports.set()
        return self._relay_port

    async def _poll(self, request: protocol.Poll) -> protocol.HostState:
        self._candidate.admit(request.epoch)
        if request.epoch:
            self._relay.aim(self._lighthouse)
        if request.revision == self._revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), request.wait)
        states, changes = self._processes.states(), list(self._port_changes)
        return protocol.HostState(self._revision, states, changes, self._draining, self._relay.used)

    def _spawn(self, request: protocol.Spawn) -> asyncio.Future[int]:
        self._candidate.admit(request.epoch)
        if self._leaving.is_set():
            raise SupervisionError(f"{self._host} is shutting down")
        return self._processes.spawn(request.spec, wire.Connection.caller())

    async def _stop(self, request: protocol.Stop) -> None:
        self._candidate.admit(request.epoch)
        await self._processes.stop(request.prefixes, request.grace)

    def _shutdown(self, request: protocol.Shutdown) -> None:
        self._candidate.admit(request.epoch)
        if request.crash:
            asyncio.get_running_loop().call_later(
                _REPLY_SECONDS, os.kill, os.getpid(), signal.SIGKILL
            )
        else:
            self.shut_down("the supervisor says so")

    async def _watch(self) -> None:
        watch, number = PortWatch(), 0
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._look_at_ports.wait(), _WATCH_SECONDS)
            if self._watched:
                changes = watch.changes(self._watched, self._clock())
                for device, message in await asyncio.to_thread(list, changes):
                    number += 1
                    self._port_changes.append((number, device, message))
                    self._changed()
            self._look_at_ports.clear()


async def _serve(folder: RunFolder, plan: Plan, job: str, host: str) -> None:
    agent = Agent(folder, plan, job, host, Children())
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, agent.drain)
    await agent.run()


def _divide_gpus(plan: Plan, host: str) -> None:
    """Give one of the hosts on this machine its share of the GPUs."""
    # A supervisor here may start further hosts, which must divide the same GPUs.
    granted = os.environ.setdefault(variables.GPUS, ",".join(gpus.granted()))
    if granted:
        index = int(re.sub(r"\D", "", host))
        share = gpus.share_of(granted.split(","), index, plan.hosts)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share)


def _log_start(where: HostArgs) -> None:
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    log.info("agent of job %s starts on %s as process %d", where.job, where.host, os.getpid())
    log.info(
        "interpreter %s, locked memory %s, open files %d",
        sys.executable,
        "unlimited" if memlock == resource.RLIM_INFINITY else text.size(memlock),
        open_files,
    )


def main() -> NoReturn:
    """It never returns: a thread may be stuck on a dead file system, and the keeper cleans up."""
    where, status = HostArgs.from_environment(), 0
    output.start_own_log()
    _log_start(where)
    try:
        folder = RunFolder(where.run_dir)
        if not folder.ended.exists():
            plan = folder.plan()
            os.environ[variables.RDMA_MODE] = plan.config.rdma.mode
            os.environ[variables.AGENT] = __package__
            if plan.on_one_machine:
                _divide_gpus(plan, where.host)
            asyncio.new_event_loop().run_until_complete(_serve(folder, plan, where.job, where.host))
    except Exception:
        log.exception("the agent has crashed")
        status = 1
    process_log.flush()
    os._exit(status)
