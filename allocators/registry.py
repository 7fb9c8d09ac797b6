"""Which allocator a plan asks for."""

from pathlib import Path

from meshctl.allocators import Allocator
from meshctl.allocators.local import LocalAllocator
from meshctl.allocators.slurm.batch import BatchAllocator
from meshctl.allocators.slurm.steps import StepAllocator
from meshctl.config.spec import Plan


def possible_allocators(folder: Path, *, on_one_machine: bool) -> list[Allocator]:
    """Between them, these find and cancel the jobs of a run whose plan cannot be read."""
    local = LocalAllocator(folder)  # which also started any steps in an existing allocation
    return [local] if on_one_machine else [BatchAllocator(folder, {}), local]


def allocator_for(plan: Plan, folder: Path) -> Allocator:
    """The allocator whose jobs start in `folder`. Constructing it asks no scheduler anything."""
    slurm = plan.config.slurm
    if plan.config.allocator == "local":
        return LocalAllocator(folder)
    if slurm.allocation != "new":
        return StepAllocator(folder, slurm.allocation, slurm.srun)
    # Otherwise SLURM may put two of the jobs on one node, which would then fail together.
    apart = slurm.jobs == "per-replica" and "oversubscribe" not in slurm.options
    return BatchAllocator(folder, {"exclusive": apart, **slurm.options}, slurm.srun)
