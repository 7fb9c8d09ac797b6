"""When a worker that stands still is to be killed. Pure. Who is to blame is `diagnosis`'s part."""

import math
from collections.abc import Mapping
from typing import TypeVar

from meshctl import text
from meshctl.config.spec import Plan
from meshctl.diagnosis.records import INFERRED
from meshctl.diagnosis.stalls import Stall
from meshctl.remote.protocol import ProcState

K = TypeVar("K")

DEADLOCK_TIMEOUTS = 2  # hang_timeouts for which every worker must have waited
_PROOF_SECONDS = 30  # for which a deadlock must have lasted, unless hang_timeout is less


def stuck(
    replicas: Mapping[K, Mapping[int, ProcState]], plan: Plan, since_last_kill: float
) -> tuple[K, int, str] | None:
    """A worker whose time has run out, and how.

    A worker counts only from its first step on, so start-up and healing are never hangs, and time
    spent waiting for peers is not held against it. After a kill, those that the victim held up get
    time to show that they are alive.
    """
    limit = plan.config.recovery.hang_timeout
    if limit is None:
        return None
    live = {
        (replica, rank): worker
        for replica, workers in replicas.items()
        for rank, worker in workers.items()
        if worker.exit_code is None
    }
    for key, worker in live.items():
        overdue = _is_bound(worker, plan) and worker.silent_for > limit
        may_be_stopped_for = 0 if overdue else min(limit, plan.config.recovery.host_timeout)
        if worker.stopped_for > may_be_stopped_for:
            return *key, _symptom(worker, limit)
        if worker.phase_overdue:
            return *key, f"hung: its phase {worker.phase!r} has run past its timeout"
    since_phase = {replica: _since_phase(workers) for replica, workers in replicas.items()}
    armed = {k: w for k, w in live.items() if _is_bound(w, plan) and since_phase[k[0]] > limit}
    for key, worker in armed.items():
        if worker.silent_for > limit:
            return *key, _symptom(worker, limit)

    def furthest_behind(key: tuple[K, int]) -> tuple[int, float]:
        return armed[key].step or 0, -armed[key].busy_for

    # Who waits for another replica's phase may not be seen to wait.
    calm = min([since_last_kill, *since_phase.values()])
    busy = [key for key, worker in armed.items() if worker.busy_for > limit]
    if busy and calm > limit:
        key = min(busy, key=furthest_behind)
        return *key, _symptom(armed[key], limit)
    deadlock = DEADLOCK_TIMEOUTS * limit
    waiting = [worker.idle_for > deadlock for worker in armed.values()]
    if armed and len(armed) == len(live) and all(waiting) and calm > deadlock:
        key = min(armed, key=furthest_behind)
        return *key, f"hung: every worker has waited for {text.duration(armed[key].idle_for)}"
    return None


def _is_bound(worker: ProcState, plan: Plan) -> bool:
    """A script that reports steps has agreed to `hang_timeout`. For any other, its config must."""
    if worker.first_step is None:
        return False
    return worker.source not in INFERRED or (plan.sets_hang_timeout and worker.is_watched)


def _since_phase(workers: Mapping[int, ProcState]) -> float:
    agos = (worker.phase_ago for worker in workers.values())
    return min((ago for ago in agos if ago is not None), default=math.inf)


def _symptom(worker: ProcState, limit: float) -> str:
    """The most telling one. Its timers start moments apart, so any of them may run out first."""
    if worker.stopped_for:
        return f"hung: stopped by a signal for {text.duration(worker.stopped_for)}"
    if worker.silent_for > limit / 2:
        return f"hung: none of its threads ran for {text.duration(worker.silent_for)}"
    return f"hung: no step for {text.duration(worker.idle_for)}"


def beyond_doubt(stall: Stall, earlier: Stall | None, plan: Plan) -> str | None:
    """The symptom of a stall that is a hang by two looks alone, whatever the script reports."""
    recovery, holdup = plan.config.recovery, stall.holdup
    if not (recovery.hang_timeout and holdup and earlier and earlier.holdup):
        return None
    if earlier.seconds >= stall.seconds or earlier.diagnosis.stacks != stall.diagnosis.stacks:
        return None
    took = text.duration(stall.seconds)
    if holdup.is_deadlock and earlier.holdup.is_deadlock:
        is_due = stall.seconds >= min(recovery.hang_timeout, _PROOF_SECONDS)
        return f"hung: deadlocked for {took}" if is_due else None
    is_starting = not any(rank.has_stepped for rank in (*holdup.suspects, *holdup.waiters))
    is_idle = bool(holdup.waiters and holdup.suspects) and stall.is_idle and earlier.is_idle
    is_due = stall.seconds >= max(recovery.hang_timeout, recovery.start_timeout)
    if plan.sets_hang_timeout and is_starting and is_idle and is_due:
        return f"hung: no first step, and no work, for {took}"
    return None
