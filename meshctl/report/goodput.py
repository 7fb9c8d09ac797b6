"""Where a run's allocated time went. Every host's second has exactly one cause."""

import bisect
import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

from meshctl.diagnosis import stalls
from meshctl.report.timeline import Stint, Timeline

Cause = Literal[
    "productive",
    "redone",
    "stalls",
    "hangs",
    "unknown",
    "shutdown",
    "recovery",
    "moves",
    "startup",
    "spares",
]
# When hosts are missing, those that are left are counted for the causes in this order.
CAUSES: dict[Cause, str] = {
    "productive": "steps that were kept",
    "redone": "steps that were lost, and so redone",
    "stalls": "survivors' stalls",
    "hangs": "hangs",
    "unknown": "running, with no step seen",
    "shutdown": "after the last step",
    "recovery": "recovery",
    "moves": "moving to the next allocation",
    "startup": "start-up and checks",
    "spares": "spare or lost hosts",
}

_NEAR_SECONDS = 1  # within which a gap in one replica's steps goes with another's trouble
_TICK = 0.001  # the journal's resolution


class Span(NamedTuple):
    cause: Cause
    start: float
    end: float


@dataclass(frozen=True)
class Account:
    spans: dict[int, list[Span]]  # each replica's, without a break from the run's start to its end
    seconds: dict[Cause, float]  # of all hosts together
    allocated: float
    has_steps: bool
    lost_steps: int | None  # None if no steps were seen, or a restart resumed from an unknown one
    blind_restarts: int  # restarts that resumed from an unknown step

    @property
    def goodput(self) -> float | None:
        """With blind restarts it is an upper bound."""
        if not (self.has_steps and self.allocated):
            return None
        return self.seconds["productive"] / self.allocated


def account(timeline: Timeline, hosts_per_replica: int) -> Account:
    kept_until, lost_steps, blind_restarts = _lost_work(timeline.stints)
    has_steps, trouble = timeline.steps is not None, _Disturbances(timeline)
    by_replica: dict[int, list[Stint]] = defaultdict(list)
    for stint in timeline.stints:
        by_replica[stint.replica].append(stint)
    spans = {
        replica: _joined(_changes(timeline, stints, kept_until, trouble, has_steps), timeline)
        for replica, stints in sorted(by_replica.items())
    }
    seconds = _share_out(timeline, spans, hosts_per_replica)
    allocated = sum(
        job.hosts * max(0, min(job.end or timeline.end, timeline.end) - job.start)
        for job in timeline.allocations
    )
    is_known = has_steps and not blind_restarts
    return Account(
        spans, seconds, allocated, has_steps, lost_steps if is_known else None, blind_restarts
    )


def _lost_work(stints: list[Stint]) -> tuple[dict[int, float], int, int]:
    """The time from which each stint's steps were lost, by `id(stint)`; the number of lost steps;
    and the number of restarts that resumed from an unknown step.

    A stint that resumes at an earlier step voids the later steps: those of its own replica, or
    under torchft those of all replicas.
    """
    kept_until: dict[int, float] = {}
    lost = blind = 0
    trained = sorted((stint for stint in stints if stint.marks), key=lambda s: s.marks[0].time)
    if any(a.step > b.step for stint in trained for a, b in itertools.pairwise(stint.marks)):
        # Steps that go back within a stint, as when each epoch counts from 0, cannot be compared.
        return {}, 0, sum(stint.is_restart for stint in trained)
    ended = sorted((s for s in trained if s.end is not None), key=lambda s: -(s.end or 0))
    # Of each team's stints that have ended, a heap with the highest step that is kept on top.
    standing: dict[object, list[tuple[int, int, Stint]]] = defaultdict(list)
    for stint in trained:
        while ended and (ended[-1].end or 0) < stint.marks[0].time:
            over = ended.pop()
            heapq.heappush(standing[_team(over)], (-over.marks[-1].step, id(over), over))
        team, resumed_from = standing[_team(stint)], stint.marks[0].step - _stride(stint)
        if team:
            highest_kept = -team[0][0]
            lost += max(0, highest_kept - resumed_from)
            if stint.source == "optimizer since start":
                blind += 1
        while team and -team[0][0] > resumed_from:
            _, key, earlier = heapq.heappop(team)
            if resumed_from < earlier.marks[0].step:
                kept_until[key] = -math.inf
            else:
                kept_until[key] = earlier.time_of(resumed_from)
                heapq.heappush(team, (-resumed_from, key, earlier))
    return kept_until, lost, blind


def _team(stint: Stint) -> object:
    """Equal for the stints whose steps are numbered alike."""
    return stint.source if stint.source == "torchft" else (stint.replica, stint.source == "script")


def _seconds_per_number(stint: Stint) -> float:
    first, last = stint.marks[0], stint.marks[-1]
    return (last.time - first.time) / (last.step - first.step) if last.step > first.step else 0


def _stride(stint: Stint) -> int:
    """By how much the step number grows between reports, as a script may skip steps."""
    each = _seconds_per_number(stint)
    if not each or stint.source != "script":
        return 1
    return max(1, round((stint.step_seconds or 0) / each))


class _Disturbances:
    """The times at which a failure, a restart or a move can hold up the other replicas."""

    def __init__(self, timeline: Timeline) -> None:
        windows = [
            (failure.began, failure.noticed or failure.recovered or failure.began)
            for failure in timeline.failures
            if failure.kind != "supervisor"
        ]
        windows += [(s.start, s.marks[0].time) for s in timeline.stints if s.is_restart and s.marks]
        windows += [(when, when) for when in timeline.moves]
        windows.sort()
        self._starts = [start for start, _ in windows]
        self._ends = list(itertools.accumulate((end for _, end in windows), max))

    def touches(self, start: float, end: float) -> bool:
        begun = bisect.bisect_right(self._starts, end)
        return begun > 0 and self._ends[begun - 1] >= start


