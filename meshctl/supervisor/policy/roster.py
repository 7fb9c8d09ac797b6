"""A supervisor's members as a whole: what it may conclude from them, and whom it gives up. Pure.

`liveness` judges one member. This gathers the evidence for that, and keeps what must be remembered
from one review to the next. The simulation runs it as it is.
"""

import dataclasses
import math
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from meshctl import hostlist
from meshctl.remote.witnesses import DEAF, OVERDUE, POLL, Witnesses
from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor.policy import copies, liveness
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.policy.liveness import Mandate, MemberView
from meshctl.supervisor.policy.voters import Electorate

_MISSED_REWRITE = 2 * POLL  # of host_timeout


class Dismissal(NamedTuple):
    """A host is a member no more."""

    host: str
    reason: str


class Gone(NamedTuple):
    """What the scheduler is known to have ended, beyond what the journal says."""

    hosts: Collection[str]  # taken out of a job that goes on
    jobs: Collection[str]  # cancelled by us


class Roster:
    """`host` is the supervisor's own."""

    def __init__(self, state: State, witnesses: Witnesses, host: str) -> None:
        self._state, self._witnesses, self._host = state, witnesses, host
        self._timeout = witnesses.timeout
        self.members: dict[str, MemberView] = {}
        self.voters = Electorate(self.members)
        self.mandate = Mandate()
        self.overdue: set[str] = set()
        self.to_fence: set[str] = set()
        self._awaited: set[str] = set()  # silent for long enough to be lost, but kept
        self._in_doubt: list[MemberView] = []  # lost, perhaps with steps that we never saw
        self.some_are_missing = False
        self._resumed_at = -math.inf
        self._inherited = "", 0.0  # the last supervisor's host, and how long it has been silent

    def add(self, name: str, now: float) -> MemberView:
        longest_wait = self._state.plan.config.recovery.replace_timeout
        view = MemberView(name, self._timeout, longest_wait, now, self._state.hosts[name].job)
        self.members[name] = view
        return view

    def resume(self, voters: Sequence[str], silent_host: str, silence: float, now: float) -> None:
        """Take over the members of an earlier supervisor, whose own host may have gone silent."""
        for record in self._state.hosts.values():
            if record.agent and not record.is_gone:
                self._resumed_at = now
                self.add(record.name, now)
        still_there = [name for name in voters if name in self.members]
        self.voters = Electorate(self.members, still_there or list(self.members)[:1])
        if silent_host in self.members:
            # The election has watched it for that long, with the same witnesses.
            self._inherited = silent_host, min(silence, liveness.INHERITED_SILENCE * self._timeout)
            self.members[silent_host].heard_at -= self._inherited[1]

    def fenced(self, names: Collection[str], now: float) -> None:
        """The disk now tells these hosts to give up their leases."""
        for name in self.to_fence.intersection(names, self.members):
            view = self.members[name]
            view.fenced_at = view.fenced_at or now

    # Questions

    def given_up(self) -> list[str]:
        hosts = self._state.hosts.values()
        return [h.name for h in hosts if h.is_gone and h.name not in self.members]

    def has_met_everyone(self, now: float) -> bool:
        """Whether no member can be running workers that we know nothing of."""
        leases_are_over = now - self._resumed_at > self._timeout
        return leases_are_over or all(view.is_met for view in self.members.values())

    def reason_to_resign(self, now: float) -> str | None:
        if self._awaited and liveness.should_yield(self.members.values(), self.mandate, now):
            return "the run is split in two, and the other half has the model"
        # Another may have a lower epoch and yet be newer, since the disk does not tell of ours.
        cut_off_for = now - max(self._resumed_at, self.mandate.in_touch_at)
        if self._witnesses.disk_at == -math.inf and cut_off_for > self._timeout:
            return "it was elected without the disk, and is out of touch"
        return None

    def needs_scheduler(self, now: float) -> bool:
        """Whether the mandate may come to rest on the scheduler's answering."""
        return bool(self.overdue) or (self.some_are_missing and self._lacks_disk(now))

    def must_show_on_disk(self, name: str, now: float) -> bool:
        """Whether it is to beat on the disk, lest hosts that we cannot reach take it for dead."""
        return name in self.voters.names and (bool(self.overdue) or self._lacks_disk(now))

    def places(self) -> dict[str, int]:
        """Each member's place in the line of candidates for supervisor, with the voters first.

        The others' are rounded up to powers of two, so that few must be told again after a loss.
        """
        first = self.voters.names
        rest = {name: len(first) + 2 ** i.bit_length() for i, name in enumerate(self.members)}
        return rest | {name: place for place, name in enumerate(first)}

    def _lacks_disk(self, now: float) -> bool:
        return now - self._witnesses.disk_at > _MISSED_REWRITE * self._timeout

    # Reviewing

    def renew_mandate(self, now: float) -> None:
        answered_at, missing = self.voters.answered_at(), self.some_are_missing
        silent = self.overdue | {
            name
            for name in self.voters.names
            if not self._witnesses.is_fresh(self.members[name].answered_poll_at, now)
        }
        self.mandate = liveness.mandate(
            self.mandate, self._witnesses, answered_at, now, missing=missing, silent=silent
        )

    def review(
        self, replicas: Sequence[ReplicaView], gone: Gone, now: float
    ) -> Iterator[ev.Event | Dismissal]:
        """Each event is to be recorded before the next is taken."""
        due = now - OVERDUE * self._timeout
        self.overdue = {name for name, view in self.members.items() if view.heard_at < due}
        self.some_are_missing = bool(self.overdue) or self._may_have_outsiders(gone)
        self.renew_mandate(now)
        self._gather_evidence(replicas, gone.hosts)
        was_awaited, self._awaited, self.to_fence = self._awaited, set(), set()
        overdue = [self.members[name] for name in sorted(self.overdue)]
        for view in list(self.members.values()):
            if view.heard_at < due or view.draining or view.refused or not self._is_current(view):
                yield from self._judge(view, now)
        self._in_doubt += (view for view in overdue if self._may_have_trained_alone(view, replicas))
        if self._in_doubt:
            yield from self._tell_of_doubt(replicas)
        if newly := self._awaited - was_awaited:
            yield self._explain_wait(newly)
        self._choose_voters(now)

    def _may_have_outsiders(self, gone: Gone) -> bool:
        """Whether an agent that is no member may be running, or soon will."""
        state = self._state
        open_jobs = {
            j.id for j in state.jobs.values() if j.phase != "ended" and j.id not in gone.jobs
        }
        for host in state.hosts.values():
            is_out = host.health == "starting" or (host.is_gone and host.loss == "silent")
            if is_out and host.job in open_jobs and host.name not in gone.hosts:
                return True
        return state.submitting or any(state.jobs[job].phase == "pending" for job in open_jobs)

    def _gather_evidence(self, replicas: Sequence[ReplicaView], dropped: Collection[str]) -> None:
        busy = {name for replica in self._state.replicas if replica.live for name in replica.hosts}
        for name, view in self.members.items():
            view.has_workers = name in busy
        last_copies = copies.last_copies(replicas, self.overdue) if self.overdue else ()
        voters = [self.members[name] for name in self.voters.names]
        for name in self.overdue:
            view = self.members[name]
            vouches = (voter.vouches.get(name, -math.inf) for voter in voters)
            view.vouched_at = max([view.vouched_at, *vouches])
            view.on_disk_at = self._witnesses.changed_at.get(name, -math.inf)
            view.has_last_copy = name in last_copies
            view.dropped = name in dropped or not self._is_current(view)

    def _may_have_trained_alone(self, view: MemberView, replicas: Sequence[ReplicaView]) -> bool:
        if view.host in self.members or not self._state.plan.config.lighthouse:
            return False
        if not self._state.model_in_memory:  # it may have begun one
            return view.has_workers
        if not self.mandate.in_touch:  # it was one of a majority, which needs no disk
            return True
        others = (r for r in self._holders(replicas) if self.overdue.isdisjoint(r.hosts))
        return view.has_workers and all(self._may_be_behind(r, view.heard_at) for r in others)

    def _may_be_behind(self, replica: ReplicaView, silent_since: float) -> bool:
        """The lighthouse leaves a late replica behind, and may have done so as a host fell silent.

        For one that had only just joined, it may not have been told to wait.
        """
        is_new = replica.joined_at > silent_since - self._timeout
        awaited_for = 0 if is_new else self._state.plan.join_timeout
        return replica.stepped_at < silent_since + DEAF * self._timeout - awaited_for

    def _holders(self, replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
        """Without those that this review has given up."""
        return [r for r in copies.holders(replicas) if self.members.keys() >= {*r.hosts}]

    def _tell_of_doubt(self, replicas: Sequence[ReplicaView]) -> Iterator[ev.StepsInDoubt]:
        """Once no holder is awaited, and unless the loss of the whole state is about to be told."""
        holders = [replica.hosts for replica in self._holders(replicas)]
        if all(map(self.overdue.isdisjoint, holders)):
            if holders or not self._state.model_in_memory:
                yield ev.StepsInDoubt([view.host for view in self._in_doubt])
            self._in_doubt = []

    def _judge(self, view: MemberView, now: float) -> Iterator[ev.Event | Dismissal]:
        name, is_current = view.host, self._is_current(view)
        view.draining &= is_current
        verdict = liveness.decide(view, self._mandate_over(view), now)
        is_idle = not (view.has_workers or name in self.overdue)
        if isinstance(verdict, ev.HostLost):
            if is_current:
                yield verdict
            if not view.draining:  # a host that is being reclaimed stops its workers first
                yield self._dismiss(name, verdict.reason)
        elif not is_current and is_idle and self.mandate.in_touch:
            record = self._state.hosts.get(name)
            yield self._dismiss(name, record.reason if record else "its job was released")
        elif verdict != "keep":
            self._awaited.add(name)
            if verdict == "fence":
                self.to_fence.add(name)

    def _mandate_over(self, view: MemberView) -> Mandate:
        """The majority that elected us has been watching the last supervisor's host already."""
        host, silence = self._inherited
        if view.host != host or view.answered_poll_at > -math.inf or view.has_last_copy:
            return self.mandate
        since = self.mandate.majority_since
        return dataclasses.replace(self.mandate, majority_since=since - silence)

    def _dismiss(self, name: str, reason: str) -> Dismissal:
        del self.members[name]
        self.voters.drop(name)
        self.overdue.discard(name)
        return Dismissal(name, reason)

    def _explain_wait(self, names: set[str]) -> ev.Notice:
        if not self.mandate.may_act:
            why = f"the supervisor on {self._host} may be the one that is cut off"
        elif any(self.members[name].has_last_copy for name in names):
            why = "no other replica has the model's state"
        else:
            why = "it may be alive"
        return ev.Notice(f"{hostlist.fold(names)} is silent, but is kept for now: {why}")

    def _choose_voters(self, now: float) -> None:
        voters = self.voters.names
        answering = [
            name
            for name in (voters if self.voters.is_complete else self.members)
            if self._witnesses.is_fresh(self.members[name].answered_poll_at, now)
            and (name in voters or self._is_current(self.members[name]))
        ]
        self.voters.add_one(answering)
        self.renew_mandate(now)

    def _is_current(self, view: MemberView) -> bool:
        record = self._state.hosts.get(view.host)
        return bool(record and record.job == view.job and not record.is_gone)
