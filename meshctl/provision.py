"""What a plan asks of an allocator."""

import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from meshctl import hostlist
from meshctl.allocators import Allocator, JobRequest
from meshctl.allocators.local import LocalAllocator
from meshctl.allocators.slurm import queries
from meshctl.allocators.slurm.batch import SlurmAllocator, StepAllocator
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError
from meshctl.store import history


def allocator_for(plan: Plan, folder: Path) -> Allocator:
    slurm = plan.config.slurm
    if plan.config.allocator == "local":
        return LocalAllocator(folder)
    if slurm.allocation != "new":
        return StepAllocator(folder, slurm.allocation)
    # Otherwise SLURM may put two of the jobs on one node, which would then fail together.
    apart = slurm.jobs == "per-replica" and "oversubscribe" not in slurm.options
    return SlurmAllocator(folder, {"exclusive": apart, **slurm.options})


def host_script(plan: Plan) -> str:
    lines = [
        "export MESHCTL_RUN_DIR=$PWD",
        'exec >>"logs/agent.$MESHCTL_HOST.log" 2>&1',
        f"cd {shlex.quote(plan.workdir)} || exit",
    ]
    for number, command in enumerate(plan.config.setup, 1):
        lines.append(f'{{ {command}\n}} || {{ echo "setup command {number} failed"; exit 1; }}')
    # Unbuffered, for the sake of the actor processes that it forks.
    return "\n".join([*lines, f"exec {shlex.quote(sys.executable)} -u -P -m meshctl.agent"])


def requests(
    plan: Plan, sizes: Sequence[int], earlier_hosts: int = 0, exclude: Sequence[str] = ()
) -> list[JobRequest]:
    script, name = host_script(plan), plan.config.name
    return [
        JobRequest(name, size, script, earlier_hosts + sum(sizes[:i]), tuple(exclude))
        for i, size in enumerate(sizes)
    ]


def hosts_to_avoid(plan: Plan, home: Path) -> list[str]:
    """Repeat offenders that the partition can do without. A check alone avoids nobody."""
    options = plan.config.slurm.options
    if plan.config.allocator != "slurm" or plan.check_only or not plan.can_grow:
        return []
    known = history.offences(home)
    if not history.to_avoid(known, known, 0):
        return []
    try:
        partitions = queries.partitions()
    except AllocationError:
        return []
    named = str(options.get("partition", "")).split(",")
    available = {
        host
        for partition in partitions
        if (partition.name in named if "partition" in options else partition.default)
        for host in partition.hosts
    }
    available -= set(hostlist.expand(str(options.get("exclude", ""))))
    return history.to_avoid(known, available, plan.hosts)
