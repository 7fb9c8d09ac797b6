"""Deciding what to probe next, until every failure is pinned on its cause.

Hosts that a clean probe joins are in one group. The largest group is the fabric, and its members
have proved themselves, so whoever fails against them is at fault. Retests go on until everyone
has joined it or has failed against it often enough.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Mapping, Sequence
from itertools import chain
from typing import TypeVar

from msgspec import Struct

from meshctl.rdma.analysis import schedule, speeds
from meshctl.rdma.analysis.results import Link
from meshctl.rdma.analysis.schedule import Pair

MAX_RETEST_ROUNDS = 10  # on one rail, so that a check of a badly broken fabric still ends soon
MAX_QUIET_RETESTS = 16  # of slow pairs, in all; each takes a round to itself
_QUIET_PASSES = 2  # clearing one suspect can bring up another
_ATTEMPTS_PER_PAIR = 2  # one failure may be chance
# A group outside the fabric is retested until it has failed against this many of its members,
_CONCLUSIVE_FAILURES = 2
_MAX_RETESTS_PER_GROUP = 3  # or until it has been retested this often.


class Round(Struct, frozen=True):
    rail: int
    pairs: list[Pair]
    retest: bool = False
    across: int | None = None  # the rail of each pair's second host, if it is another
    brief: bool = False  # one direction, and no bandwidth


T = TypeVar("T")
Probing = Generator[Round, list[Link], T]
"""Yields rounds to probe, is sent each one's links, and returns what it has concluded."""


def _edge(a: str, b: str) -> Pair:
    return (a, b) if a <= b else (b, a)


class RailEvidence:
    """All that the probes of one rail have shown."""

    def __init__(self, rail: int, hosts: Sequence[str], switches: Mapping[str, str]) -> None:
        self.rail, self.switches = rail, switches
        self.hosts = schedule.across_switches(hosts, switches)
        self.links: dict[Pair, Link] = {}  # the best result for each direction
        self.attempts: Counter[Pair] = Counter()
        self.failures: dict[Pair, list[Link]] = defaultdict(list)
        self.clean: set[Pair] = set()
        self.withdrawn: dict[str, Link] = {}  # hosts that failed by themselves
        self._retests: Counter[str] = Counter()

    def record(self, links: Iterable[Link]) -> None:
        touched = set()
        for link in links:
            best = self.links.get((link.src, link.dst))
            if best is None or best.code:
                self.links[link.src, link.dst] = link
            if link.culprit:
                self.withdrawn.setdefault(link.culprit, link)
                continue
            edge = _edge(link.src, link.dst)
            touched.add(edge)
            if link.code:
                self.failures[edge].append(link)
        self.attempts.update(touched)
        for a, b in touched:
            both = (self.links.get((a, b)), self.links.get((b, a)))
            if all(link and not link.code for link in both):
                self.clean.add((a, b))

    @property
    def present(self) -> list[str]:
        return [host for host in self.hosts if host not in self.withdrawn]

    def broken(self) -> list[Pair]:
        """The pairs of present hosts that have not passed in both directions."""
        return [
            edge
            for edge in self.failures
            if edge not in self.clean and self.withdrawn.keys().isdisjoint(edge)
        ]

    def groups(self) -> tuple[list[str], list[list[str]]]:
        """The fabric, which is empty if no pair has passed, and the groups outside it."""
        group = {host: [host] for host in self.hosts}
        for a, b in sorted(self.clean):
            small, large = sorted((group[a], group[b]), key=len)
            if small is not large:
                large += small
                group.update(dict.fromkeys(small, large))
        distinct = {id(members): members for members in group.values()}.values()
        present = ([host for host in members if host not in self.withdrawn] for members in distinct)
        found = sorted(filter(None, present), key=len, reverse=True)
        passed = set(chain.from_iterable(self.clean))
        if found and found[0][0] in passed:
            return found[0], found[1:]
        return [], found

    def retests(self) -> list[Pair]:
        fabric, outside = self.groups()
        pairs = self._against(fabric, outside) if fabric else self._among(outside)
        # A pair can fail although both its hosts are sound, so such a pair is tried again.
        busy = set(chain.from_iterable(pairs))
        sound = set(fabric)
        if not fabric and len(outside) <= 2:  # two hosts have only each other to be tried against
            sound = set(self.present)
        for edge in self.broken():
            unconfirmed = self.attempts[edge] < _ATTEMPTS_PER_PAIR
            if unconfirmed and sound.issuperset(edge) and busy.isdisjoint(edge):
                pairs.append(edge)
                busy.update(edge)
        return pairs

    def _against(self, fabric: list[str], outside: list[list[str]]) -> list[Pair]:
        """Pair a host of each outside group with a member of the fabric."""
        free: dict[str | None, list[str]] = defaultdict(list)
        for host in fabric:
            free[self.switches.get(host)].append(host)
        members = set(fabric)
        failed_against_fabric = Counter(
            host for edge in self.broken() if members.intersection(edge) for host in edge
        )
        pairs = []
        for group in outside:
            retests = sum(self._retests[host] for host in group)
            failures = sum(failed_against_fabric[host] for host in group)
            if retests >= _MAX_RETESTS_PER_GROUP or (retests and failures >= _CONCLUSIVE_FAILURES):
                continue
            host = min(group, key=lambda h: (self._retests[h], failed_against_fabric[h]))
            # A neighbour on its own switch tells a bad port from a bad uplink.
            pools = [pool for pool in (free[self.switches.get(host)], *free.values()) if pool]
            if pools:
                pairs.append((host, self._take_partner(host, pools, retests)))
                self._retests[host] += 1
        return pairs

    def _take_partner(self, host: str, pools: list[list[str]], retests: int) -> str:
        """Take from `pools` the first that `host` has not met, or else the first pool's in turn."""
        for pool in pools:
            for partner in pool:
                if _edge(host, partner) not in self.attempts:
                    pool.remove(partner)
                    return partner
        return pools[0].pop(retests % len(pools[0]))

    def _among(self, outside: list[list[str]]) -> list[Pair]:
        """With nobody proven, look for any pair that works, on one switch if possible."""
        waiting = sorted(chain.from_iterable(outside), key=lambda h: self.switches.get(h, ""))
        if len(waiting) == 1 and not any(waiting[0] in edge for edge in self.attempts):
            return [(waiting[0], waiting[0])]
        pairs = []
        while waiting:
            host = waiting.pop(0)
            if partner := next((h for h in waiting if _edge(host, h) not in self.attempts), None):
                waiting.remove(partner)
                pairs.append((host, partner))
        return pairs

    def fastest_pairs(self) -> list[Pair]:
        """The pairs of present hosts that have passed, fastest first."""

        def gbps(pair: Pair) -> float:
            return min(self.links[ends].gbps or 0 for ends in (pair, (pair[1], pair[0])))

        pairs = (
            p for p in sorted(self.clean) if p[0] != p[1] and self.withdrawn.keys().isdisjoint(p)
        )
        return sorted(pairs, key=gbps, reverse=True)

    def slow_suspects(self) -> list[Pair]:
        """For each host or pair that would be called slow, one pair to probe again."""
        fabric = set(self.groups()[0])
        suspects: dict[frozenset[str], Pair] = {}
        for edge in self.broken():
            if all(link.code == "slow-link" for link in self.failures[edge]):
                outsiders = set(edge) - fabric
                suspects.setdefault(frozenset(outsiders or edge), edge)
        return list(suspects.values())


