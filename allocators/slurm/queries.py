"""Questions to SLURM. Each asks for a few named fields, since its JSON changes by version."""

import logging
import math
import os
import re
import shlex
import subprocess
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

from msgspec import Struct

from meshctl import hostlist, system
from meshctl.allocators import JobStatus
from meshctl.allocators.slurm import states
from meshctl.config.sbatch_options import parse_time
from meshctl.errors import AllocationError

log = logging.getLogger(__name__)

TIMEOUT = 60
_NO_LIMIT_SECONDS = 360 * 86400  # SLURM gives an unlimited job a year

_TRIES = 3  # of a command that a signal ends
_AWAY = re.compile(r"timed out|Unable to contact|Zero Bytes|temporarily|standby", re.IGNORECASE)
# The suffixes are those of power saving, reboots and backfill, none of which keeps a job away.
_TAKES_JOBS = re.compile(r"(idle|mix|alloc|comp|plnd|block)[-+~#!%@^]*")
_JOB_FIELDS = (
    "JobID:|,State:|,NodeList:|,TimeLeft:|,PreemptTime:|,Reason:|,exit_code:|,TimeUsed:|,"
    "EndTime:|,WorkDir:"
)
_GPU_COUNT = re.compile(r"\bgpu(?::[^:,(]+)?:([0-9]+)")
FORGOTTEN = JobStatus("ended", "GONE", forgotten=True)
# The controller answers this from memory, and no SQUEUE_* or SINFO_* variable alters it.
PING = ("scontrol", "show", "licenses")


class Partition(Struct, frozen=True):
    name: str
    default: bool
    hosts: tuple[str, ...]  # those that can take jobs
    gpus_per_node: int
    max_seconds: float


class SlurmNode(Struct, frozen=True):
    name: str
    gpus: int
    is_shared: bool  # jobs hold a part of it
    reason: str  # why it is drained or down


class ControllerAwayError(AllocationError):
    """slurmctld gave no answer. It may still act on the request."""


def failure(complaint: str) -> AllocationError:
    """The error for what one of SLURM's commands printed. Their exit status is always 1."""
    return ControllerAwayError(complaint) if _AWAY.search(complaint) else AllocationError(complaint)


def timed_out(program: str) -> ControllerAwayError:
    return ControllerAwayError(f"{program} gave no answer within {TIMEOUT} s")


def not_installed(program: str) -> AllocationError:
    fix = "use a SLURM login host, or `allocator: local`"
    return AllocationError(f"{program} is not on PATH; {fix}")


def run(*command: str) -> str:
    """The one door to SLURM's commands, all of which are safe to repeat."""
    for _ in range(_TRIES):
        done = _run_once(command)
        if done.returncode >= 0:
            break
        # When a job is cancelled, SLURM signals all its processes: this one too, if it is inside.
        log.info("%s %s", command[0], system.describe_exit(done.returncode))
    if done.returncode:
        ending = f"{command[0]} {system.describe_exit(done.returncode)}"
        raise failure(done.stderr.strip() or ending)
    return done.stdout