def _changes(
    timeline: Timeline,
    stints: list[Stint],
    kept_until: dict[int, float],
    trouble: _Disturbances,
    has_steps: bool,
) -> Iterator[tuple[float, Cause]]:
    """Each moment from which one replica's time has another cause."""
    yield timeline.start, "startup"
    for stint, successor in zip(stints, [*stints[1:], None], strict=True):
        if stint.marks:
            yield from _while_training(stint, kept_until.get(id(stint), math.inf), trouble)
        elif not has_steps and stint.running_at:
            yield stint.running_at, "unknown"
        if change := _after_the_last_step(stint, timeline):
            yield change
        if stint.end is not None and (successor or stint.failure):
            yield stint.end, _before(successor)


def _before(stint: Stint | None) -> Cause:
    """The cause of the wait for a replica's next stint."""
    if stint and not stint.is_restart:
        return "startup"
    return "moves" if stint and stint.is_move else "recovery"


def _while_training(
    stint: Stint, kept_until: float, trouble: _Disturbances
) -> Iterator[tuple[float, Cause]]:
    step_seconds = stint.step_seconds or _seconds_per_number(stint)
    began = max(stint.running_at or stint.start, stint.marks[0].time - step_seconds)
    kept_until, last = max(began, kept_until), stint.marks[-1].time

    def training(start: float, end: float) -> Iterator[tuple[float, Cause]]:
        yield start, "productive" if start < kept_until else "redone"
        if start < kept_until < end:
            yield kept_until, "redone"

    for gap in sorted(stint.gaps, key=lambda gap: gap.start):
        # The failure that ended this stint, and its own restart, lie outside all of its gaps.
        start = max(gap.start - step_seconds - _NEAR_SECONDS, stint.marks[0].time + _TICK)
        end = min(gap.end + _NEAR_SECONDS, last - _TICK)
        was_warned = any(s < gap.end and gap.start < (e or math.inf) for s, e in stint.stalls)
        is_due_to_others = stint.source == "torchft" and trouble.touches(start, end)
        if began <= gap.start < last and (gap.was_held or is_due_to_others or was_warned):
            yield from training(began, gap.start)
            yield gap.start, "stalls" if gap.was_held or is_due_to_others else "hangs"
            began = min(gap.end, last)
    yield from training(began, last)


def _after_the_last_step(stint: Stint, timeline: Timeline) -> tuple[float, Cause] | None:
    last = stint.marks[-1].time if stint.marks else None
    open_stall = next((since for since, until in stint.stalls if until is None), None)
    if stint.failure and stint.failure.kind == "hang":
        return last or min(stint.failure.began, open_stall or math.inf), "hangs"
    if open_stall is not None:
        return last or open_stall, "hangs"
    if stint.failure:
        return last or stint.failure.began, "recovery"
    if last is None:
        return (stint.end, "shutdown") if stint.end is not None else None
    if stint.end is not None or timeline.has_ended:
        return last, "shutdown"
    is_mid_step = timeline.end - last < stalls.patience(stint.step_seconds)
    return None if is_mid_step else (last, "unknown")


def _joined(changes: Iterator[tuple[float, Cause]], timeline: Timeline) -> list[Span]:
    spans: list[Span] = []
    for when, cause in changes:
        when = min(max(when, spans[-1].start if spans else timeline.start), timeline.end)
        if spans and when > spans[-1].start:
            spans[-1] = spans[-1]._replace(end=when)
        elif spans:
            spans.pop()
        if spans and spans[-1].cause == cause:
            when = spans.pop().start
        spans.append(Span(cause, when, timeline.end))
    return [span for span in spans if span.end > span.start]


def _share_out(
    timeline: Timeline, spans: dict[int, list[Span]], hosts_per_replica: int
) -> dict[Cause, float]:
    """At each moment the hosts go to the replicas, and those that are left over are spares."""
    # By time, how the number of hosts changes for each cause. None counts all allocated hosts.
    changes: dict[float, Counter[Cause | None]] = defaultdict(Counter)
    for job in timeline.allocations:
        changes[min(job.start, timeline.end)][None] += job.hosts
        changes[max(job.start, min(job.end or timeline.end, timeline.end))][None] -= job.hosts
    doubled: Counter[float] = Counter()  # changes in the hosts that are held beside expiring ones
    for job in (job for job in timeline.allocations if job.succeeds):
        last_left = max(old.end or timeline.end for old in job.succeeds)
        start = min(job.start, timeline.end)
        doubled[start] += job.hosts
        doubled[max(start, min(last_left, job.end or timeline.end, timeline.end))] -= job.hosts
    for span in itertools.chain.from_iterable(spans.values()):
        changes[span.start][span.cause] += hosts_per_replica
        changes[span.end][span.cause] -= hosts_per_replica
    ready_at = timeline.ready_at or timeline.end
    seconds, hosts = dict.fromkeys(CAUSES, 0.0), Counter[Cause | None]()
    idle_once_ready: Cause = "spares" if spans else "unknown"
    twice = 0
    for start, end in itertools.pairwise(sorted({*changes, *doubled, ready_at})):
        hosts.update(changes[start])
        twice += doubled[start]
        left = max(0, hosts[None])
        for cause in CAUSES:
            taken = min(left, hosts[cause])
            seconds[cause] += taken * (end - start)
            left -= taken
        idle: Cause = "startup" if start < ready_at else idle_once_ready
        seconds["moves"] += min(left, twice) * (end - start)
        seconds[idle] += max(0, left - twice) * (end - start)
    return seconds
