"""Which rank the others wait for, step after step.

In synchronous training all ranks have the same step time. The straggler is the one that waits
least, which needs no common clock.
"""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from meshctl import hostlist, text
from meshctl.diagnosis import wording
from meshctl.diagnosis.records import Rank
from meshctl.diagnosis.results import Culprit

Cause = Literal["data", "compute", "link"]

_SLOWER = 1.1  # a straggler is busy for at least this many times as long as the others
_LEAST_SHARE = 0.05  # of a step, that a straggler must cost
_LEAST_SECONDS = 0.001
_MOST = 0.5  # of the straggler's excess time: a wait or a delay this long accounts for it
_SAME_STEP = 1.9  # beyond this factor, ranks count steps differently, or do not take them together
_SLOW_LINK_SHARE = 0.25  # of a step, by which the transfers have grown
_HOSTS_WIDTH = 40
_CAUSES = {"data": "loading data", "compute": "compute"}


@dataclass(frozen=True)
class Slowness:
    cause: Cause
    share: float  # of each step, which is lost
    summary: str
    ranks: list[Rank]
    culprits: list[Culprit]  # none if several hosts look alike


@dataclass(frozen=True)
class _Times:
    rank: Rank
    step: float
    busy: float
    least_busy: float
    loading: float


def _timed(ranks: Sequence[Rank]) -> list[_Times]:
    """Empty unless all are timed, and by the same steps: an untimed rank may be the straggler."""
    found = [
        _Times(rank, pace.step, pace.busy, pace.least_busy, pace.loading)
        for rank in ranks
        if (pace := rank.pace) and pace.busy is not None and pace.least_busy is not None
    ]
    steps = [each.step for each in found]
    are_alike = len(found) == len(ranks) > 1 and max(steps) < _SAME_STEP * min(steps)
    return found if are_alike else []


def find(ranks: Sequence[Rank], *, with_replicas: bool) -> Slowness | None:
    """Among ranks that take their steps together."""
    times = _timed(ranks)
    if not times:
        return None
    slowest = max(times, key=lambda each: each.least_busy)
    usual = statistics.median_low(each.busy for each in times)
    excess = slowest.least_busy - usual
    if excess < max((_SLOWER - 1) * usual, _LEAST_SHARE * slowest.step, _LEAST_SECONDS):
        return None
    waits = [each.step - each.busy for each in times if each is not slowest]
    if statistics.median_low(waits) < _MOST * excess:
        return None  # the others do not wait for it
    slow = [each.rank for each in times if each.busy - usual > _MOST * excess]
    hosts = {rank.host for rank in slow}
    excess = slowest.busy - usual
    in_loader = slowest.loading - statistics.median_low(each.loading for each in times)
    cause: Cause = "data" if in_loader > _MOST * excess else "compute"
    reason = (
        f"takes {text.precise_duration(slowest.busy)} where the others take "
        f"{text.precise_duration(usual)}, and the difference goes to {_CAUSES[cause]}"
    )
    share = min(1, excess / slowest.step)
    names = wording.name_ranks(((r.replica, r.rank) for r in slow), with_replicas=with_replicas)
    who = f"{'each of ' if len(slow) > 1 else ''}{names} on {hostlist.brief(hosts, _HOSTS_WIDTH)}"
    summary = f"{who} {reason}; the others wait for {share:.0%} of each step"
    if len(hosts) > 1:
        return Slowness(cause, share, f"{summary}; they look alike, so no host is blamed", slow, [])
    culprits = [Culprit(rank.replica, rank.rank, rank.host, reason) for rank in slow]
    return Slowness(cause, share, summary, slow, culprits)


def transfer_time(ranks: Sequence[Rank]) -> float:
    """The least that any rank waits, which is for the links and for no other rank."""
    return min((max(0, each.step - each.busy) for each in _timed(ranks)), default=math.inf)


def slow_links(ranks: Sequence[Rank], best: float) -> Slowness | None:
    """A slow link delays all ranks alike. `best` is their least `transfer_time` so far."""
    times, now = _timed(ranks), transfer_time(ranks)
    if not times or len({rank.host for rank in ranks}) < 2:
        return None
    step = statistics.median(each.step for each in times)
    if now - best < max(_SLOW_LINK_SHARE * step, best, _LEAST_SECONDS):
        return None
    summary = (
        f"every rank spends {text.precise_duration(now)} or more of each step in collectives, up "
        f"from {text.precise_duration(best)}, so the time goes to a link"
    )
    return Slowness("link", (now - best) / step, summary, [], [])
