"""sbatch's options: which exist, which meshctl must set itself, and the forms of their values."""

import math
import re
import signal
from collections.abc import Mapping
from typing import NamedTuple

from meshctl import hostlist

Options = Mapping[str, str | bool]
"""Long option names, with hyphens. True stands for a flag."""

FLAGS = frozenset(
    {"contiguous", "exclusive", "get-user-env", "hold", "nice", "overcommit", "oversubscribe"}
    | {"propagate", "reboot", "spread-job", "stepmgr", "use-min-nodes"}
    | {"consolidate-segments", "spread-segments"}
)
"""Options that can stand without a value."""

KNOWN = FLAGS | frozenset(
    """account acctg-freq batch bb bbf begin cluster-constraint comment constraint
    core-spec cores-per-socket cpu-freq cpus-per-gpu cpus-per-task
    deadline delay-boot dependency distribution exclude export extra-node-info gpu-bind gpu-freq
    gpus-per-node gpus-per-socket gpus-per-task gres gres-flags hint job-name kill-on-invalid-dep
    licenses mail-type mail-user mcs-label mem mem-bind mem-per-cpu mem-per-gpu mem-update mincpus
    network nodefile nodelist oom-kill-step partition prefer priority profile qos reservation
    resources resv-ports segment signal sockets-per-node switches thread-spec threads-per-core time
    time-min tmp tres-bind tres-per-task wait-all-nodes wckey""".split()  # noqa: SIM905
)


def _by_name(reasons: Mapping[str, str]) -> dict[str, str]:
    """An entry for each name, from keys that list several."""
    return {name: why for names, why in reasons.items() for name in names.split()}


RESERVED = _by_name(
    {
        "nodes": "the mesh section sets the number of hosts",
        "ntasks ntasks-per-node ntasks-per-gpu ntasks-per-core ntasks-per-socket": (
            "each host runs one agent; set mesh.procs_per_host, and cpus_per_task for its CPUs"
        ),
        "gpus": "agents start host by host; use gpus_per_node",
        "output error input open-mode": "logs go to the run folder",
        "chdir": "set trainer.workdir",
        "requeue no-requeue no-kill": "meshctl replaces lost hosts and jobs itself",
        "container container-id container-type container-image container-mounts container-name": (
            "SLURM would run meshctl's own job script in the image; use the `container` section"
        ),
        "clusters": "run meshctl on a login host of that cluster",
        "array wrap wait parsable test-only quiet help usage version": (
            "meshctl submits one plain batch job and follows it"
        ),
    }
)
"""Options that a config may not set, each with the reason."""

FIRST_JOBS_ONLY = frozenset({"begin", "dependency", "hold"})
"""Options on when a run starts. They would only hold up a job that replaces or renews one."""

RESERVED_FOR_SRUN = _by_name(
    {
        "nodes ntasks ntasks-per-node nodelist nodefile exclude relative jobid multi-prog": (
            "meshctl starts one agent on each host"
        ),
        "output error input open-mode label pty": "logs go to the run folder",
        "chdir": "set trainer.workdir",
        "export": "agents need the job's variables; use trainer.env",
        "exclusive exact kill-on-bad-exit wait": "steps must share their hosts, and end apart",
        "signal": "set slurm.signal",
    }
)

EXCLUSIVE = (("mem", "mem-per-cpu", "mem-per-gpu"), ("cpus-per-task", "cpus-per-gpu"))
"""Groups of options of which sbatch takes at most one."""

_VARIABLES = {
    "array": "ARRAY_INX",
    "mem": "MEM_PER_NODE",
    "segment": "SEGMENT_SIZE",
    "switches": "REQ_SWITCH",
    "time": "TIMELIMIT",
}
_TIME = re.compile(r"(?:([0-9]+)-)?([0-9]+)(?::([0-9]+))?(?::([0-9]+))?")


def overriding_variables(options: Options) -> set[str]:
    """The SBATCH_* variables that would beat these options, or ours, in a script."""
    names = {*options, *RESERVED}
    names |= {rival for group in EXCLUSIVE if names & set(group) for rival in group}
    return {f"SBATCH_{_VARIABLES.get(name, name.upper().replace('-', '_'))}" for name in names}


def excluded_hosts(options: Options) -> list[str]:
    return hostlist.expand(str(options.get("exclude", "")))


def parse_time(value: str) -> float | None:
    """Seconds for any of SLURM's time formats, or None if `value` is not one."""
    if value.lower() in ("unlimited", "infinite", "-1"):
        return math.inf
    if not (match := _TIME.fullmatch(value)):
        return None
    days, *rest = match.groups()
    fields = [int(field) for field in rest if field is not None]
    # Without days, one or two fields start at the minutes. In every other form, at the hours.
    scales = (60, 1) if days is None and len(fields) < 3 else (3600, 60, 1)
    return int(days or 0) * 86400 + sum(f * s for f, s in zip(fields, scales, strict=False))


class TimeSignal(NamedTuple):
    number: int
    seconds: int  # before the time limit


def parse_signal(value: str) -> TimeSignal | None:
    """`[B:]SIGNAL[@SECONDS]`, or None if `value` is not that."""
    if not (match := re.fullmatch(r"(?:B:)?(?:SIG)?(\w+)(?:@([0-9]{1,5}))?", value.upper())):
        return None
    known = {
        name.removeprefix("SIG"): int(number) for name, number in signal.Signals.__members__.items()
    }
    known |= {str(int(number)): int(number) for number in signal.valid_signals()}
    return TimeSignal(known[match[1]], int(match[2] or 60)) if match[1] in known else None


def format_time(seconds: float) -> str:
    minutes, rest = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return (f"{days}-" if days else "") + f"{hours:02}:{minutes:02}:{rest:02}"
