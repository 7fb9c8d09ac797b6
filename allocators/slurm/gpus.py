"""Giving each agent's step the GPUs that its job holds on its node.

A step that names no GPUs copies its job's request. That is right for a request for each node, and
for no other: the step gets none that the job holds through `--exclusive` alone, one task's share of
`--gpus-per-task`, and with `--gpus` it cannot start.
"""

import shlex
from collections.abc import Sequence

from meshctl.config.sbatch_options import Options

_REQUESTS = ("gres", "gpus", "gpus-per-node", "gpus-per-task", "gpus-per-socket", "tres-per-task")
_TRIES = 5  # of scontrol, each of which waits for the controller by itself

# `scontrol --details` has a line such as `Nodes=a[1-2] CPU_IDs=0-7 GRES=gpu:h100:8(IDX:0-7)`.
_COUNTING = rf"""count_gpus() {{
    local tries shown line nodes rest count host
    local of_nodes='^Nodes=([^ ]+) .*GRES=(.*)'
    local of_gpus='(^|,)gpu(:[^:,(]+|:\(null\))?:([0-9]+)([(,].*|$)'
    for ((tries = 0; tries < {_TRIES}; tries++)); do
        shown=$(scontrol --details show job "$1") && break
    done
    [[ $shown =~ TresPerNode=[^[:space:]]*gpu ]] && return
    while read -r line; do
        [[ $line =~ $of_nodes ]] || continue
        nodes=${{BASH_REMATCH[1]}} rest=${{BASH_REMATCH[2]}} count=0
        while [[ $rest =~ $of_gpus ]]; do
            count=$((count + BASH_REMATCH[3])) rest=${{BASH_REMATCH[4]}}
        done
        ((count)) || continue
        for host in $(scontrol show hostnames "$nodes"); do gpus[$host]=$count; done
    done <<<"$shown"
    # srun would take these for a second request.
    ((${{#gpus[@]}} == 0)) || unset SLURM_GPUS_PER_SOCKET SLURM_GPUS_PER_TASK
}}
"""


def are_requested(options: Options) -> bool:
    """Whether these options of sbatch or srun say which GPUs are wanted, or that none are."""
    return any(
        name.startswith("gpus") or "gpu" in str(options[name]) or options[name] == "none"
        for name in _REQUESTS
        if name in options
    )


def counting_in(job: str, srun: Sequence[str]) -> str:
    """Bash that fills the array `gpus` for a job that exists, by host."""
    if _are_chosen_by(srun):
        return ""
    return f"{_COUNTING}count_gpus {shlex.quote(job)}\n"


def counting_in_new_job(options: Options, srun: Sequence[str]) -> str:
    """As `counting_in`, for a batch script. A job with no GPUs does not ask the controller."""
    # With one task on each node, a task's GPUs are the node's.
    if _are_chosen_by(srun) or (are_requested(options) and "gpus-per-socket" not in options):
        return ""
    # The variable tells only of the first node. A site can make any job exclusive.
    condition = "" if options.get("exclusive") else "[[ -z $SLURM_JOB_GPUS ]] || "
    return f'{_COUNTING}{condition}count_gpus "$SLURM_JOB_ID"\n'


def _are_chosen_by(srun: Sequence[str]) -> bool:
    parts = (option.removeprefix("--").partition("=") for option in srun)
    return are_requested({name: value for name, _, value in parts})
