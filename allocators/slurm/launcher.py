"""The bash that starts a request's script on every node of a job."""

import os
import re
import shlex
from collections.abc import Sequence

from meshctl.allocators import bash

MAX_STEPS = 128
_RESTART_AFTER_SECONDS = 10
_MAX_RESTARTS = 100
_GAVE_UP_AFTER_SECONDS = 8  # srun waits MessageTimeout plus BatchStartTimeout for a node: 20 s
_INHERITED = re.compile(
    r"(SLURM_(?!CONF$|CONF_SERVER$|JWT$)|SLURMD_|SRUN_|SUBMITIT_|PMIX?_)"
    r"|(CUDA_VISIBLE_DEVICES|ROCR_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK)$"
)
_OF_THE_JOB = re.compile(
    r"SLURM_(ARRAY_\w+|SUBMIT_\w+|MEM_PER_\w+|CPUS_PER_\w+|GPUS|GPUS_PER_\w+|CLUSTER_NAME|RESTART_COUNT"
    r"|JOB_(NAME|ACCOUNT|PARTITION|QOS|RESERVATION|CPUS_PER_NODE|START_TIME|END_TIME))"
)


def inherited_variables() -> set[str]:
    """What a surrounding job put into the environment, which would alter a new job or step."""
    if "SLURM_JOB_ID" not in os.environ:
        return set()
    return {name for name in os.environ if _INHERITED.match(name)}


def restoring_the_jobs_variables(job: str) -> str:
    """Bash that gives a step the variables that describe `job`, if we are running inside it."""
    if os.environ.get("SLURM_JOB_ID") != job:
        return ""
    names = filter(_OF_THE_JOB.fullmatch, os.environ)
    return "".join(f"export {name}={shlex.quote(os.environ[name])}\n" for name in sorted(names))


def naming_its_host(script: str) -> str:
    return f"export MESHCTL_HOST=$SLURMD_NODENAME\n{script}"


def with_srun(script: str, hosts: str, options: Sequence[str], counting_gpus: str) -> str:
    """Start `script` as job steps on the hosts that the shell expression `hosts` lists.

    `counting_gpus` is bash that fills the array `gpus`, where steps must ask for them.
    """
    srun = shlex.join(
        ["srun", "--overlap", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--export=ALL"]
    )
    flags = shlex.join(["--cpu-bind=none", "--mpi=none", "--input=none", *options])
    return f"""\
{bash.holding(naming_its_host(script))}
declare -A gpus=()
{counting_gpus}
# A step dies as a whole when one of its nodes reboots, so each node gets its own,
# up to {MAX_STEPS} steps. A step that had come up is started again if it fails.
step() {{
    local IFS=, tries status host since count=0 wanted=()
    for host; do count=$((count + ${{gpus[$host]:-0}})); done
    ((${{#gpus[@]}} == 0)) || wanted=("--gpus=$count")
    for ((tries = 0; tries < {_MAX_RESTARTS}; tries++)); do
        since=$SECONDS
        {srun} \\
            "${{wanted[@]}}" {flags} \\
            --nodes=$# --ntasks=$# --ntasks-per-node=1 --nodelist="$*" \\
            bash -c "$host_script" && return
        status=$?
        # srun gives up on a node that is in a long prolog.
        if ((SECONDS - since >= {_GAVE_UP_AFTER_SECONDS})) && [[ ! -e ended ]]; then
            for host; do [[ -e hosts/$MESHCTL_JOB.$host.begun ]] || continue 2; done
        fi
        for host; do echo "$status" >"hosts/$MESHCTL_JOB.$host.exit"; done
        [[ -e hosts/$MESHCTL_JOB.$1.json && ! -e ended ]] || return
        sleep {_RESTART_AFTER_SECONDS}
    done
}}

trap '' USR1 USR2 # which are meant for the workers
hosts=({hosts})
size=$(((${{#hosts[@]}} + {MAX_STEPS - 1}) / {MAX_STEPS}))
for ((first = 0; first < ${{#hosts[@]}}; first += size)); do
    step "${{hosts[@]:first:size}}" &
done
wait"""
