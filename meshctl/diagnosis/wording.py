"""A hold-up in one sentence."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from meshctl import hostlist, text
from meshctl.diagnosis import holdups, stacks
from meshctl.diagnosis.holdups import Holdup
from meshctl.diagnosis.records import Collective, GroupPlace, Rank

_MAX_NAMED = 3  # places, or replicas
_WIDTH = 40  # characters of a folded list


def name_ranks(ranks: Iterable[tuple[int, int]], *, with_replicas: bool) -> str:
    """Such as `ranks 0-2,5`, for pairs of a replica and a rank."""
    by_replica: dict[int, list[int]] = defaultdict(list)
    for replica, rank in ranks:
        by_replica[replica].append(rank)
    by_ranks: dict[str, list[int]] = defaultdict(list)
    for replica, own in by_replica.items():
        by_ranks[_numbered("rank", own)].append(replica)
    parts = [
        f"{_numbered('replica', replicas)} {own}" if with_replicas else own
        for own, replicas in by_ranks.items()
    ]
    return ", ".join(parts[:_MAX_NAMED]) + (" and more" if len(parts) > _MAX_NAMED else "")


def _numbered(noun: str, numbers: list[int]) -> str:
    if len(numbers) == 1:
        return f"{noun} {numbers[0]}"
    folded = hostlist.ranges([str(number) for number in sorted(numbers)])
    if len(folded) > _WIDTH:
        folded = f"{folded[:_WIDTH].rpartition(',')[0]},... ({len(numbers)})"
    return f"{noun}s {folded}"


class Sentence:
    def __init__(self, holdup: Holdup, seconds: float, *, with_replicas: bool) -> None:
        self._holdup, self._seconds = holdup, seconds
        self._with_replicas = with_replicas

    def whole(self, *, are_alike: bool) -> str:
        holdup, suspects = self._holdup, self._holdup.suspects
        if not suspects:
            return f"{self._of_nobody()}; no rank can be singled out"
        if len(suspects) == 1:
            said = f"{self._who(suspects)} {self.reason(suspects[0])}"
            place = stacks.place_of(suspects[0])
            said += f"; it is in {place}" if place else ""
        else:
            said = f"each of {self._who(suspects)} {self.reason(suspects[0])}{_places(suspects)}"
        if holdup.waiters:
            have = "has" if len(holdup.waiters) == 1 else "have"
            said += f", and {text.count(len(holdup.waiters), 'rank')} {have} waited {self._long()}"
            if holdup.kind in ("cycle", "mismatch"):
                said += _at(holdup.waiters[0])
        return said + ("; they look alike, so no host is blamed" if are_alike else "")

    def reason(self, rank: Rank) -> str:
        """What the rank does or fails to do."""
        holdup, meeting = self._holdup, self._holdup.meeting
        own = holdups.blocked_in(rank)
        if holdup.kind == "stopped":
            return "has been stopped by a signal"
        if holdup.kind == "extra":
            return f"has waited {self._long()} in {_call(own)}, which the others ended without"
        if holdup.kind == "mismatch" and meeting:
            calls = sorted(meeting.calls, key=lambda call: -len(meeting.calls[call]))
            odd = next(c for c in calls[1:] if any(r is rank for r in meeting.calls[c]))
            return f"has entered {_call(meeting.group, odd)} in place of {_bare(calls[0])}"
        if holdup.kind == "cycle" and meeting:
            return f"waits in {_call(own)}, and has not entered {_call(meeting.group)}"
        gil = "holds the GIL, and " if rank.sight and rank.sight.holds_gil else ""
        if holdup.kind == "alone":
            if rank.is_over:
                return f"{gil}has not exited, {self._long()} after its last step or collective"
            left = f", while {text.count(holdup.leavers, 'rank')} exited" if holdup.leavers else ""
            return f"{gil}has taken no step for {self._long()}{left}"
        if rank.has_left:
            verb = "has exited without entering"
        elif rank.sight:
            verb = "has not entered"
        else:
            verb = "gives no answer, and is awaited in"
        return f"{gil}{verb} {_call(meeting.group) if meeting else self._where_the_others_wait()}"

    def _of_nobody(self) -> str:
        holdup, meeting = self._holdup, self._holdup.meeting
        if meeting is None:
            return f"every rank has waited {self._long()} for another{_places(holdup.waiters)}"
        if holdup.kind == "inside":
            return (
                f"all {meeting.group.size} ranks have entered {_call(meeting.group)}, which has "
                f"not finished in {self._long()}, as when a link or a GPU fails"
            )
        if holdup.kind == "mismatch":
            sides = [(ranks, _call(meeting.group, call)) for call, ranks in meeting.calls.items()]
        else:
            theirs = _call(holdups.blocked_in(meeting.awaited[0]))
            sides = [(meeting.waiters, _call(meeting.group)), (meeting.awaited, theirs)]
        told = (
            f"{self._who(ranks)} in {call}{_at(ranks[0])}" for ranks, call in sides[:_MAX_NAMED]
        )
        return f"ranks have waited {self._long()} for each other: {', and '.join(told)}"

    def _where_the_others_wait(self) -> str:
        if self._holdup.waiters:
            rank = self._holdup.waiters[0]
            group = holdups.blocked_in(rank)
            if group and group.pending:
                return f"{group.pending.name} {group.pending.number}"
            if rank.sight and (function := stacks.entry_into_torch(rank.sight.stack)):
                return (
                    f"the other end of a {function}" if function in ("send", "recv") else function
                )
        return "the call in which the others wait"

    def _who(self, ranks: Sequence[Rank]) -> str:
        names = name_ranks(((r.replica, r.rank) for r in ranks), with_replicas=self._with_replicas)
        return f"{names} on {hostlist.brief((rank.host for rank in ranks), _WIDTH)}"

    def _long(self) -> str:
        return text.duration(self._seconds)


def _bare(call: Collective) -> str:
    return f"{call.name} of {call.shape}" if call.shape else call.name


def _call(group: GroupPlace | None, differing: Collective | None = None) -> str:
    call = differing or (group.pending if group else None)
    if group is None or call is None:
        return "a collective"
    shape = f" of {call.shape}" if differing and call.shape else ""
    return f"{call.name} {call.number}{shape}" + (f" on group {group.name}" if group.name else "")


def _at(rank: Rank) -> str:
    group = holdups.blocked_in(rank)
    place = stacks.where(group.caller) if group else ""
    return f" at {place}" if place else ""


def _places(ranks: Sequence[Rank]) -> str:
    places = [place for place, _ in Counter(map(stacks.place_of, ranks)).most_common() if place]
    more = " or elsewhere" if len(places) > _MAX_NAMED else ""
    return f"; they are in {' or '.join(places[:_MAX_NAMED])}{more}" if places else ""
