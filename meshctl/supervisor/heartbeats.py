"""The supervisor's members: who votes, who holds a lease, and who is given up."""

import asyncio
import dataclasses
import logging
import math
import subprocess
import time
from collections.abc import Callable, Collection, Sequence

from msgspec.structs import replace

from meshctl import future, hostlist, wire
from meshctl.errors import SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.witnesses import FRESH, POLL
from meshctl.store import events as ev
from meshctl.store.records import Host
from meshctl.supervisor.context import Context
from meshctl.supervisor.member import Member
from meshctl.supervisor.policy import copies, liveness
from meshctl.supervisor.policy.copies import ReplicaView

log = logging.getLogger(__name__)

_STORED_SECONDS = 0.002
_MISSED_REWRITE = 2 * POLL  # of host_timeout


class Heartbeats:
    """`on_join` is told of each new member, and `on_doubt` when the scheduler may know more."""

    def __init__(
        self, context: Context, on_join: Callable[[Member], None], on_doubt: Callable[[], None]
    ) -> None:
        self._context, self._on_join, self._on_doubt = context, on_join, on_doubt
        self._timeout = context.config.recovery.host_timeout
        self.members: dict[str, Member] = {}
        self.mandate = liveness.Mandate()
        self._voters: list[str] = []
        self._new_voter: str | None = None
        self._some_are_missing = False
        self._needed_on_disk = 0
        self._overdue: set[str] = set()
        self._awaited: set[str] = set()  # silent for long enough to be lost, but kept
        self._to_fence: set[str] = set()
        self._resumed_at = -math.inf
        self._inherited = "", 0.0  # the last supervisor's host, and how long it has been silent

    def host(self, name: str) -> RemoteHost:
        if name not in self.members:
            raise SupervisionError(f"{name} is lost")
        host = self.members[name].host
        if record := self._context.state.hosts.get(name):
            host.settings = record.settings
        return host

    def is_overdue(self, name: str) -> bool:
        return name not in self.members or name in self._overdue

    def has_met_everyone(self) -> bool:
        """Whether no member can be running workers that we know nothing of."""
        leases_are_over = time.monotonic() - self._resumed_at > self._timeout
        return leases_are_over or all(member.is_met for member in self.members.values())

    async def stored(self) -> None:
        """Wait until all that has been recorded is on the disk, or with most voters."""
        context = self._context
        seq, lines = context.journal.seq, len(context.backup)
        while not context.journal.has_written(seq):
            if (
                sum(self.members[name].backed_up >= lines for name in self._voters)
                > len(self._voters) / 2
            ):
                return
            await asyncio.sleep(_STORED_SECONDS)

    def owes_the_disk(self) -> bool:
        """Whether a loss that no majority has witnessed is yet to be written."""
        return not self._context.journal.has_written(self._needed_on_disk)

    def should_yield(self) -> bool:
        views = [member.view for member in self.members.values()] if self._awaited else []
        return liveness.should_yield(views, self.mandate, time.monotonic())

    # For the epoch's file

    def overdue(self) -> list[str]:
        return list(self._overdue)

    def voter_addresses(self) -> dict[str, wire.Address]:
        return {name: self.members[name].host.address for name in self._voters}

    def given_up(self) -> list[str]:
        hosts = self._context.state.hosts.values()
        return [h.name for h in hosts if h.health == "lost" and h.name not in self.members]

    def to_fence(self) -> list[str]:
        return sorted(self._to_fence)

    def fenced(self, names: Collection[str]) -> None:
        """The disk now tells these hosts to give up their leases."""
        for name in self._to_fence.intersection(names, self.members):
            view = self.members[name].view
            view.fenced_at = view.fenced_at or time.monotonic()

    # Joining and leaving

    def resume(self, voters: Sequence[str], silent_host: str, silence: float) -> None:
        """Take over the members of an earlier supervisor, whose own host may have gone silent."""
        now = time.monotonic()
        for record in self._context.state.hosts.values():
            if record.agent and record.health != "lost":
                self._resumed_at = now
                self.add(record)
        self._voters = [name for name in voters if name in self.members] or list(self.members)[:1]
        if silent_host in self.members:
            # The election has watched it for that long, with the same witnesses.
            self._inherited = silent_host, min(silence, liveness.INHERITED_SILENCE * self._timeout)
            self.members[silent_host].view.heard_at -= self._inherited[1]

    def add(self, record: Host, host: RemoteHost | None = None) -> None:
        context = self._context
        host = host or RemoteHost.of(record, context.folder, self._timeout, context.epoch)
        self.members[record.name] = member = Member(context, host, record.job, self._next_poll)
        self._on_join(member)
        context.changed.set()

    def review(self, replicas: Sequence[ReplicaView], dropped: Collection[str]) -> None:
        """Give up the members that are lost. `dropped` are those that left their jobs."""
        state, now = self._context.state, time.monotonic()
        self._overdue = {name for name, member in self.members.items() if member.is_overdue(now)}
        self._some_are_missing = bool(self._overdue) or self._may_have_outsiders(dropped)
        self._renew_mandate(now)
        busy = {name for replica in state.replicas if replica.live for name in replica.hosts}
        last_copies = copies.last_copies(replicas, self._overdue)
        views = {name: self.members[name].view for name in self._overdue}
        for name in self._voters if views else ():
            voter = self.members[name]
            liveness.note_vouches(views, voter.seen.vouched if voter.seen else {}, voter.seen_at)
        for name, view in views.items():
            view.on_disk_at = self._context.witnesses.changed_at.get(name, -math.inf)
            view.has_last_copy = name in last_copies
            view.dropped = name in dropped or not self._is_current(self.members[name])
        was_awaited, self._awaited, self._to_fence = self._awaited, set(), set()
        for name, member in list(self.members.items()):
            member.view.has_workers = name in busy
            self._judge(member, now)
        if newly := self._awaited - was_awaited:
            self._explain_wait(newly)
        self._choose_voters(now)

    def configure(self, membership: tuple[str, protocol.QuorumMembership] | None) -> None:
        """Keep each member's heartbeat going and its configuration current."""
        context, state, now = self._context, self._context.state, time.monotonic()
        lighthouse, lighthouse_host = None, None
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            lighthouse_host = state.lighthouse.host
            agent = state.hosts[lighthouse_host].agent
            lighthouse = wire.Address(agent.address, state.lighthouse.port) if agent else None
        voters, lost, ping = (
            self.voter_addresses(),
            self.given_up(),
            context.allocator.ping_command(),
        )
        for index, (name, member) in enumerate(self.members.items()):
            record, is_voter = state.hosts.get(name), name in voters
            # Voters come first. The others' places are rounded, so that a loss changes few.
            place = self._voters.index(name) if is_voter else len(voters) + 2 ** index.bit_length()
            wanted = protocol.Configure(
                context.epoch,
                place,
                lighthouse,
                record.settings.ports if record else [],
                context.host,
                voters,
                lost if is_voter else [],
                ping,
                membership if name == lighthouse_host else None,
            )
            member.tend(wanted, now, is_voter=is_voter)

    async def keep_pinging(self) -> None:
        """Ask the scheduler whether it hears us, for as long as the mandate may rest on that."""
        witnesses, command = self._context.witnesses, self._context.allocator.ping_command()
        while True:
            began = time.monotonic()
            needed = bool(self._overdue) or (self._some_are_missing and self._lacks_disk())
            if needed:
                if await future.in_thread(_succeeds, command, FRESH * self._timeout):
                    witnesses.scheduler_answered(began)
                else:
                    witnesses.scheduler_failed(time.monotonic())
            share = POLL if needed else POLL / 2
            await asyncio.sleep(began + share * self._timeout - time.monotonic())

    def _renew_mandate(self, now: float) -> None:
        voters = [self.members[name] for name in self._voters]
        # Half of the old voters can miss most of the new, so a new one counts once all know of it.
        if all(self._new_voter in voter.known_voters for voter in voters):
            self._new_voter = None
        answered = [
            -math.inf if voter.host.name == self._new_voter else voter.answered_poll_at
            for voter in voters
        ]
        self.mandate = liveness.mandate(
            self.mandate, self._context.witnesses, answered, now, missing=self._some_are_missing
        )

    def _may_have_outsiders(self, dropped: Collection[str]) -> bool:
        """Whether an agent that is no member may be running."""
        state = self._context.state
        for host in state.hosts.values():
            is_out = host.health == "starting" or (host.health, host.loss) == ("lost", "silent")
            if is_out and state.jobs[host.job].live and host.name not in dropped:
                return True
        return any(job.live and job.phase == "pending" for job in state.jobs.values())

    def _lacks_disk(self) -> bool:
        return time.monotonic() - self._context.witnesses.disk_at > _MISSED_REWRITE * self._timeout

    def _next_poll(self, member: Member) -> protocol.Poll:
        seen, now = member.seen, time.monotonic()
        self._renew_mandate(now)
        granted = None
        if seen and seen.clock is not None and member.host.name not in self._to_fence:
            # Its clock read `seen.clock` no later than ours read `seen_at`.
            before = max(0, member.seen_at - self.mandate.in_touch_at)
            granted = seen.clock - before if before < math.inf else None
        in_haste = not self.mandate.in_touch  # to be in touch again soon
        return protocol.Poll(
            self._context.epoch,
            seen.revision if seen else -1,
            self._timeout * POLL / (4 if in_haste else 1),
            granted,
            show_on_disk=member.host.name in self._voters
            and (bool(self._overdue) or self._lacks_disk()),
        )

    def _judge(self, member: Member, now: float) -> None:
        name, view = member.host.name, member.view
        record, is_current = self._context.state.hosts.get(name), self._is_current(member)
        view.draining = is_current and member.seen is not None and member.seen.draining
        verdict = liveness.decide(view, self._mandate_over(member), now)
        if isinstance(verdict, ev.HostLost):
            if is_current:
                since = round(time.time() - (now - verdict.since), 3)
                self._context.record(replace(verdict, since=since))
                self._on_doubt()
                if verdict.kind == "silent" and self.mandate.majority_since == math.inf:
                    self._needed_on_disk = self._context.journal.seq
            if not view.draining:  # a host that is being reclaimed stops its workers first
                self._drop(member, verdict.reason)
        elif (
            not (is_current or view.has_workers or name in self._overdue) and self.mandate.in_touch
        ):
            self._drop(member, record.reason if record else "its job was released")
        elif verdict != "keep":
            self._awaited.add(name)
            if verdict == "fence":
                self._to_fence.add(name)

    def _mandate_over(self, member: Member) -> liveness.Mandate:
        """The majority that elected us has been watching the last supervisor's host already."""
        host, silence = self._inherited
        if member.host.name != host or member.seen or member.view.has_last_copy:
            return self.mandate
        since = self.mandate.majority_since
        return dataclasses.replace(self.mandate, majority_since=since - silence)

    def _explain_wait(self, names: set[str]) -> None:
        self._on_doubt()
        if not self.mandate.may_act:
            why = f"the supervisor on {self._context.host} may be the one that is cut off"
        elif any(self.members[name].view.has_last_copy for name in names):
            why = "no other host has the model's state"
        else:
            why = "it may be alive"
        self._context.record(
            ev.Notice(f"{hostlist.fold(names)} is silent, but is kept for now: {why}")
        )

    def _choose_voters(self, now: float) -> None:
        witnesses = self._context.witnesses
        voters = [self.members[name] for name in self._voters]
        settled = all(
            v.is_configured and witnesses.is_fresh(v.answered_poll_at, now) for v in voters
        )
        usable = [
            name
            for name, member in self.members.items()
            if name in self._voters
            or (self._is_current(member) and witnesses.is_fresh(member.answered_poll_at, now))
        ]
        old = self._voters
        self._voters = liveness.choose_voters(old, usable, may_add=settled and not self._new_voter)
        if old and self._voters[-1] not in old:
            self._new_voter = self._voters[-1]
        self._renew_mandate(now)

    def _is_current(self, member: Member) -> bool:
        record = self._context.state.hosts.get(member.host.name)
        return bool(record and record.job == member.job and record.health != "lost")

    def _drop(self, member: Member, reason: str) -> None:
        name = member.host.name
        del self.members[name]
        self._voters = [voter for voter in self._voters if voter != name]
        self._overdue.discard(name)
        if self._new_voter == name:
            self._new_voter = None
        member.drop(reason)


def _succeeds(command: list[str], timeout: float) -> bool:
    with tolerate(log, "reach the scheduler", subprocess.SubprocessError, OSError):
        if command:
            subprocess.run(command, cwd="/", capture_output=True, timeout=timeout, check=True)
        return True
    return False
