"""Which of the hosts' alarms explains a failure. Pure."""

import re
import signal
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meshctl import hostlist
from meshctl.diagnosis.results import Diagnosis
from meshctl.remote.protocol import Raised
from meshctl.store import events as ev
from meshctl.store.records import Host, Replica
from meshctl.supervisor.workload import failures

# By which an alarm may precede the failure that it explains. A large process is slow to die.
_RELATED_SECONDS = 15
_SURENESS: tuple[ev.Cause, ...] = ("gpu", "memory", "gpu-contained", "script", "disk")
_OF_A_GPU: dict[str, ev.Cause] = {"leave": "gpu", "restart": "gpu-contained", "script": "script"}
# torch raises RuntimeError for a failed write, and other libraries have errors of their own.
_NOT_OF_FILES = re.compile(
    r"(Key|Index|Type|Value|Name|Attribute|Assertion|ZeroDivision|NotImplemented)Error\b"
)
# These follow the worker's own output, so they say who speaks.
_MORE_MEMORY = "meshctl: ask for more with slurm.mem, or use fewer workers or data loaders"
_NOT_MEMORY = "meshctl: no kill for lack of memory was seen"


class Clue(NamedTuple):
    host: str
    raised: Raised
    time: float  # when it was last seen

    @property
    def cause(self) -> ev.Cause:
        alarm = self.raised.alarm
        if self.raised.path:
            return "unknown" if self.raised.is_over else "disk"
        return "memory" if alarm.code == "memory-kill" else _OF_A_GPU.get(alarm.response, "unknown")


def best_clue(failure: ev.ReplicaFailed, replica: Replica, clues: Sequence[Clue]) -> Clue | None:
    """Of those from all hosts that train."""

    def rank(clue: Clue) -> tuple[int, bool, bool]:
        is_elsewhere = clue.host != failure.host, clue.host not in replica.hosts
        return _SURENESS.index(clue.cause), *is_elsewhere

    fitting = (c for c in clues if _is_near(c, failure, replica) and _fits(c, failure, replica))
    return min(fitting, key=rank, default=None)


def _is_near(clue: Clue, failure: ev.ReplicaFailed, replica: Replica) -> bool:
    """Only a worker that waited can have failed for what befell another host."""
    is_under_mpirun = len(replica.workers) == 1 and clue.host in replica.hosts
    if clue.host == failure.host or is_under_mpirun:
        return True
    has_a_culprit = bool(failure.diagnosis and failure.host)
    is_stall = clue.raised.alarm.code == "path-stalled"
    return _has_waited(failure) and not has_a_culprit and (is_stall or clue.host in replica.hosts)


def _fits(clue: Clue, failure: ev.ReplicaFailed, replica: Replica) -> bool:
    alarm = clue.raised.alarm
    is_recent = clue.time >= max(replica.started_at, failure.since - _RELATED_SECONDS)
    if clue.cause == "memory":
        return is_recent and (
            alarm.response == "script" or failures.died_of(failure, signal.SIGKILL)
        )
    if failures.died_of(failure, signal.SIGKILL) or failures.died_of(failure, signal.SIGTERM):
        return False  # neither a GPU nor a disk sends those
    match clue.cause:
        case "disk" if alarm.code == "path-stalled":
            return _has_waited(failure)
        case "disk":
            is_a_bug = _NOT_OF_FILES.match(failure.error) and "[Errno " not in failure.detail
            return failure.kind != "hang" and clue.host == failure.host and not is_a_bug
        case "script":  # a GPU reports some of these when a hung worker is killed
            return is_recent and failure.kind != "hang"
        case "gpu-contained":
            return is_recent
    return clue.cause == "gpu"


def _has_waited(failure: ev.ReplicaFailed) -> bool:
    return failure.kind == "hang" or failures.is_a_timeout(failure)


def unexplained(failure: ev.ReplicaFailed) -> ev.ReplicaFailed:
    if failures.died_of(failure, signal.SIGKILL):
        return replace(failure, detail=f"{failure.detail}\n{_NOT_MEMORY}".strip())
    return failure


def explained(
    failure: ev.ReplicaFailed, replica: Replica, clue: Clue, *, is_local: bool
) -> ev.ReplicaFailed:
    """`is_local` is whether some other host is free of the trouble with that path."""
    alarm, cause = clue.raised.alarm, clue.cause
    if cause == "disk" and is_local and clue.host in replica.hosts:
        cause = "local-disk"
    host, rank, summary = failure.host, failure.rank, f"{failure.summary}; {alarm.message}"
    if cause == "disk" and alarm.code == "path-stalled":
        where = f"on {clue.host}" if is_local else "on any host that was asked"
        host, rank, summary = "", None, f"{summary} {where}"
    elif clue.host != host:
        host, rank = clue.host, None
        summary = f"held it up, as {alarm.message}; a worker {failure.summary}"
    diagnosis = failure.diagnosis
    if diagnosis:
        diagnosis = replace(diagnosis, culprits=[c for c in diagnosis.culprits if c.host == host])
    advice = _MORE_MEMORY if cause == "memory" else ""
    return replace(
        failure,
        host=host,
        rank=rank,
        summary=summary,
        detail=f"{failure.detail}\n{advice}".strip("\n"),
        diagnosis=diagnosis,
        cause=cause,
        gpu=alarm.gpu,
    )


def with_stalled_paths(diagnosis: Diagnosis, hosts: Mapping[str, Host]) -> Diagnosis:
    """For a run that stands still. Where no host gets an answer, no rank is the culprit."""
    training = [host for host in hosts.values() if host.usable and host.group]
    stalled: dict[str, list[str]] = {}
    for host in training:
        for path, alarm in host.troubled_paths.items():
            if alarm.code == "path-stalled":
                stalled.setdefault(path, []).append(host.name)
    if not stalled or diagnosis.verdict == "healthy":
        return diagnosis
    path, names = next(iter(stalled.items()))
    summary = f"{diagnosis.summary}; {path} does not answer on {hostlist.brief(names)}"
    is_everywhere = len(names) == len(training) > 1
    return replace(diagnosis, summary=summary, culprits=[] if is_everywhere else diagnosis.culprits)
