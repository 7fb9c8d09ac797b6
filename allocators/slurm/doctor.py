"""SLURM's half of `meshctl doctor`."""

import re
import shutil

from meshctl.allocators.slurm import launcher, queries
from meshctl.checkup import Checkup
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError

_OLDEST = (20, 11)  # the first with srun --overlap
_NODE_WAIT_SECONDS = 20
_JOB_OPTIONS = ("partition", "account", "qos", "reservation", "constraint", "gpus-per-node", "gres")


def examine(plan: Plan | None) -> Checkup:
    """Whether jobs can be submitted. That they cannot is a failure only if `plan` needs them."""
    needed = plan is not None and plan.config.allocator == "slurm"
    if not shutil.which("sbatch"):
        fix = "for a cluster, use its login host, or `module load slurm`"
        return Checkup("fail" if needed else "info", "SLURM", "sbatch is not on PATH", fix)
    try:
        partitions = queries.partitions()
        version = queries.run("sinfo", "--version").strip()
    except AllocationError as error:
        fix = "try `scontrol ping`, and check SLURM_CONF"
        return Checkup("fail" if needed else "warn", "SLURM", str(error).splitlines()[-1], fix)
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        fix = "it needs 20.11 or later"
        return Checkup("fail", "SLURM", f"{version} lacks srun --overlap", fix)
    names = ", ".join(partition.name for partition in partitions)
    return Checkup("ok", "SLURM", f"{version} answers; partitions: {names}")


def run_on_a_node(plan: Plan | None, script: str) -> str:
    """The output of a bash script in a one-minute job. MESHCTL_HOST is the node's name."""
    options = plan.config.slurm.options if plan else {}
    return queries.run(
        *("env", *(f"--unset={name}" for name in launcher.inherited_variables())),
        *("srun", "-N1", "-n1", "-t1", "-Jmeshctl-doctor", f"--immediate={_NODE_WAIT_SECONDS}"),
        *(f"--{name}={options[name]}" for name in _JOB_OPTIONS if name in options),
        *("--chdir=/", "bash", "-c", launcher.naming_its_host(script)),
    )
