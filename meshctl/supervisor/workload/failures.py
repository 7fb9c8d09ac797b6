"""From workers' states to the one that is to blame. Pure."""

import re
import signal
from collections.abc import Collection, Mapping
from typing import TypeVar

from meshctl import system
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev

K = TypeVar("K")

# torch has no exception class for a collective's timeout. On gloo, the first error may come from
# another waiting rank, which sees only that its peer has closed the connection.
_TIMED_OUT = re.compile(r"timed out|timeout|(closed|reset) by peer", re.IGNORECASE)
_TAIL_LINES = 15
_MAX_ERROR = 300
# A peer can see a killed worker's sockets close, and raise, before its own agent sees it end.
_SILENT_DEATH_SECONDS = 1
_RECLAIM_SECONDS = 0.5
_EXIT_SECONDS = 3  # for a script that was over before another failed, to exit with its status


def describe(worker: ProcState, replica: int, rank: int, host: str) -> ev.ReplicaFailed:
    """The failure of a worker that has raised or exited."""
    if worker.error.strip():
        error = _exception_line(worker.error)
        summary, traceback = f"raised {error}", worker.error.rstrip()
        return ev.ReplicaFailed(replica, "exit", host, rank, summary, traceback, error=error)
    code = worker.exit_code or 0
    tail = "\n".join(worker.tail.strip().splitlines()[-_TAIL_LINES:])
    summary = system.describe_exit(code)
    return ev.ReplicaFailed(
        replica, "signal" if code < 0 else "exit", host, rank, summary, tail, exit_code=code
    )


def died_of(failure: ev.ReplicaFailed, number: int) -> bool:
    """Whether that signal killed the worker, or the script behind its wrapper."""
    return system.shell_status(failure.exit_code or 0) == system.shell_status(-number)


def is_a_timeout(failure: ev.ReplicaFailed) -> bool:
    """Whether it may be a collective's. gloo and the store raise, and NCCL's watchdog aborts."""
    return died_of(failure, signal.SIGABRT) or bool(_TIMED_OUT.search(failure.error))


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
    more = f" and {len(ranks) - 1} more" if len(ranks) > 1 else ""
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
    at = next((at for at, line in enumerate(lines) if not line[0].isspace()), len(lines) - 1)
    count = 2 if lines[at].endswith(":") else 1  # its message goes on in the next line
    return " ".join(line.strip() for line in lines[at : at + count])[:_MAX_ERROR]
