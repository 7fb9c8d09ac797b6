"""The agent: its requests, its state, and its life from start to shutdown."""

import asyncio
import contextlib
import os
import re
import signal
from collections import deque

import msgspec

from meshctl import files, system, variables, wire
from meshctl.agent.children import Children
from meshctl.agent.election import Succession
from meshctl.agent.execute import execute
from meshctl.agent.probes import Probes
from meshctl.agent.processes import Processes
from meshctl.agent.relay import Relay
from meshctl.config.spec import Plan
from meshctl.errors import SupervisionError
from meshctl.rdma.host import addresses, gpus
from meshctl.rdma.host.watch import PortWatch
from meshctl.remote import protocol
from meshctl.store import runfolder
from meshctl.store.runfolder import RunFolder

_WATCH_SECONDS = 5


class Agent:
    def __init__(
        self, folder: RunFolder, plan: Plan, job: str, host: str, children: Children
    ) -> None:
        self._folder, self._plan, self._job, self._host = folder, plan, job, host
        self._children = children
        self._local = plan.config.allocator == "local"
        self._clock = system.AwakeClock()
        timeout = plan.config.recovery.host_timeout
        self._processes = Processes(
            children, folder.logs, self._clock, self._changed, loopback=self._local
        )
        self._succession = Succession(folder, host, timeout, self._clock, children)
        self._probes = Probes(children, folder.key, timeout)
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
        files.replace(announcement, msgspec.json.encode(self._info))
        async with asyncio.TaskGroup() as group:
            duties = [group.create_task(c) for c in (self._succession.run(self), self._watch())]
            await self._leaving.wait()
            for duty in duties:
                duty.cancel()
        grace = self._plan.config.recovery.checkpoint_time if self._draining else 2
        await self._processes.stop([""], grace)
        await self._succession.outlive_own(20)
        server.close()

    def drain(self) -> None:
        """The scheduler is taking the host back. Workers get time to save."""
        self._draining = not self._leaving.is_set() or self._draining
        self._changed()
        self.shut_down()

    def shut_down(self) -> None:
        self._leaving.set()

    def isolate(self) -> None:
        self._relay.aim(None)

    async def stand_down(self) -> None:
        await self._processes.stop([""], 0)

    def _interfaces(self) -> list[addresses.Interface]:
        if self._local:
            return [addresses.LOOPBACK]
        found = addresses.ranked(addresses.interfaces())
        return addresses.ranked(found, addresses.own_name_resolves_to()) if found[1:] else found

    def _handlers(self) -> wire.Handlers:
        processes = self._processes
        return {
            **self._probes.handlers(),
            protocol.Hello: lambda _: msgspec.structs.replace(self._info, draining=self._draining),
            protocol.Orders: self._obey,
            protocol.Poll: self._poll,
            protocol.HearsSupervisor: lambda _: self._succession.hears(),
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

    def _obey(self, orders: protocol.Orders) -> int:
        self._succession.admit(orders.epoch)
        self._succession.rank = orders.rank
        self._relay.aim(orders.lighthouse)
        self._lighthouse = orders.lighthouse
        if orders.watch != self._watched:
            self._watched = orders.watch
            self._look_at_ports.set()
        return self._relay_port

    async def _poll(self, request: protocol.Poll) -> protocol.HostState:
        self._succession.admit(request.epoch)
        if request.epoch:
            self._relay.aim(self._lighthouse)
        if request.revision == self._revision:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._news.wait(), request.wait)
        states, changes = self._processes.states(), list(self._port_changes)
        return protocol.HostState(self._revision, states, changes, self._draining, self._relay.used)

    def _spawn(self, request: protocol.Spawn) -> asyncio.Future[int]:
        self._succession.admit(request.epoch)
        if self._leaving.is_set():
            raise SupervisionError(f"{self._host} is shutting down")
        return self._processes.spawn(request.spec, wire.Connection.caller())

    async def _stop(self, request: protocol.Stop) -> None:
        self._succession.admit(request.epoch)
        await self._processes.stop(request.prefixes, request.grace)

    def _shutdown(self, request: protocol.Shutdown) -> None:
        self._succession.admit(request.epoch)
        if request.crash:
            asyncio.get_running_loop().call_later(0.05, os.kill, os.getpid(), signal.SIGKILL)
        else:
            self.shut_down()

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


def main() -> int:
    folder, host = runfolder.current(), os.environ[variables.HOST]
    if folder.ended.exists():
        return 0
    plan = folder.plan()
    os.environ[variables.RDMA_MODE] = plan.config.rdma.mode
    if plan.config.allocator == "local":
        # A supervisor here may start further hosts, which must divide the same GPUs.
        granted = os.environ.setdefault(variables.GPUS, ",".join(gpus.granted()))
        if granted:
            share = gpus.share_of(granted.split(","), int(re.sub(r"\D", "", host)), plan.hosts)
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share)
    asyncio.new_event_loop().run_until_complete(
        _serve(folder, plan, os.environ[variables.JOB], host)
    )
    os._exit(0)  # a thread may be stuck on a dead file system, and the keeper cleans up anyway
