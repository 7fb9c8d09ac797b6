"""From workers' states to the one that is to blame. Pure."""

import signal
from collections.abc import Collection, Mapping
from typing import TypeVar

from meshctl import system, text
from meshctl.config.spec import RecoveryConfig
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev

K = TypeVar("K")

_TAIL_LINES = 15
_MAX_ERROR = 300
# A peer can see a killed worker's sockets close, and raise, before its own agent sees it end.
_SILENT_DEATH_SECONDS = 1
_RECLAIM_SECONDS = 0.5
_EXIT_SECONDS = 3  # for a script that was over before another failed, to exit with its status
_MORE_MEMORY = "ask for more with slurm.mem, or use fewer workers or data loaders"
_OUT_OF_MEMORY = f"The kernel killed a process on that host for lack of memory; {_MORE_MEMORY}."
_KILLED = f"Unless somebody sent that SIGKILL, it may have run out of memory; {_MORE_MEMORY}."
DEADLOCK_TIMEOUTS = 2  # hang_timeouts for which every worker must have waited


def describe(worker: ProcState, replica: int, rank: int, host: str) -> ev.ReplicaFailed:
    """The failure of a worker that has raised or exited."""
    if worker.error.strip():
        error = _exception_line(worker.error)
        summary, traceback = f"raised {error}", worker.error.rstrip()
        return ev.ReplicaFailed(replica, "exit", host, rank, summary, traceback, error=error)
    code = worker.exit_code or 0
    tail = "\n".join(worker.tail.strip().splitlines()[-_TAIL_LINES:])
    summary = system.describe_exit(code)
    if system.shell_status(code) == system.shell_status(-signal.SIGKILL):  # a wrapper's, too
        tail = f"{tail}\n{_OUT_OF_MEMORY if worker.out_of_memory else _KILLED}".strip()
    return ev.ReplicaFailed(
        replica, "signal" if code < 0 else "exit", host, rank, summary, tail, exit_code=code
    )


def may_be_too_soon(workers: Collection[ProcState]) -> bool:
    """Whether the true cause of a failure may be about to show."""
    failed_for = max((worker.failed_for or 0 for worker in workers), default=0)
    # A scheduler that takes a host back signals its workers and its agent in no order.
    if any(worker.exit_code == -signal.SIGTERM for worker in workers):
        return failed_for < _RECLAIM_SECONDS
    leaving = (w for w in workers if w.exit_code is None and w.failed_for is None and w.over_for)
    return failed_for < _EXIT_SECONDS and any((w.over_for or 0) > failed_for for w in leaving)


def early_leavers(workers: Mapping[int, ProcState], failed_for: float) -> str:
    """An ending for a failure's summary. Those that left with status 0 may be its true cause."""
    ranks = [
        rank
        for rank, worker in workers.items()
        # A peer sees the sockets close before the agent sees the end.
        if worker.exit_code == 0 and (worker.over_for or 0) + _SILENT_DEATH_SECONDS > failed_for
    ]
    if not ranks:
        return ""
    more = f" and {len(ranks) - 1} more" if ranks[1:] else ""
    return f", after rank {min(ranks)}{more} had left with status 0"


def first_to_fail(failed: Mapping[K, ProcState]) -> K:
    def age(key: K) -> float:
        head_start = 0 if failed[key].error else _SILENT_DEATH_SECONDS
        return (failed[key].failed_for or 0) + head_start

    return max(failed, key=age)


def _exception_line(traceback: str) -> str:
    last = traceback.rpartition("Traceback (most recent call last):")[2]
    lines = [line for line in last.splitlines() if line.strip()]
    if not lines:  # the error's own message ends with those words
        return traceback.strip().splitlines()[-1][:_MAX_ERROR]
    return next((line for line in lines if not line[0].isspace()), lines[-1].strip())[:_MAX_ERROR]


def stuck(
    workers: Mapping[K, ProcState], recovery: RecoveryConfig, since_last_kill: float
) -> tuple[K, str] | None:
    """The one worker to kill as hung, and why.

    A worker counts only from its first step on, so start-up and healing are never hangs, and time
    spent waiting for peers is not held against it. After a kill, those that the victim held up get
    time to show that they are alive.
    """
    limit = recovery.hang_timeout
    if limit is None:
        return None
    live = {key: worker for key, worker in workers.items() if worker.exit_code is None}
    for key, worker in live.items():
        overdue = worker.first_step is not None and worker.silent_for > limit
        if worker.stopped_for > (0 if overdue else min(limit, recovery.host_timeout)):
            return key, _symptom(worker, limit)
    armed = {key: worker for key, worker in live.items() if worker.first_step is not None}
    for key, worker in armed.items():
        if worker.silent_for > limit:
            return key, _symptom(worker, limit)

    def furthest_behind(key: K) -> tuple[int, float]:
        return armed[key].step or 0, -armed[key].busy_for

    busy = [key for key, worker in armed.items() if worker.busy_for > limit]
    if busy and since_last_kill > limit:
        key = min(busy, key=furthest_behind)
        return key, _symptom(armed[key], limit)
    deadlock = DEADLOCK_TIMEOUTS * limit
    waiting = [worker.idle_for > deadlock for worker in armed.values()]
    if armed and len(armed) == len(live) and all(waiting) and since_last_kill > deadlock:
        key = min(armed, key=furthest_behind)
        return key, f"hung: every worker has waited for {text.duration(armed[key].idle_for)}"
    return None


def _symptom(worker: ProcState, limit: float) -> str:
    """The most telling one. Its timers start moments apart, so any of them may run out first."""
    if worker.stopped_for:
        return f"hung: stopped by a signal for {text.duration(worker.stopped_for)}"
    if worker.silent_for > limit / 2:
        return f"hung: none of its threads ran for {text.duration(worker.silent_for)}"
    return f"hung: no step for {text.duration(worker.idle_for)}"