def investigate(
    rails: Sequence[RailEvidence], *, full: bool, min_gbps: float | None, judge_speed: bool = True
) -> Probing[None]:
    """Probe every rail, and retest what fails or is slow. The evidence ends up in `rails`."""
    silent: dict[str, Link] = {}

    def probe(rail: RailEvidence, pairs: Iterable[Pair], *, retest: bool) -> Probing[list[Link]]:
        # A host that is stuck on one rail is not waited for on the next.
        rail.withdrawn |= {host: link for host, link in silent.items() if host in rail.hosts}
        pairs = [pair for pair in pairs if rail.withdrawn.keys().isdisjoint(pair)]
        links = (yield Round(rail.rail, pairs, retest)) if pairs else []
        for link in links:
            if link.culprit:
                rail.withdrawn.setdefault(link.culprit, link)
                if link.code == "host-timeout":
                    silent.setdefault(link.culprit, link)
        return links

    def control(rail: RailEvidence, suspect: Sequence[Link]) -> Probing[float]:
        """What a sound link reaches now. Other load may have slowed all since the bar was set."""
        if len(rail.present) == 2:  # there is only the other direction
            return max((link.gbps for link in suspect if link.gbps), default=math.inf)
        links = yield from probe(rail, rail.fastest_pairs()[:1], retest=True)
        return min((link.gbps for link in links if link.gbps), default=math.inf)

    opening: list[tuple[RailEvidence, list[Link]]] = []
    for rail in rails:
        for pairs in (schedule.all_pairs if full else schedule.chain)(rail.hosts):
            links = yield from probe(rail, pairs, retest=False)
            opening.append((rail, links))

    def bar() -> speeds.SpeedBar:
        every = (link for _, links in opening for link in links)
        return speeds.SpeedBar(every, min_gbps, judge_speed)

    speed = bar()
    if judge_speed and not min_gbps and not full:
        for rail in rails:
            seen = [link for own, links in opening if own is rail for link in links]
            pairs = _second_opinion(rail.hosts, seen, lags=speed.lags(rail.rail))
            opening.append((rail, (yield from probe(rail, pairs, retest=False))))
        speed = bar()
    for rail, links in opening:
        rail.record(map(speed.judge, links))

    for rail in rails:
        for _ in range(MAX_RETEST_ROUNDS):
            pairs = rail.retests()
            if not pairs:
                break
            links = yield from probe(rail, pairs, retest=True)
            rail.record(map(speed.judge, links))

    # Probes that share an uplink slow each other down, so slow pairs are retested one at a time.
    budget = MAX_QUIET_RETESTS
    for rail in list(rails) * _QUIET_PASSES:
        for pair in rail.slow_suspects()[:budget]:
            budget -= 1
            links = yield from probe(rail, [pair], retest=True)
            control_gbps = math.inf
            if not min_gbps and any(speed.judge(link).code == "slow-link" for link in links):
                control_gbps = yield from control(rail, links)
            rail.record(speed.judge(link, control_gbps) for link in links)


def _second_opinion(hosts: Sequence[str], links: Sequence[Link], *, lags: bool) -> list[Pair]:
    """More pairs, if a few slow ports may be in every pair so far and so have set the bar."""
    pairs = {frozenset((link.src, link.dst)) for link in speeds.measured(links)}
    appearances = Counter(chain.from_iterable(pairs))
    timed = [host for host in hosts if host in appearances]
    others = [host for host in timed if appearances[host] < len(pairs)]
    one_is_in_all = len(others) < len(timed)
    if not one_is_in_all and not lags:
        return []
    halves = [others] if one_is_in_all else [timed[::2], timed[1::2]]
    return [pair for half in halves if len(half) > 1 for pair in schedule.chain(half)[0]]
