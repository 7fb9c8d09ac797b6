"""Keeping heartbeats with the agents that have joined, and giving up those that are lost."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from meshctl import wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.store import events as ev
from meshctl.store.records import Host
from meshctl.supervisor.context import Context
from meshctl.supervisor.policy import liveness

log = logging.getLogger(__name__)

_WITNESSES = 6
_REDIAL_SECONDS = 0.05


@dataclass
class Member:
    """An agent that this supervisor keeps a heartbeat with."""

    host: RemoteHost
    job: str
    heard_at: float
    configured: protocol.Configure
    seen: protocol.HostState | None = None
    refused: bool = False
    problem: str = ""  # with the last attempt to reach it
    relay_port: int = 0
    port_changes: int = 0  # how many have been recorded
    tasks: list[asyncio.Task[None]] = field(default_factory=list)  # that end with its membership


class Heartbeats:
    """`on_join` is told of each new member, and `on_loss` of each one that is lost."""

    def __init__(
        self, context: Context, on_join: Callable[[Member], None], on_loss: Callable[[], None]
    ) -> None:
        self._context, self._on_join, self._on_loss = context, on_join, on_loss
        self._timeout = context.config.recovery.host_timeout
        self.members: dict[str, Member] = {}

    def host(self, name: str) -> RemoteHost:
        if name not in self.members:
            raise SupervisionError(f"{name} is lost")
        host = self.members[name].host
        if record := self._context.state.hosts.get(name):
            host.settings = record.settings
        return host

    def is_overdue(self, name: str) -> bool:
        if name not in self.members:
            return True
        silence = self._context.clock() - self.members[name].heard_at
        return silence > self._timeout * liveness.OVERDUE

    def witnesses(self) -> dict[str, wire.Address]:
        """A few hosts from all over the run, whom an agent can ask whether they hear us."""
        others = [
            member.host
            for name, member in self.members.items()
            if name != self._context.host and self._is_current(member)
        ]
        stride = max(1, len(others) // _WITNESSES)
        return {host.name: host.address for host in others[::stride][:_WITNESSES]}

    def resume(self, silent_host: str, silence: float) -> None:
        """Take over the members of an earlier supervisor, whose own host may have gone silent."""
        for record in self._context.state.hosts.values():
            if record.agent and record.health != "lost":
                member = self.add(record)
                if record.name == silent_host:
                    member.heard_at -= min(silence, self._timeout * liveness.INHERITED_SILENCE)

    def add(self, record: Host, host: RemoteHost | None = None) -> Member:
        context = self._context
        host = host or RemoteHost.of(record, context.folder, self._timeout, context.epoch)
        configured = self._configuration(record, len(self.members))
        self.members[record.name] = member = Member(host, record.job, context.clock(), configured)
        member.tasks.append(context.spawn(self._keep_polling(member)))
        self._on_join(member)
        return member

    def review(self) -> None:
        """Give up the members that are lost, and keep the others' configuration current."""
        state, now = self._context.state, self._context.clock()
        busy = {name for replica in state.replicas if replica.live for name in replica.hosts}
        for index, (name, member) in enumerate(list(self.members.items())):
            record = state.hosts.get(name)
            if lost := self._judge(member, now):
                self._drop(member, lost.reason)
            elif record is None or record.job != member.job or record.health == "lost":
                if name not in busy:  # a host that is being reclaimed stops its workers first
                    self._drop(member, record.reason if record else "its job was released")
            elif member.configured != (wanted := self._configuration(record, index)):
                member.configured = wanted
                self._context.spawn(self._configure(member))

    def hear(self, member: Member, seen: protocol.HostState) -> None:
        context = self._context
        if member.seen and seen.revision < member.seen.revision:
            return
        for number, device, message in seen.port_changes:
            # Those in its first answer were an earlier supervisor's to record.
            if member.seen and number > member.port_changes:
                context.record(ev.PortChanged(member.host.name, device, message))
            member.port_changes = max(number, member.port_changes)
        if member.seen is None or seen.revision != member.seen.revision:
            context.changed.set()
        member.seen, member.heard_at, member.problem = seen, context.clock(), ""

    def _judge(self, member: Member, now: float) -> ev.HostLost | None:
        """Record the member's loss, if it is lost. Returns that if it is out of reach too."""
        is_current = self._is_current(member)
        draining = is_current and member.seen is not None and member.seen.draining
        view = liveness.MemberView(
            member.host.name,
            self._timeout,
            member.heard_at,
            draining,
            member.refused,
            member.problem,
        )
        lost = liveness.decide(view, now)
        if lost and is_current:
            since = round(time.time() - (now - lost.since), 3)
            self._context.record(replace(lost, since=since))
            self._on_loss()
        return None if draining else lost

    def _is_current(self, member: Member) -> bool:
        record = self._context.state.hosts.get(member.host.name)
        return bool(record and record.job == member.job and record.usable)

    def _drop(self, member: Member, reason: str) -> None:
        del self.members[member.host.name]
        member.host.abandon(reason)
        for task in member.tasks:
            task.cancel()

    def _configuration(self, record: Host, index: int) -> protocol.Configure:
        state, lighthouse = self._context.state, None
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            agent = state.hosts[state.lighthouse.host].agent
            lighthouse = wire.Address(agent.address, state.lighthouse.port) if agent else None
        # Rounded up to 0, 1, 3, 7 and so on, so that one host's loss changes few places.
        place = 2 ** index.bit_length() - 1
        return protocol.Configure(self._context.epoch, place, lighthouse, record.settings.ports)

    async def _configure(self, member: Member) -> None:
        # The heartbeat repeats this when it reconnects, and says why it had to.
        with tolerate(log, f"configure {member.host.name}", MeshError, level=logging.DEBUG):
            member.relay_port = await member.host.call(member.configured)

    async def _keep_polling(self, member: Member) -> None:
        context, host = self._context, member.host
        while not member.refused:
            try:
                member.relay_port = await host.call(member.configured)
                while True:
                    revision = member.seen.revision if member.seen else -1
                    poll = protocol.Poll(context.epoch, revision, self._timeout * liveness.POLL)
                    self.hear(member, await host.call(poll, None))
            except MeshError as error:
                log.warning("no heartbeat from %s: %s", host.name, error)
                member.problem, member.refused = str(error), isinstance(error, wire.RefusedError)
                context.changed.set()
                context.quit_if_replaced()
                await asyncio.sleep(_REDIAL_SECONDS)
