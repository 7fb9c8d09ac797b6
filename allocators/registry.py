"""Which allocator a plan asks for."""

from pathlib import Path

from meshctl.allocators import Allocator
from meshctl.allocators.local import LocalAllocator
from meshctl.allocators.slurm.batch import BatchAllocator
from meshctl.allocators.slurm.steps import StepAllocator
from meshctl.config.spec import Plan


def allocator_for(plan: Plan, folder: Path) -> Allocator:
    """The allocator whose jobs start in `folder`. Constructing it asks no scheduler anything."""
    slurm = plan.config.slurm
    if plan.config.allocator == "local":
        return LocalAllocator(folder)
    if slurm.allocation != "new":
        return StepAllocator(folder, slurm.allocation)
    # Otherwise SLURM may put two of the jobs on one node, which would then fail together.
    apart = slurm.jobs == "per-replica" and "oversubscribe" not in slurm.options
    return BatchAllocator(folder, {"exclusive": apart, **slurm.options})
