"""The supervisor's connections to its members, which feed the `Roster` and carry out its word."""

import asyncio
import logging
import math
import subprocess
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from meshctl import future, wire
from meshctl.errors import SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.turnstile import SingleFile
from meshctl.remote.witnesses import FRESH, POLL
from meshctl.store import events as ev
from meshctl.store.records import Host
from meshctl.supervisor import alarms, sections
from meshctl.supervisor.context import Context
from meshctl.supervisor.member import Member
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.policy.roster import Dismissal, Gone, Roster

log = logging.getLogger(__name__)

# Shares of host_timeout
_HASTY_POLL = POLL / 4  # between two heartbeats while we are out of touch, to be back in it soon
_IDLE_PING = POLL / 2  # between two looks at whether the scheduler must be pinged


class Heartbeats:
    """`on_join` is told of each new member, and `on_doubt` when the scheduler may know more."""

    def __init__(
        self, context: Context, on_join: Callable[[Member], None], on_doubt: Callable[[], None]
    ) -> None:
        self._context, self._on_join, self._on_doubt = context, on_join, on_doubt
        self._timeout = context.config.recovery.host_timeout
        self.roster = Roster(context.state, context.witnesses, context.host)
        self.members: dict[str, Member] = {}
        self._sections: list[sections.MemberSection] = []
        self._nudging, self._dialling = SingleFile(), SingleFile()
        self._basis: object = None  # what the last configurations were made from, to tell a change
        self._places: dict[str, int] = {}
        self._offences = alarms.Offences(context)
        self._last_loss = 0, 0  # the `_mark` at which the quorum last lost a member
        self._needed_on_disk = 0  # up to the last loss that no majority has witnessed

    def host(self, name: str) -> RemoteHost:
        if name not in self.members:
            raise SupervisionError(f"{name} is lost")
        host = self.members[name].host
        if record := self._context.state.hosts.get(name):
            host.settings = record.settings
        return host

    def is_overdue(self, name: str) -> bool:
        return name not in self.members or name in self.roster.overdue

    def voter_addresses(self) -> dict[str, wire.Address]:
        return {name: self.members[name].host.address for name in self.roster.voters.names}

    async def stored(self) -> None:
        """Wait until all that has been recorded is on the disk, or with most voters."""
        mark = self._mark()
        await self._context.bell.until(lambda: self._is_stored(mark))

    def has_unstored_loss(self) -> bool:
        """Whether a successor could take a host that we have given up for a member."""
        on_disk = self._context.journal.has_written(self._needed_on_disk)
        return not (on_disk and self._is_stored(self._last_loss))

    def note_loss(self) -> None:
        """The quorum is not to go on without anybody until all that is recorded has been stored."""
        self._last_loss = self._mark()

    def _mark(self) -> tuple[int, int]:
        """The end of the journal: in events of our own, and in lines of the voters' copy."""
        return self._context.journal.seq, len(self._context.backup)

    def _is_stored(self, mark: tuple[int, int]) -> bool:
        seq, lines = mark
        held = [self.members[name].backed_up >= lines for name in self.roster.voters.names]
        return self._context.journal.has_written(seq) or sum(held) > len(held) / 2

    def resume(self, voters: Sequence[str], silent_host: str, silence: float) -> None:
        context = self._context
        self.roster.resume(voters, silent_host, silence, time.monotonic())
        for name in self.roster.members:
            record = context.state.hosts[name]
            self._connect(RemoteHost.of(record, context.folder, self._timeout, context.epoch))
        for record in context.state.hosts.values():  # the last supervisor may have died with one
            if record.loss == "agent-gone":
                context.spawn(alarms.read_last_words(context, record.job, record.name))

    def add(self, record: Host, host: RemoteHost) -> None:
        self.roster.add(record.name, time.monotonic())
        self._connect(host)

    def _connect(self, host: RemoteHost) -> None:
        view = self.roster.members[host.name]
        member = Member(self._context, host, view, self._next_poll, self._dialling)
        self.members[host.name] = member
        if len(self.members) > sections.SIZE:
            self._section_with_room().members[host.name] = member
            member.in_section = True
        self._on_join(member)
        self._context.changed.set()

    def _section_with_room(self) -> sections.MemberSection:
        for section in reversed(self._sections):
            if len(section.members) < sections.SIZE:
                return section
        section = sections.MemberSection(self._context, self._grant, self._nudging)
        self._sections.append(section)
        self._context.spawn(section.keep())
        return section

    def _dismiss(self, name: str, reason: str) -> None:
        self.members.pop(name).drop(reason)
        for section in self._sections:
            section.members.pop(name, None)

    def review(self, replicas: Sequence[ReplicaView], gone: Gone) -> None:
        """Give up the members that are lost, and have the history remember the unfit."""
        context, now = self._context, time.monotonic()
        self._offences.review()
        for outcome in self.roster.review(replicas, gone, now):
            match outcome:
                case Dismissal():
                    self._dismiss(outcome.host, outcome.reason)
                    continue
                case ev.HostLost():
                    since = round(time.time() - (now - outcome.since), 3)
                    context.record(replace(outcome, since=since))
                    if outcome.kind == "agent-gone":
                        job = context.state.hosts[outcome.host].job
                        context.spawn(alarms.read_last_words(context, job, outcome.host))
                    if outcome.kind == "silent":
                        self.note_loss()
                        if not self.roster.mandate.has_majority:
                            self._needed_on_disk = context.journal.seq
                case _:
                    context.record(outcome)
            self._on_doubt()

    def configure(
        self,
        membership: tuple[str, protocol.QuorumMembership] | None,
        lost_replicas: Sequence[str] = (),
    ) -> None:
        """Keep each member's heartbeat going and its configuration current."""
        context, state, now = self._context, self._context.state, time.monotonic()
        lighthouse, lighthouse_host = None, None
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            lighthouse_host = state.lighthouse.host
            agent = state.hosts[lighthouse_host].agent
            lighthouse = wire.Address(agent.address, state.lighthouse.port) if agent else None
        voters, lost = self.voter_addresses(), self.roster.given_up()
        ping, due = context.allocator.ping_command(), self.members
        # In a large run, most steps have nothing new for most members.
        basis = len(context.backup), len(self.members), list(voters.items()), list(lost_replicas)
        if basis == self._basis:
            special = {*voters, lighthouse_host, *self.roster.overdue}
            due = {n: m for n, m in due.items() if n in special or not m.view.is_configured}
        else:
            self._basis, self._places = basis, self.roster.places()
        for name, member in due.items():
            record, is_voter = state.hosts.get(name), name in voters
            wanted = protocol.Configure(
                context.epoch,
                self._places[name],
                lighthouse,
                record.settings.ports if record else [],
                context.host,
                voters,
                lost if is_voter else [],
                ping,
                membership if name == lighthouse_host else None,
                state.supervisor_address,
                is_voter and self.roster.some_are_missing,
                list(lost_replicas),
            )
            member.tend(wanted, now, is_voter=is_voter)

    async def keep_pinging(self) -> None:
        """Ask the scheduler whether it hears us, for as long as the mandate may rest on that."""
        witnesses, command = self._context.witnesses, self._context.allocator.ping_command()
        while True:
            began = time.monotonic()
            needed = self.roster.needs_scheduler(began)
            if needed:
                if await future.in_thread(_succeeds, command, FRESH * self._timeout):
                    witnesses.scheduler_answered(began)
                else:
                    witnesses.scheduler_failed(time.monotonic())
            share = POLL if needed else _IDLE_PING
            await asyncio.sleep(began + share * self._timeout - time.monotonic())

    def _next_poll(self, member: Member) -> protocol.Poll:
        roster, name, now = self.roster, member.host.name, time.monotonic()
        is_voter = name in roster.voters.names
        if is_voter:  # only a voter's answer can change the mandate
            roster.renew_mandate(now)
        is_collected = member.in_section and member.direct_at > -math.inf
        if is_collected and not is_voter:
            wait = sections.wait_for_news(self._timeout)
        elif roster.mandate.in_touch:
            wait = POLL * self._timeout
        else:
            wait = _HASTY_POLL * self._timeout
        return protocol.Poll(
            self._context.epoch,
            member.seen.revision if member.seen else -1,
            wait,
            self._grant(member),
            show_on_disk=roster.must_show_on_disk(name, now),
        )

    def _grant(self, member: Member) -> float | None:
        """When we were last in touch, on the member's own clock. Its lease runs from then."""
        roster, seen = self.roster, member.seen
        if seen is None or seen.clock is None or member.host.name in roster.to_fence:
            return None
        # Its clock read `seen.clock` no later than ours read `seen_at`.
        before = max(0, member.seen_at - roster.mandate.in_touch_at)
        return seen.clock - before if before < math.inf else None


def _succeeds(command: list[str], timeout: float) -> bool:
    with tolerate(log, "reach the scheduler", subprocess.SubprocessError, OSError):
        if command:
            subprocess.run(command, cwd="/", capture_output=True, timeout=timeout, check=True)
        return True
    return False
