"""The supervisor's hosts: finding their agents, keeping heartbeats, and giving them up."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from meshctl import files, protocol, state, text, wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.journal import events as ev
from meshctl.mesh.host import Host
from meshctl.rdma.addresses import Interface
from meshctl.train.ledger import Ledger

_WITNESSES = 6
_REACH_SECONDS = 3


@dataclass
class Link:
    host: Host
    job: str
    heard_at: float
    orders: protocol.Orders
    seen: protocol.HostState | None = None
    relay_port: int = 0
    port_changes: int = 0
    tasks: list[asyncio.Task[None]] = field(default_factory=list)


class Roster:
    """`on_join` is told of each new link, and `on_doubt` when SLURM may know more than we do."""

    def __init__(
        self, ledger: Ledger, on_join: Callable[[Link], None], on_doubt: Callable[[], None]
    ) -> None:
        self._ledger, self._on_join, self._on_doubt = ledger, on_join, on_doubt
        self._timeout = ledger.config.recovery.host_timeout
        self.links: dict[str, Link] = {}
        self._adopting: set[str] = set()
        self._retry_at: dict[str, float] = {}
        self._own_ip: str | None = None

    def host(self, name: str) -> Host:
        if name not in self.links:
            raise SupervisionError(f"{name} is lost")
        host = self.links[name].host
        if record := self._ledger.state.hosts.get(name):
            host.clearance = record.clearance
        return host

    def silence(self, name: str) -> float:
        return self._ledger.clock() - self.links[name].heard_at

    def is_overdue(self, name: str) -> bool:
        return name not in self.links or self.silence(name) > self._timeout / 4

    def witnesses(self) -> dict[str, wire.Address]:
        """A few hosts from all over the run, whom an agent can ask whether they hear us."""
        hosts = self._ledger.state.hosts
        names = [n for n in self.links if n != self._ledger.host and n in hosts and hosts[n].usable]
        chosen = names[:: max(1, len(names) // _WITNESSES)][:_WITNESSES]
        return {name: self.links[name].host.address for name in chosen}

    def resume(self, silent_host: str, silence: float) -> None:
        """Take over the hosts of an earlier supervisor, whose own has been silent for a while."""
        ledger = self._ledger
        for record in ledger.state.hosts.values():
            if record.agent and record.health != "lost":
                link = self._link(record)
                # Not all of it, so that a host that is alive has time to say so.
                link.heard_at -= min(silence, self._timeout * 0.8) * (record.name == silent_host)

    async def watch(self) -> None:
        """Adopt agents as they announce themselves."""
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

    def sweep(self) -> None:
        """Give up the hosts that have been silent too long, and keep the others' orders current."""
        run = self._ledger.state
        busy = {name for replica in run.replicas if replica.live for name in replica.hosts}
        for rank, (name, link) in enumerate(list(self.links.items())):
            record = run.hosts.get(name)
            if self.silence(name) > self._timeout:
                self._lose(link, f"silent for {text.duration(self._timeout)}")
            elif record is None or record.job != link.job or record.health == "lost":
                if name not in busy:  # a host that SLURM is taking back stops its workers first
                    self._drop(link, record.reason if record else "its job was released")
            elif (orders := self._orders(record, rank)) != link.orders:
                link.orders = orders
                self._ledger.run(self._give_orders(link))

    def _orders(self, record: state.Host, place: int) -> protocol.Orders:
        run, lighthouse = self._ledger.state, None
        if isinstance(run.lighthouse, ev.LighthouseStarted):
            agent = run.hosts[run.lighthouse.host].agent
            lighthouse = wire.Address(agent.address, run.lighthouse.port) if agent else None
        # Rounded, so that one host's loss changes few orders.
        rank = (1 << place.bit_length()) - 1
        return protocol.Orders(self._ledger.epoch, rank, lighthouse, record.clearance.ports)

    async def _give_orders(self, link: Link) -> None:
        with contextlib.suppress(MeshError):  # the heartbeat repeats them when it reconnects
            link.relay_port = await link.host.call(link.orders)

    def _may_return(self, record: state.Host) -> bool:
        return record.health == "lost" and self._ledger.state.jobs[record.job].live

    def _look_for(self, record: state.Host, announced: set[str]) -> None:
        ledger, name = self._ledger, record.name
        if name in self._adopting or name in self.links:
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
            host = Host(name, address, ledger.folder, self._timeout, epoch=ledger.epoch)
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
                self._link(record, host)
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

    def _link(self, record: state.Host, host: Host | None = None) -> Link:
        ledger = self._ledger
        host = host or Host.of(record, ledger.folder, self._timeout, ledger.epoch)
        self.links[record.name] = link = Link(
            host, record.job, ledger.clock(), self._orders(record, len(self.links))
        )
        link.tasks.append(ledger.run(self._heartbeat(link)))
        self._on_join(link)
        return link

    async def _heartbeat(self, link: Link) -> None:
        ledger, host = self._ledger, link.host
        while True:
            try:
                await self._give_orders(link)
                while True:
                    revision = link.seen.revision if link.seen else -1
                    poll = protocol.Poll(ledger.epoch, revision, self._timeout / 10)
                    self.hear(link, await host.call(poll, None))
            except wire.RefusedError:
                return self._lose(link, "its agent is gone")
            except MeshError:
                ledger.quit_if_replaced()
                await asyncio.sleep(0.05)

    def hear(self, link: Link, seen: protocol.HostState) -> None:
        ledger, name = self._ledger, link.host.name
        if link.seen and seen.revision < link.seen.revision:
            return
        for number, device, message in seen.port_changes:
            if number > link.port_changes and link.seen:
                ledger.record(ev.PortChanged(name, device, message))
            link.port_changes = max(number, link.port_changes)
        if link.seen is None or seen.revision != link.seen.revision:
            ledger.changed.set()
        link.seen, link.heard_at = seen, ledger.clock()
        if seen.draining and self._is_current(link):
            ledger.record(ev.HostLost(name, state.TAKEN_BACK))
            self._on_doubt()

    def _is_current(self, link: Link) -> bool:
        record = self._ledger.state.hosts.get(link.host.name)
        return bool(record and record.job == link.job and record.usable)

    def _lose(self, link: Link, reason: str) -> None:
        if self._is_current(link):
            since = time.time() - self.silence(link.host.name)
            self._ledger.record(ev.HostLost(link.host.name, reason, round(since, 3)))
            self._on_doubt()
        self._drop(link, reason)

    def _drop(self, link: Link, reason: str) -> None:
        del self.links[link.host.name]
        link.host.abandon(reason)
        for task in link.tasks:
            task.cancel()