def _run_once(command: Sequence[str]) -> subprocess.CompletedProcess[str]:
    log.debug("running %s", shlex.join(command))
    try:
        return subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
            stdin=subprocess.DEVNULL,
            env=_without_formats() | {"SLURM_TIME_FORMAT": "%s"},
        )
    except FileNotFoundError:
        raise not_installed(command[0]) from None
    except OSError as error:
        raise AllocationError(f"cannot run {command[0]}: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise timed_out(command[0]) from None


def _without_formats() -> dict[str, str]:
    """The environment, less the user's own filters and formats, which would mislead us."""
    prefixes = ("SQUEUE_", "SINFO_", "SCANCEL_")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def _rows(output: str) -> list[str]:
    """With SLURM_CLUSTERS set, a line with the cluster's name can come first."""
    return [line for line in output.splitlines() if "|" in line]


def job_status(jobs: Sequence[str], folder: Path | None = None) -> dict[str, JobStatus]:
    """With `folder`, a job counts as forgotten unless it is this user's and was started there."""
    mine = ["--me"] if folder else []
    try:
        output = run("squeue", *mine, "-ah", "-t", "all", "-j", ",".join(jobs), "-O", _JOB_FIELDS)
    except AllocationError as error:
        if "Invalid job id" not in str(error):
            raise
        output = ""
    rows = [row for row in _rows(output) if not folder or _ends_in(row, folder)]
    try:
        found = dict(map(parse_job, rows))
    except (ValueError, IndexError):
        raise AllocationError(f"cannot make sense of squeue's answer: {output!r:.200}") from None
    return {job: found.get(job, FORGOTTEN) for job in jobs}


def _ends_in(row: str, folder: Path) -> bool:
    """A run folder's name is unique, whereas its path can differ from host to host."""
    return row.rstrip().endswith(f"/{folder.name}")


def parse_job(line: str) -> tuple[str, JobStatus]:
    """A row of _JOB_FIELDS. Those after the reason may be missing."""
    job, state, nodes, left, preempted, reason, *rest = (part.strip() for part in line.split("|"))
    state = state.split()[0].rstrip("+")
    if state in states.WAITING:
        reason = "" if reason == "None" else reason
        return job, JobStatus("pending", state, reason, hopeless=states.is_hopeless(reason))
    # A preempted job runs on through its grace time, but its hosts are as good as gone.
    if preempted[:1].isdigit():
        closing = state not in states.ENDED
        return job, JobStatus("ended", "PREEMPTED", end="preempted", closing=closing)
    if state in states.CLOSING:
        state = states.behind_closing(state, reason, exit_code=rest[0] if rest else "")
        # No hosts are given, as the list shrinks to the nodes that are not yet clean.
        return job, JobStatus("ended", state, reason, end=states.end_of(state), closing=True)
    hosts = tuple(hostlist.expand(nodes))
    if state in states.ENDED:
        return job, JobStatus("ended", state, reason, hosts, end=states.end_of(state))
    seconds_left, used = _seconds(left), None
    if len(rest) >= 4:  # the exit code, the time used, the end and the folder
        used = _seconds(rest[1]) or 0
        # TimeLeft goes by the limit, in whole minutes, but the end can be set to come sooner.
        if seconds_left is not None and state == "RUNNING" and rest[2].isdecimal():
            seconds_left = min(seconds_left, int(rest[2]) - time.time())
    in_prolog = reason == states.PROLOG
    return job, JobStatus("running", state, "", hosts, seconds_left, used, in_prolog=in_prolog)


def _seconds(field: str) -> float | None:
    """None for UNLIMITED, NOT_SET and the like."""
    if not field[:1].isdigit():
        return None
    seconds = parse_time(field) or 0
    return seconds if seconds < _NO_LIMIT_SECONDS else None


def jobs_in(folder: Path) -> dict[str, int]:
    """This user's live jobs that were started in `folder`, and their numbers of nodes."""
    rows = _rows(run("squeue", "--me", "-aho", "%i|%D|%Z"))
    ours = (row.split("|") for row in rows if _ends_in(row, folder))
    return {job: int(nodes) if nodes.isdecimal() else 0 for job, nodes, *_ in ours}


def describe_nodes(names: Iterable[str]) -> list[SlurmNode]:
    """Those that SLURM knows."""
    rows = _rows(run("sinfo", "-ahN", f"--nodes={hostlist.fold(names)}", "-o", "%N|%t|%G|%E"))
    fields = (row.split("|", 3) for row in dict.fromkeys(rows))  # a row for each partition
    return [
        SlurmNode(name, sum(map(int, _GPU_COUNT.findall(gres))), state.startswith("mix"), reason)
        for name, state, gres, reason in fields
    ]


def cluster_name() -> str:
    if found := re.search(r"(?m)^ClusterName\s*=\s*(\S+)", run("scontrol", "show", "config")):
        return found[1]
    raise AllocationError("`scontrol show config` names no cluster")


def switches() -> dict[str, str]:
    try:
        output = run("scontrol", "show", "topology")
    except AllocationError as error:
        log.info("placing hosts without their switches: %s", error)
        return {}
    leaves = re.findall(r"SwitchName=(\S+) Level=0\b.*?\bNodes=(\S+)", output)
    leaves += re.findall(r"BlockName=(\S+) .*?\bNodes=(\S+)", output)
    return {
        host: switch
        for switch, nodes in leaves
        if nodes != "(null)"
        for host in hostlist.expand(nodes)
    }


def partitions() -> list[Partition]:
    return parse_partitions(run("sinfo", "-ho", "%P|%a|%t|%l|%G|%N"))


def parse_partitions(output: str) -> list[Partition]:
    found: dict[str, Partition] = {}
    for line in _rows(output):
        marked, available, state, limit, gres, nodes = line.split("|")
        name = marked.rstrip("*")
        usable = available == "up" and _TAKES_JOBS.fullmatch(state)
        counts = _GPU_COUNT.findall(gres)
        before = found.get(name, Partition(name, False, (), 0, 0))
        found[name] = Partition(
            name,
            marked.endswith("*"),
            before.hosts + tuple(hostlist.expand(nodes) if usable else ()),
            max(before.gpus_per_node, sum(map(int, counts))),
            parse_time(limit) or math.inf,
        )
    return list(found.values())
