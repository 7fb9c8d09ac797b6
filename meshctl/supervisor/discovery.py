"""Finding the agents that announce themselves in the run folder, and an address for each."""

import asyncio
import contextlib
import time
from collections.abc import Callable

import msgspec

from meshctl import files, text, wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.host.addresses import Interface
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.store import events as ev
from meshctl.store import state
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.heartbeats import Roster

_REACH_SECONDS = 3


class Adoption:
    """`on_doubt` is called when an agent comes from a job that is not yet known to run."""

    def __init__(self, ledger: Ledger, roster: Roster, on_doubt: Callable[[], None]) -> None:
        self._ledger, self._roster, self._on_doubt = ledger, roster, on_doubt
        self._timeout = ledger.config.recovery.host_timeout
        self._adopting: set[str] = set()
        self._retry_at: dict[str, float] = {}
        self._own_ip: str | None = None

    async def watch(self) -> None:
        ledger, began = self._ledger, self._ledger.clock()
        while True:
            records = ledger.state.hosts.values()
            awaited = [h for h in records if h.health == "starting" or self._may_return(h)]
            queued = {j.id for j in ledger.state.jobs.values() if j.live and j.phase == "pending"}
            if awaited or queued:
                announced = set(await asyncio.to_thread(files.names, ledger.folder.hosts))
                if any(name.partition(".")[0] in queued for name in announced):
                    self._on_doubt()
                for record in awaited:
                    self._look_for(record, announced)
            if not any(host.health == "starting" for host in awaited):
                began = ledger.clock()
                await asyncio.sleep(0.25)
            else:
                await asyncio.sleep(min(1, 0.02 + (ledger.clock() - began) / 50))

    def _may_return(self, record: state.Host) -> bool:
        return record.health == "lost" and self._ledger.state.jobs[record.job].live

    def _look_for(self, record: state.Host, announced: set[str]) -> None:
        ledger, name = self._ledger, record.name
        if name in self._adopting or name in self._roster.links:
            return
        stem, patience = f"{record.job}.{name}", ledger.config.recovery.start_timeout
        if record.health == "starting":
            started = ledger.state.jobs[record.job].started_at or 0
            log = files.tail(ledger.folder.agent_log(name)) if f"{stem}.exit" in announced else None
            if log is not None:
                last = log.rpartition("\n")[2] or "see the job's output"
                ledger.record(
                    ev.HostLost(name, f"its agent could not start: {last}\n{log}".strip())
                )
            elif time.time() - started > patience:
                problem = "cannot be reached" if f"{stem}.json" in announced else "did not start"
                ledger.record(
                    ev.HostLost(name, f"its agent {problem} in {text.duration(patience)}")
                )
        if f"{stem}.json" in announced and ledger.clock() >= self._retry_at.get(name, 0):
            self._adopting.add(name)
            ledger.run(self._adopt(record))

    async def _adopt(self, record: state.Host) -> None:
        ledger, name = self._ledger, record.name
        host = None
        try:
            announcement = ledger.folder.agent_file(record.job, name).read_bytes()
            info = msgspec.json.decode(announcement, type=protocol.AgentInfo)
            if (interface := await self._reachable(info)) is None:
                return
            address = wire.Address(interface.ip, info.port)
            host = RemoteHost(name, address, ledger.folder, self._timeout, epoch=ledger.epoch)
            hello = await host.call(protocol.Hello())
            if hello.host != name or hello.draining:
                raise SupervisionError("not the agent that was announced")
            if name != ledger.host:
                self._own_ip = self._own_ip or (await host.connection()).local_address
            if record.health == "lost":  # whatever it still runs has been replaced
                await host.call(protocol.Stop([""], 0, ledger.epoch))
            busy = any(r.live and name in r.hosts for r in ledger.state.replicas)
            if (
                ledger.state.hosts.get(name) is record
                and ledger.state.jobs[record.job].live
                and not busy
            ):
                joined = interface.ip, info.port, interface.name, info.pid, info.gpus
                ledger.record(ev.HostJoined(name, *joined))
                host.interface, host.gpus = interface.name, info.gpus
                self._roster.link(record, host)
                host = None
        except (MeshError, OSError):
            self._retry_at[name] = ledger.clock() + 1
        finally:
            self._adopting.discard(name)
            if host:
                host.abandon("it was not adopted")

    async def _reachable(self, info: protocol.AgentInfo) -> Interface | None:
        """The host's best address that answers, or None if it is too early to tell."""
        choices = info.interfaces
        if len(choices) == 1:
            return choices[0]
        if info.host == self._ledger.host:
            # Every address of our own answers us. The one that reaches the others is the one.
            hosts = self._ledger.state.hosts.values()
            if not self._own_ip and any(
                h.health == "starting" and h.name != info.host for h in hosts
            ):
                return None
            return next((choice for choice in choices if choice.ip == self._own_ip), choices[0])
        for choice in choices:
            with contextlib.suppress(OSError):
                dialling = asyncio.open_connection(choice.ip, info.port)
                (await asyncio.wait_for(dialling, _REACH_SECONDS))[1].transport.abort()
                return choice
        raise SupervisionError(f"no address of {info.host} answers")
