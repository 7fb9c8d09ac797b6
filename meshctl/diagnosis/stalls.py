"""Whether a run that stands still is hung, and how sure that is."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from meshctl import text
from meshctl.diagnosis import holdups, stacks
from meshctl.diagnosis.holdups import Holdup
from meshctl.diagnosis.records import Rank
from meshctl.diagnosis.results import Culprit, Diagnosis, Verdict
from meshctl.diagnosis.wording import Sentence

_STILL_SECONDS, _STILL_STEPS = 1.0, 3  # a rank stands still after the longer of these
_ALARM_STEPS, _ALARM_PAUSES = 10, 2  # times the usual step, and times the run's longest pause
# The least time before an alarm. An evaluation or a checkpoint that nothing marks must raise none.
_DEADLOCK_SECONDS = 5
_IDLE_SUSPECT_SECONDS = 20  # others wait for a rank that does nothing
_ALL_IDLE_SECONDS = 60
_WORKING_SECONDS = 300
_MAX_CULPRITS = 8


@dataclass(frozen=True)
class Stall:
    diagnosis: Diagnosis
    holdup: Holdup | None = None  # None if the run moves, or is in a phase
    seconds: float = 0
    is_alarming: bool = False
    is_idle: bool = False  # no suspect does any work


def usual_step(ranks: Sequence[Rank]) -> float | None:
    times = [rank.pace.step for rank in ranks if rank.pace]
    return statistics.median(times) if times else None


def patience(step: float | None) -> float:
    """The time after which a rank counts as standing still."""
    return max(_STILL_SECONDS, _STILL_STEPS * (step or 0))


def judge(ranks: Sequence[Rank], *, with_replicas: bool) -> Stall:
    step = usual_step(ranks)
    still = patience(step)
    held = {r.replica for r in ranks if not r.has_left and (r.is_stopped or r.still_for >= still)}
    if not held:
        return Stall(_moving(ranks, step))
    holdup = holdups.find([rank for rank in ranks if rank.replica in held], still)
    involved = [rank for rank in (*holdup.suspects, *holdup.waiters) if not rank.has_left]
    seconds = _longest_wait(holdup) or min((rank.still_for for rank in involved), default=0)
    has_stepped = any(rank.has_stepped for rank in involved)
    others_step = any(rank.has_stepped and rank.still_for < still for rank in ranks)
    # A rank that takes no steps and is not waited for, such as an evaluator, holds nothing up.
    if not (has_stepped or holdup.waiters) and others_step and holdup.kind != "stopped":
        return Stall(_moving([rank for rank in ranks if rank.still_for < still], step))
    replicas = {rank.replica for rank in holdup.suspects or involved}
    phase = next((r.phase for r in ranks if r.phase is not None and r.replica in replicas), None)
    if phase is not None and not _is_hopeless(holdup):
        summary = f"in the phase {phase!r}, with no step for {text.duration(seconds)}"
        return Stall(Diagnosis("healthy", summary, [], stacks.grouped(ranks)))

    is_idle = not any(_is_at_work(rank, still) for rank in _who_could_end(holdup))
    pause = max((rank.pace.longest_pause for rank in ranks if rank.pace), default=0)
    is_alarming = seconds >= _alarm_after(holdup, step, pause, is_idle, has_stepped)
    verdict: Verdict
    if is_alarming or _is_hopeless(holdup):
        verdict = "hung"
    elif not has_stepped and not (holdup.waiters and is_idle):
        verdict = "starting"
    else:
        verdict = "hung" if is_idle and seconds > pause else "slow"
    diagnosis = _in_words(holdup, seconds, verdict, with_replicas=with_replicas)
    diagnosis = replace(diagnosis, stacks=stacks.grouped(ranks, holdup.suspects))
    return Stall(diagnosis, holdup, seconds, is_alarming, is_idle)


def _longest_wait(holdup: Holdup) -> float:
    """Under torchft a waiter times out, discards its step and waits again: that is one wait."""
    absence = min((rank.still_for for rank in holdup.suspects), default=0)
    waits = (max(rank.still_for, min(rank.discarding_for, absence)) for rank in holdup.waiters)
    return max(waits, default=0)


def _is_hopeless(holdup: Holdup) -> bool:
    """Whether waiting longer cannot help."""
    return holdup.is_deadlock or holdup.kind == "stopped"


def _who_could_end(holdup: Holdup) -> list[Rank]:
    """The ranks whose work, if they do any, might end the hold-up."""
    if holdup.kind == "unseen":  # they may be at work in torch.distributed, as on a checkpoint
        return holdup.waiters
    if holdup.kind == "cycle" and not holdup.is_deadlock:  # by another thread
        return [r for r in (*holdup.suspects, *holdup.waiters) if r.sight and r.sight.threads]
    return holdup.suspects


def _is_at_work(rank: Rank, still: float) -> bool:
    return rank.still_for < still or bool(rank.sight and rank.sight.is_working)


def _alarm_after(
    holdup: Holdup, step: float | None, pause: float, is_idle: bool, has_stepped: bool
) -> float:
    if _is_hopeless(holdup):
        return _DEADLOCK_SECONDS
    if not (holdup.waiters or has_stepped):  # a script that is no trainer may never take a step
        return float("inf")
    if not is_idle:
        least = _WORKING_SECONDS
    elif has_stepped and holdup.kind not in ("alone", "unseen"):
        least = _IDLE_SUSPECT_SECONDS
    else:
        least = _ALL_IDLE_SECONDS
    return max(least, _ALARM_STEPS * (step or 0), _ALARM_PAUSES * pause)


def _in_words(
    holdup: Holdup, seconds: float, verdict: Verdict, *, with_replicas: bool
) -> Diagnosis:
    suspects, sentence = holdup.suspects, Sentence(holdup, seconds, with_replicas=with_replicas)
    places = [stacks.place_of(rank) for rank in suspects]
    # Where nobody waits, ranks in different places are no more to blame than in the same.
    are_alike = len(suspects) > 1 and (
        holdup.kind == "alone" or len(set(places)) < len(places) or len(places) > _MAX_CULPRITS
    )
    if verdict == "starting" and not holdup.waiters:
        place = f"; rank {suspects[0].rank} is in {places[0]}" if places and places[0] else ""
        return Diagnosis(verdict, f"no step has been seen in {text.duration(seconds)}{place}")
    if are_alike:
        return Diagnosis(verdict, sentence.whole(are_alike=True))
    culprits = [
        Culprit(rank.replica, rank.rank, rank.host, sentence.reason(rank), place)
        for rank, place in zip(suspects, places, strict=True)
    ]
    return Diagnosis(verdict, sentence.whole(are_alike=False), culprits)


def _moving(ranks: Sequence[Rank], step: float | None) -> Diagnosis:
    live = [rank for rank in ranks if not rank.has_left]
    groups = stacks.grouped(ranks)
    if not any(rank.has_stepped for rank in ranks):
        return Diagnosis("starting", "no step has been seen yet", [], groups)
    pace = f", at {text.precise_duration(step)} a step" if step else ""
    move = "moves" if len(live) == 1 else "move"
    return Diagnosis("healthy", f"{text.count(len(live), 'rank')} {move} on{pace}", [], groups)
