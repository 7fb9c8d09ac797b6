"""Rounds of disjoint pairs, in which every host can be probed at the same time."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

Pair = tuple[str, str]


def across_switches(hosts: Sequence[str], switches: Mapping[str, str]) -> list[str]:
    """The hosts in an order where neighbours hang on different switches, as far as can be."""
    sizes = Counter(switches.get(host) for host in hosts)
    seen: Counter[str | None] = Counter()
    place = {}
    for host in hosts:
        switch = switches.get(host)
        # Spread each switch's hosts evenly between 0 and 1, each in the middle of its share.
        position = (seen[switch] + 0.5) / sizes[switch]
        place[host] = (position, switch or "")
        seen[switch] += 1
    return sorted(hosts, key=place.__getitem__)


def chain(hosts: Sequence[str]) -> list[list[Pair]]:
    """Two rounds at most, whose pairs join all the hosts. A lone host is paired with itself."""
    if len(hosts) == 1:
        return [[(hosts[0], hosts[0])]]
    ring = [*hosts, hosts[0]] if len(hosts) > 2 and len(hosts) % 2 == 0 else hosts
    rounds = [list(zip(ring[start::2], ring[start + 1 :: 2], strict=False)) for start in (0, 1)]
    return [pairs for pairs in rounds if pairs]


def packed(pairs: Iterable[Pair]) -> list[list[Pair]]:
    """The pairs in rounds, each in the round after the last that has one of its hosts."""
    rounds: list[list[Pair]] = []
    free_from: Counter[str] = Counter()
    for a, b in pairs:
        place = max(free_from[a], free_from[b])
        if place == len(rounds):
            rounds.append([])
        rounds[place].append((a, b))
        free_from[a] = free_from[b] = place + 1
    return rounds


def all_pairs(hosts: Sequence[str]) -> list[list[Pair]]:
    """Every pair once, in as few rounds as there can be: a round-robin tournament."""
    if len(hosts) <= 1:
        return chain(hosts)
    circle: list[str | None] = [*hosts, None] if len(hosts) % 2 else [*hosts]
    rounds = []
    for _ in circle[1:]:
        facing = zip(circle[: len(circle) // 2], reversed(circle), strict=False)
        rounds.append([(a, b) for a, b in facing if a and b])
        circle.insert(1, circle.pop())
    return rounds
