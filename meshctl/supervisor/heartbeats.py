"""The supervisor's hosts: keeping heartbeats with their agents, and giving them up."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from meshctl import text, wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.store import events as ev
from meshctl.store import state
from meshctl.supervisor.context import Ledger

_WITNESSES = 6


@dataclass
class Link:
    host: RemoteHost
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

    def host(self, name: str) -> RemoteHost:
        if name not in self.links:
            raise SupervisionError(f"{name} is lost")
        host = self.links[name].host
        if record := self._ledger.state.hosts.get(name):
            host.settings = record.settings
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
                link = self.link(record)
                # Not all of it, so that a host that is alive has time to say so.
                link.heard_at -= min(silence, self._timeout * 0.8) * (record.name == silent_host)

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
        return protocol.Orders(self._ledger.epoch, rank, lighthouse, record.settings.ports)

    async def _give_orders(self, link: Link) -> None:
        with contextlib.suppress(MeshError):  # the heartbeat repeats them when it reconnects
            link.relay_port = await link.host.call(link.orders)

    def link(self, record: state.Host, host: RemoteHost | None = None) -> Link:
        ledger = self._ledger
        host = host or RemoteHost.of(record, ledger.folder, self._timeout, ledger.epoch)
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
