"""What the ends of its jobs say about a run that no supervisor has ended."""

import logging
import re
from collections.abc import Mapping

from msgspec.structs import replace

from meshctl.allocators import JobStatus
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store import events as ev
from meshctl.store import logs
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)

_MAX_LOGS_TRIED = 50
_WORDS = {
    "cancelled": "was cancelled",
    "time-limit": "reached its time limit",
    "preempted": "was preempted",
    "node-failure": "was ended by a node's failure",
    "unknown": "has ended, for an unknown reason",
}


def last_jobs(state: State, found: Mapping[str, JobStatus]) -> dict[str, JobStatus]:
    """Of jobs that have all ended, those on which the run rested last. Never empty."""
    kept = [job for job in state.jobs.values() if not job.released] or list(state.jobs.values())
    last = [job for job in kept if job.live] or kept[-1:]
    statuses = {}
    for job in last:
        seen = found[job.id]
        # The journal remembers an end for longer than the scheduler does.
        if job.end and seen.end == "unknown":
            seen = replace(seen, end=job.end)
        statuses[job.id] = seen
    return statuses


def in_words(last: Mapping[str, JobStatus]) -> str:
    job, seen = _decisive(last)
    return f"job {job} {_WORDS.get(seen.end, f'ended ({seen.state})')}"


def ending(folder: RunFolder, state: State, last: Mapping[str, JobStatus]) -> ev.Ending:
    cause, code = in_words(last), AllocationError.exit_code
    if _decisive(last)[1].end in ("cancelled", "time-limit"):
        return ev.Ending("stopped", code, cause)
    if any(seen.failed_prologs for seen in last.values()):
        hint = "SLURM has drained the node, as `sinfo -R` shows; run again, and tell the site"
        return ev.Ending("failed", code, cause, hint)
    detail = host_logs(folder)
    if not state.supervisor and (failed := _failed_script(folder)):
        cause = failed
    elif not state.supervisor:
        cause += " before any supervisor came up"
        if not detail:
            cause += f" and left no log; can the nodes see {folder.path}? Set MESHCTL_HOME"
    return ev.Ending("failed", code, cause, detail)


def _decisive(last: Mapping[str, JobStatus]) -> tuple[str, JobStatus]:
    """The job that best explains the end: cancelled, or else with a failed prolog, or newest."""
    cancelled = [item for item in last.items() if item[1].end == "cancelled"]
    unprepared = [item for item in last.items() if item[1].failed_prologs]
    return (cancelled or unprepared or list(last.items()))[-1]


def _failed_script(folder: RunFolder) -> str | None:
    """How the job's script ended on the first host where it never got as far as the agent."""
    with tolerate(log, "read how the hosts' scripts ended", OSError):
        for path in sorted(folder.hosts.glob("*.exit")):
            host = path.stem.partition(".")[2]
            output = folder.log("agent", host)
            if output.exists() and not path.with_suffix(".json").exists():
                status, last_line = path.read_text().strip(), logs.tail(output, 1)
                return f"{host} exited with status {status} before its agent started: {last_line}"
    return None


def host_logs(folder: RunFolder) -> str:
    """The end of the first log that complains, or else of the first that says anything."""
    patterns = ("logs/supervisor.*", "logs/agent.*", "jobs/*.out")
    with tolerate(log, "list the run's logs", OSError):
        paths = [path for pattern in patterns for path in sorted(folder.path.glob(pattern))]
        ends = {path: logs.tail(path) for path in paths[:_MAX_LOGS_TRIED]}
        complaining = (path for path, end in ends.items() if re.search("Z (WARNING|ERROR) ", end))
        for path in (*complaining, *filter(ends.get, ends)):
            return f"{path}:\n{ends[path]}"
    return ""
