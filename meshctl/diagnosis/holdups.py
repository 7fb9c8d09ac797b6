"""Who holds the others up, by the ranks' collectives.

Under NCCL a waiting rank's frames say little: its host runs ahead of its GPU, and blocks wherever
it next needs a result. So frames count only for waits that the flight recorder does not hold.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshctl.diagnosis import stacks
from meshctl.diagnosis.records import Collective, GroupPlace, Rank, Sight

Kind = Literal[
    "stopped",  # by a signal
    "absent",  # the suspects have not come to where the others wait, and wait for nobody
    "extra",  # the suspects wait in a collective, and the others have finished without it
    "mismatch",  # the suspects have entered another collective than the rest
    "cycle",  # ranks wait for each other in different groups
    "inside",  # all have entered the same collective, and it does not finish
    "unseen",  # all wait, and nothing shows for whom
    "alone",  # nobody waits for anybody
]


@dataclass(eq=False)
class Meeting:
    """One collective, the ranks that wait in it, and those that they wait for."""

    group: GroupPlace  # as a waiter has it
    waiters: list[Rank] = field(default_factory=list)
    awaited: list[Rank] = field(default_factory=list)
    calls: dict[Collective, list[Rank]] = field(default_factory=dict)  # if the members disagree
    is_certain: bool = True  # that the awaited have not entered it


@dataclass(frozen=True)
class Holdup:
    kind: Kind
    suspects: list[Rank]
    waiters: list[Rank]
    meeting: Meeting | None = None  # in which most of the waiters are
    is_deadlock: bool = False  # no rank can end it, however long it is given
    leavers: int = 0  # ranks that have exited, if nobody waits


def blocked_in(rank: Rank) -> GroupPlace | None:
    """The group of its oldest unfinished collective. Later ones may be queued behind that."""
    oldest = None
    for group in rank.sight.groups if rank.sight else ():
        if group.pending and (oldest is None or group.waited > oldest.waited):
            oldest = group
    return oldest


def find(ranks: Sequence[Rank], patience: float) -> Holdup:
    """Among ranks of which some have stood still for `patience`."""
    return _Graph(ranks, patience).holdup()


class _Graph:
    def __init__(self, ranks: Sequence[Rank], patience: float) -> None:
        self._live = [rank for rank in ranks if not rank.has_left]
        self._leavers = len(ranks) - len(self._live)
        self._still = [rank for rank in self._live if rank.still_for >= patience]
        self._members: dict[tuple[int, str], list[tuple[Rank, GroupPlace]]] = defaultdict(list)
        self._unplaced: dict[int, list[Rank]] = defaultdict(list)  # whose groups are unknown
        self._meeting_of: dict[int, Meeting] = {}  # by the id of a waiter
        for rank in ranks:
            for group in rank.sight.groups if rank.sight else ():
                self._members[rank.replica, group.key].append((rank, group))
            if not (rank.sight and any(group.size for group in rank.sight.groups)):
                self._unplaced[rank.replica].append(rank)
        meetings: dict[tuple[int, str, int], Meeting] = {}
        for rank in self._still:
            if (blocked := blocked_in(rank)) and blocked.size and blocked.pending:
                key = rank.replica, blocked.key, blocked.pending.number
                if key not in meetings:
                    meetings[key] = Meeting(blocked)
                meetings[key].waiters.append(rank)
                self._meeting_of[id(rank)] = meetings[key]
        self._meetings = sorted(meetings.values(), key=lambda meeting: -len(meeting.waiters))
        for meeting in self._meetings:
            self._find_the_awaited(meeting)

    def _find_the_awaited(self, meeting: Meeting) -> None:
        assert meeting.group.pending
        number, replica = meeting.group.pending.number, meeting.waiters[0].replica
        members = self._members[replica, meeting.group.key]
        meeting.awaited = [rank for rank, group in members if group.entered < number]
        if len(members) < meeting.group.size:
            meeting.awaited += self._unplaced[replica]
            meeting.is_certain = all(rank.has_left for rank in self._unplaced[replica])
        if meeting.awaited:
            return
        calls: dict[Collective, list[Rank]] = defaultdict(list)
        for rank, group in members:
            for call in (*group.finished, group.pending):
                if call and call.number == number:
                    calls[call].append(rank)
        if len(calls) > 1:
            meeting.calls = calls
            return
        # All have entered it, but on a GPU some may be queued behind another collective.
        meeting.is_certain = False
        meeting.awaited = [
            rank
            for rank, group in members
            if group.pending and group.pending.number <= number
            if self._meeting_of.get(id(rank)) is not meeting
        ]

    def holdup(self) -> Holdup:
        waiters = [rank for rank in self._still if self._waits(rank)]
        if stopped := [rank for rank in self._live if rank.is_stopped]:
            return self._held_up("stopped", stopped, waiters)
        for meeting in self._meetings:
            if meeting.calls:
                return self._mismatch(meeting, waiters)
        awaited = _unique(rank for meeting in self._meetings for rank in meeting.awaited)
        roots = [rank for rank in awaited if id(rank) not in self._meeting_of]
        busy = [rank for rank in roots if not self._waits(rank)]
        if busy:
            return self._absent(busy, waiters)
        if cycle := self._cycle():
            return self._deadlock(cycle, waiters)
        if inside := next((meeting for meeting in self._meetings if not meeting.awaited), None):
            return Holdup("inside", [], waiters, inside)
        others = [rank for rank in self._still if not self._waits(rank)]
        if waiters and (others or roots):
            return self._absent(
                _preferring(others, lambda rank: rank.has_stepped) or roots, waiters
            )
        if waiters and not self._leavers:
            return Holdup("unseen", [], waiters)
        alone = _preferring(self._still, lambda rank: rank.has_stepped)
        return Holdup("alone", alone, [], leavers=self._leavers)

    def _waits(self, rank: Rank) -> bool:
        if id(rank) in self._meeting_of:
            return True
        if rank.sight is None or rank.has_left:
            return False
        return blocked_in(rank) is not None or stacks.waits_for_peers(rank.sight.stack)

    def _held_up(self, kind: Kind, suspects: list[Rank], waiters: list[Rank]) -> Holdup:
        ids = {id(rank) for rank in suspects}
        meeting = next((m for m in self._meetings if any(id(r) in ids for r in m.awaited)), None)
        others = [rank for rank in waiters if id(rank) not in ids]
        have_left = all(rank.has_left for rank in suspects)
        is_deadlock = (
            have_left and meeting is not None and meeting.is_certain and _is_blocked(meeting)
        )
        return Holdup(kind, suspects, others, meeting, is_deadlock)

    def _absent(self, suspects: list[Rank], waiters: list[Rank]) -> Holdup:
        # A rank that gives no answer may be waiting, in a call that keeps the GIL.
        suspects = _preferring(
            suspects, lambda r: r.has_left or bool(r.sight and not r.sight.holds_gil)
        )
        found = self._held_up("absent", suspects, waiters)
        are_done = all(rank.has_left or rank.is_over or self._waits(rank) for rank in suspects)
        if found.meeting and are_done and len(found.waiters) < len(suspects):
            return Holdup("extra", found.waiters, [], found.meeting, found.is_deadlock)
        return found

    def _mismatch(self, meeting: Meeting, waiters: list[Rank]) -> Holdup:
        most, *rest = sorted(meeting.calls.values(), key=len, reverse=True)
        odd = [rank for ranks in rest for rank in ranks] if len(most) > len(rest[0]) else []
        return Holdup("mismatch", odd, _without(waiters, odd), meeting, _is_blocked(meeting))

    def _cycle(self) -> list[Meeting]:
        """Meetings of which each waits for a rank that is in the next. Empty if there are none."""
        for meeting in self._meetings:
            path: dict[Meeting, int] = {}
            current: Meeting | None = meeting
            while current and current not in path:
                path[current] = len(path)
                awaited = (self._meeting_of.get(id(rank)) for rank in current.awaited)
                current = next(filter(None, awaited), None)
            if current:
                return list(path)[path[current] :]
        return []

    def _deadlock(self, cycle: list[Meeting], waiters: list[Rank]) -> Holdup:
        """Ranks are blamed only if they are a minority in both collectives: the one that they wait
        in, and the one that waits for them.
        """
        in_it = [rank for each in cycle for rank in each.waiters]
        elsewhere = [rank for rank in in_it if not _is_in_the_call(rank)]
        if 0 < len(elsewhere) < len(in_it):
            return self._held_up("absent", elsewhere, waiters)
        meeting = max(cycle, key=lambda each: len(each.waiters))
        theirs = Counter(self._meeting_of.get(id(rank)) for rank in meeting.awaited)
        is_odd = len(meeting.awaited) < len(meeting.waiters) and all(
            other and len(other.waiters) < len(other.awaited) for other in theirs
        )
        odd = meeting.awaited if is_odd else []
        return Holdup("cycle", odd, _without(waiters, odd), meeting, all(map(_is_blocked, cycle)))


def _is_in_the_call(rank: Rank) -> bool:
    """Whether the rank blocks on its pending collective, and has not just left it running.

    After an asynchronous call it may merely be busy, and about to come. On a GPU that cannot be
    seen, but it makes no difference, as its later collectives queue behind the pending one.
    """
    group, stack = blocked_in(rank), rank.sight.stack if rank.sight else ()
    if group is None or stacks.waits_for_peers(stack) or group.is_on_gpu:
        return True
    return stacks.where(group.caller) == stacks.where(stack)


def _is_blocked(meeting: Meeting) -> bool:
    """Whether none of its waiters can do anything more, in any thread."""

    def can_act(sight: Sight) -> bool:
        is_working = sight.is_working and not meeting.group.is_on_gpu  # where a wait spins
        return is_working or not all(map(stacks.waits_for_peers, sight.threads))

    waiters = meeting.waiters
    return all(_is_in_the_call(r) and not (r.sight and can_act(r.sight)) for r in waiters)


def _preferring(ranks: list[Rank], is_likelier: Callable[[Rank], bool]) -> list[Rank]:
    """The likelier ranks, or all of them if none is."""
    return [rank for rank in ranks if is_likelier(rank)] or ranks


def _unique(ranks: Iterable[Rank]) -> list[Rank]:
    return list({id(rank): rank for rank in ranks}.values())


def _without(ranks: list[Rank], others: list[Rank]) -> list[Rank]:
    ids = {id(rank) for rank in others}
    return [rank for rank in ranks if id(rank) not in ids]
