"""Finding the hosts that break a collective, by retesting in groups. Pure."""

from collections.abc import Generator, Sequence
from typing import NamedTuple, TypeVar

T = TypeVar("T")
Group = tuple[str, ...]
Search = Generator[list[Group], list[bool], T]
"""Yields groups to test side by side, and is sent whether each has passed."""

_PASSES = 3  # tests of all the hosts together, each without the culprits found so far
_RETEST_ROUNDS = 6


class Conclusion(NamedTuple):
    culprits: dict[str, Group]  # each with the last group that it broke
    works: bool  # whether the rest then passed together


def search(hosts: Sequence[str]) -> Search[Conclusion]:
    """A host is blamed only after two failures, and when others have passed without it."""
    left, culprits = tuple(hosts), dict[str, Group]()
    for _ in range(_PASSES):
        if (yield [left])[0]:
            return Conclusion(culprits, works=True)
        found = yield from _narrow_down(left)
        if found is None:
            break
        culprits |= found
        left = tuple(host for host in left if host not in found)
    return Conclusion(culprits, works=False)


def _narrow_down(hosts: Group) -> Search[dict[str, Group] | None]:
    """None if nobody can be singled out, and empty if the failure has not come again."""
    good: list[str] = []
    # Three pairings, so that of three hosts each two meet.
    orders = hosts, hosts[1:], hosts[::2] + hosts[1::2]
    for pairs in dict.fromkeys(map(_pairs, orders)):
        if pairs and not good:
            good += yield from _members_of_passing(list(pairs))
    if not good:
        return (yield from _one_by_one(hosts))
    cleared = set(good)
    found = yield from _retest([host for host in hosts if host not in cleared], good)
    if found or len(hosts) == 2:
        return found
    return (yield from _bisect(hosts))


def _one_by_one(hosts: Group) -> Search[dict[str, Group] | None]:
    """When no two can work together, some may fail even alone."""
    good = set((yield from _members_of_passing([(host,) for host in hosts])))
    if len(hosts) == 1:
        return {} if good else None
    if 0 < len(good) < len(hosts):
        return {host: (host,) for host in hosts if host not in good}
    return None


def _pairs(hosts: Group) -> tuple[Group, ...]:
    return tuple(zip(hosts[::2], hosts[1::2], strict=False))


def _members_of_passing(groups: list[Group]) -> Search[list[str]]:
    passed = yield groups
    return [host for group, ok in zip(groups, passed, strict=True) if ok for host in group]


def _retest(suspects: list[str], good: list[str]) -> Search[dict[str, Group]]:
    """Each suspect with a good host of its own."""
    found: dict[str, Group] = {}
    for _ in range(_RETEST_ROUNDS):
        pairs: list[Group] = list(zip(suspects, good, strict=False))
        if not pairs:
            break
        cleared = set((yield from _members_of_passing(pairs)))
        found |= {pair[0]: pair for pair in pairs if pair[0] not in cleared}
        good = [*good, *(pair[0] for pair in pairs if pair[0] in cleared)]
        suspects = suspects[len(pairs) :]
    return found


def _bisect(hosts: Group) -> Search[dict[str, Group] | None]:
    """For a fault that no pair has shown, as between two hosts that have not met."""
    if (yield [hosts])[0]:
        return {}
    passing, failing = 1, len(hosts)  # hosts[:passing] works, and hosts[:failing] does not
    while failing - passing > 1:
        middle = (passing + failing) // 2
        if (yield [hosts[:middle]])[0]:
            passing = middle
        else:
            failing = middle

    def without(absent: str) -> Group:
        return tuple(host for host in hosts if host != absent)

    last = hosts[failing - 1]
    if not (yield [without(last)])[0]:
        return None
    if last == hosts[-1] and (yield [without(hosts[0])])[0] and (yield [without(hosts[1])])[0]:
        return None  # leaving out any host helps, so the group's size is the cause
    return {last: hosts[:failing]}
