"""Questions to SLURM. Each asks for a few named fields, since its JSON changes by version."""

import math
import os
import re
import subprocess
from collections.abc import Sequence

from msgspec import Struct

from meshctl import hostlist
from meshctl.allocators import JobStatus
from meshctl.config.sbatch_options import parse_time
from meshctl.errors import AllocationError

TIMEOUT = 60
_NO_LIMIT_SECONDS = 360 * 86400  # SLURM gives an unlimited job a year

_WAITING = {"PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_FED", "REQUEUE_HOLD", "RESV_DEL_HOLD"}
_WAITING |= {"SPECIAL_EXIT", "EXPEDITING"}
_CLOSING = {"COMPLETING", "STAGE_OUT"}
_ENDED = {"BOOT_FAIL", "CANCELLED", "COMPLETED", "DEADLINE", "FAILED", "NODE_FAIL"}
_ENDED |= {"OUT_OF_MEMORY", "PREEMPTED", "REVOKED", "TIMEOUT"}
_HOPELESS = re.compile(
    r"Partition(Config|NodeLimit|TimeLimit)|DependencyNeverSatisfied|BadConstraints|MaxMemPerLimit"
    r"|Invalid(Account|QOS)|(Account|QOS)NotAllowed|QOSMin|(QOS|Assoc)Max\w*Per(Job|Node)(Limit)?$"
)
# The suffixes are those of power saving, reboots and backfill, none of which keeps a job away.
_TAKES_JOBS = re.compile(r"(idle|mix|alloc|comp|plnd|block)[-+~#!%@^]*")
_JOB_FIELDS = "JobID:|,State:|,NodeList:|,TimeLeft:|,PreemptTime:|,Reason:"


class Partition(Struct, frozen=True):
    name: str
    default: bool
    hosts: tuple[str, ...]  # those that can take jobs
    gpus_per_node: int
    max_seconds: float


def run(*command: str) -> str:
    """The one door to SLURM's commands."""
    try:
        done = subprocess.run(
            command,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=TIMEOUT,
            stdin=subprocess.DEVNULL,
            env=_without_formats(),
        )
    except FileNotFoundError:
        raise AllocationError(
            f"{command[0]} is not on PATH; use a SLURM login host, or `allocator: local`"
        ) from None
    except subprocess.TimeoutExpired:
        raise AllocationError(f"{command[0]} gave no answer within {TIMEOUT} s") from None
    if done.returncode:
        raise AllocationError(done.stderr.strip() or f"{command[0]} exited {done.returncode}")
    return done.stdout


def _without_formats() -> dict[str, str]:
    """The environment, less the user's own filters and formats, which would mislead us."""
    prefixes = ("SQUEUE_", "SINFO_", "SCANCEL_", "SLURM_TIME_FORMAT")
    return {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}


def _rows(output: str) -> list[str]:
    """With SLURM_CLUSTERS set, a line with the cluster's name can come first."""
    return [line for line in output.splitlines() if "|" in line]


def job_status(jobs: Sequence[str]) -> dict[str, JobStatus]:
    """A job that the controller has forgotten counts as ended."""
    try:
        output = run("squeue", "-ah", "-t", "all", "-j", ",".join(jobs), "-O", _JOB_FIELDS)
    except AllocationError as error:
        if "Invalid job id" not in str(error):
            raise
        output = ""
    found = dict(map(parse_job, _rows(output)))
    return {job: found.get(job, JobStatus("ended", "GONE")) for job in jobs}


def parse_job(line: str) -> tuple[str, JobStatus]:
    job, state, nodes, left, preempted, reason = (field.strip() for field in line.split("|", 5))
    state = state.split()[0].rstrip("+")
    if state in _WAITING:
        reason = "" if reason == "None" else reason
        return job, JobStatus("pending", state, reason, hopeless=bool(_HOPELESS.match(reason)))
    # A preempted job runs on through its grace time, but its hosts are as good as gone.
    if preempted[:1].isdigit():
        return job, JobStatus("ended", "PREEMPTED", closing=state not in _ENDED)
    if state in _ENDED | _CLOSING:
        state = "TIMEOUT" if reason == "TimeLimit" else state
        return job, JobStatus("ended", state, reason, closing=state in _CLOSING)
    seconds = parse_time(left) or 0 if left[:1].isdigit() else math.inf
    hosts = tuple(hostlist.expand(nodes))
    return job, JobStatus(
        "running", state, hosts=hosts, seconds_left=seconds if seconds < _NO_LIMIT_SECONDS else None
    )


def jobs_in(folder: str) -> list[str]:
    """This user's live jobs whose working folder is `folder`."""
    rows = (line.partition("|") for line in _rows(run("squeue", "--me", "-aho", "%i|%Z")))
    return [job for job, _, workdir in rows if workdir == folder]


def switches() -> dict[str, str]:
    try:
        output = run("scontrol", "show", "topology")
    except AllocationError:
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
        counts = re.findall(r"\bgpu(?::[^:,(]+)?:([0-9]+)", gres)
        before = found.get(name, Partition(name, False, (), 0, 0))
        found[name] = Partition(
            name,
            marked.endswith("*"),
            before.hosts + tuple(hostlist.expand(nodes) if usable else ()),
            max(before.gpus_per_node, sum(map(int, counts))),
            parse_time(limit) or math.inf,
        )
    return list(found.values())
