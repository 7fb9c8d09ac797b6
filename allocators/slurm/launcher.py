"""The bash that starts a request's script on every host of a job."""

import shlex
from collections.abc import Sequence

MAX_STEPS = 128
_REVIVE_AFTER_SECONDS = 10
_REVIVALS = 100


def _holding(script: str) -> str:
    """Bash that puts `script`, unchanged, into $host_script."""
    end = "END_OF_HOST_SCRIPT"
    while end in script:
        end += "_"
    return f"IFS= read -r -d '' host_script <<'{end}'\n{script}\n{end}\n"


def with_srun(script: str, hosts: str, options: Sequence[str]) -> str:
    """Start `script` as job steps on the hosts that the shell expression `hosts` lists."""
    srun = shlex.join(
        ["srun", "--overlap", "--kill-on-bad-exit=0", "--wait=0", "--no-kill", "--export=ALL"]
    )
    flags = shlex.join(["--cpu-bind=none", "--mpi=none", "--input=none", *options])
    named = "export MESHCTL_HOST=$SLURMD_NODENAME\n" + script
    return f"""\
{_holding(named)}
# A step dies as a whole when one of its nodes reboots, so each node gets its own,
# up to {MAX_STEPS} steps. A step that had come up is started again if it fails.
step() {{
    local IFS=, tries status host
    for ((tries = 0; tries < {_REVIVALS}; tries++)); do
        {srun} \\
            {flags} \\
            --nodes=$# --ntasks=$# --ntasks-per-node=1 --nodelist="$*" \\
            bash -c "$host_script" && return
        status=$?
        for host; do echo "$status" >"hosts/$MESHCTL_JOB.$host.exit"; done
        [[ -e hosts/$MESHCTL_JOB.$1.json && ! -e ended ]] || return
        sleep {_REVIVE_AFTER_SECONDS}
    done
}}

hosts=({hosts})
size=$(((${{#hosts[@]}} + {MAX_STEPS - 1}) / {MAX_STEPS}))
for ((first = 0; first < ${{#hosts[@]}}; first += size)); do
    step "${{hosts[@]:first:size}}" &
done
wait"""


def on_this_machine(script: str, hosts: Sequence[str]) -> str:
    """Start `script` once for each name in `hosts`."""
    return f"""\
{_holding(script)}
# Stay until every host has gone, so that the job's end means that they all have.
trap : TERM
for host in {shlex.join(hosts)}; do
    (
        trap : TERM
        MESHCTL_HOST=$host bash -c "$host_script" || echo $? >"hosts/$MESHCTL_JOB.$host.exit"
    ) &
done
until wait; do :; done"""
