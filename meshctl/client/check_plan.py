"""The plan of a run that only checks a fabric."""

import logging
import os
from collections.abc import Sequence

from msgspec.structs import replace

from meshctl import hostlist
from meshctl.allocators.slurm import gpus, queries, steps
from meshctl.config.load import load
from meshctl.config.spec import Plan
from meshctl.errors import AllocationError, ConfigError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_NAME = "rdma-check"
_MAX_NAME_CHARACTERS = 80  # of a config's name, which leaves room for ".check"
_START_SECONDS, _START_SECONDS_PER_HOST = 45, 0.25


def make(
    config: str | None, *, job: str | None, nodes: str | None, overrides: Sequence[str], full: bool
) -> Plan:
    """For a config's hosts, a job's, some nodes, the surrounding allocation or this machine."""
    if config:
        plan = load(config, overrides)
        # The trainer's NCCL settings still bear on the check.
        name = f"{plan.config.name[:_MAX_NAME_CHARACTERS]}.check"
        return replace(
            plan, config=replace(plan.config, name=name), check_only=True, full_check=full
        )
    settings: dict[str, object] = {"name": _NAME}
    job = os.environ.get("SLURM_JOB_ID") if job is None else job
    count = 1
    if nodes is not None:
        count = len(set(hostlist.expand(nodes)))
        if not count:
            raise ConfigError("--nodes is empty; give a host list, such as gpu[01-04]")
        settings |= {
            "allocator": "slurm",
            "slurm": {"nodelist": nodes, "time": "2h" if full else "15m"},
        }
    elif job is not None:
        if not job.isdecimal():
            raise ConfigError(f"--job takes a job's number, not {job!r}")
        count = len(steps.hosts_of(job))
        settings |= {"allocator": "slurm", "slurm": {"allocation": job}}
    # No setup runs here, so an agent that is slow to start is on a sick host.
    settings |= {
        "mesh": {"hosts_per_replica": count},
        "recovery": {"start_timeout": _START_SECONDS + count * _START_SECONDS_PER_HOST},
    }
    plan = replace(load(settings, overrides), check_only=True, full_check=full)
    return plan if nodes is None else _with_the_gpus(plan, nodes)


def _with_the_gpus(plan: Plan, nodes: str) -> Plan:
    """Nodes with GPUs are taken whole, with the CPUs and memory that testing those needs."""
    slurm = plan.config.slurm
    if gpus.are_requested(slurm.options) or "exclusive" in slurm.options:
        return plan
    found = []
    with tolerate(log, f"tell whether {nodes} have GPUs", AllocationError):
        found = queries.describe_nodes(hostlist.expand(nodes))
    counts = {node.gpus for node in found}
    if not any(counts):
        return plan
    if shared := [node.name for node in found if node.is_shared]:
        notice = (
            f"leaving the GPUs out, as other jobs use {hostlist.fold(shared)}; "
            "add --set slurm.exclusive=true to wait for them"
        )
        return replace(plan, notices=(*plan.notices, notice))
    options = {**slurm.options, "exclusive": True}
    if len(counts) == 1:  # some sites refuse a job that does not name its GPUs
        options["gpus-per-node"] = str(counts.pop())
    return replace(plan, config=replace(plan.config, slurm=replace(slurm, options=options)))
