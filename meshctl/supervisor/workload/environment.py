"""The variables that a worker starts with."""

import json
import os
import re
import signal
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshctl import variables
from meshctl.config.spec import Plan
from meshctl.remote import torch_env
from meshctl.remote.host import RemoteHost
from meshctl.store.records import Replica
from meshctl.supervisor.context import Context
from meshctl.supervisor.workload import command, timeouts
from meshctl.worker import proxies
from meshctl.worker.place import Place

_QUORUM_RETRY_SECONDS = 0.25
_USUAL_HANG_SECONDS = 600  # stands in for a hang_timeout that is off
_RESTART_SECONDS = 60
_MOVE_TIMEOUTS = 6  # host_timeouts to lose a host, elect a supervisor and start a lighthouse


@dataclass(frozen=True)
class Start:
    """One start of a replica: where its workers go, and where they meet."""

    replica: Replica
    hosts: Sequence[RemoteHost]
    counts: Sequence[int]  # of workers, for each host
    port: int  # of the store, on the first host

    def nodes(self) -> list[int]:
        """For each rank, the number of its host."""
        return [node for node, count in enumerate(self.counts) for _ in range(count)]


def placeholders(context: Context, start: Start, node: int) -> dict[str, object]:
    return {
        **_placeholders_of_the_run(context),
        "replica": start.replica.index,
        "master_addr": start.hosts[0].address.ip,
        "master_port": start.port,
        "node_rank": node,
        "nodes": len(start.hosts),
        "procs_per_host": start.counts[node],
    }


def _placeholders_of_the_run(context: Context) -> dict[str, object]:
    return {"replicas": context.config.mesh.replicas, "run_dir": context.folder.path}


def own_port(context: Context, replica: Replica) -> int:
    """The MASTER_PORT that the user has chosen, or 0."""
    assert context.config.trainer
    template = context.config.trainer.env.get("MASTER_PORT", "")
    port = template.replace("{replica}", str(replica.index))
    return int(port) if re.fullmatch("[0-9]+", port) else 0


def of_a_host(context: Context, procs: int) -> dict[str, str]:
    """What all workers on a host share. A variable that the user has set is left alone."""
    plan, own = context.plan, context.config.trainer.env if context.config.trainer else {}
    env = {name: value for name, value in _defaults(plan, procs).items() if name not in os.environ}
    if not command.users_python(plan):
        env["PATH"] = (
            f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}"
        )
    values = _placeholders_of_the_run(context)
    return env | {n: command.fill(v, values) for n, v in own.items() if not command.varies(v)}


def _defaults(plan: Plan, procs: int) -> dict[str, str]:
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "RUST_LOG": "warn"}
    if procs > 1 or (plan.on_one_machine and plan.hosts > 1):
        defaults["OMP_NUM_THREADS"] = "1"
    if plan.config.lighthouse:
        # After an error in any group, NCCL's watchdog sleeps for four times this, which holds up
        # the next group. And where dumps are on, its monitor ends the process 8 minutes later.
        defaults["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "10"
        defaults["TORCH_NCCL_DUMP_ON_TIMEOUT"] = "0"
        # Survivors must outwait a hung peer and a silent host, or their state dies with them.
        recovery = plan.config.recovery
        deadlock = timeouts.DEADLOCK_TIMEOUTS * (recovery.hang_timeout or _USUAL_HANG_SECONDS)
        outage = recovery.replace_timeout + _MOVE_TIMEOUTS * recovery.host_timeout
        patience = max(deadlock + _RESTART_SECONDS, outage)
        defaults["TORCHFT_QUORUM_TIMEOUT_SEC"] = str(round(patience))
        # torchft spreads its retries evenly over the timeout.
        defaults["TORCHFT_QUORUM_RETRIES"] = str(round(patience / _QUORUM_RETRY_SECONDS))
    return defaults


def of_each_rank(
    context: Context, start: Start, relay_ports: Mapping[str, int]
) -> list[dict[str, str]]:
    trainer, master, nodes = context.config.trainer, start.hosts[0].address.ip, start.nodes()
    assert trainer
    ranks = torch_env.rank_variables(start.counts, master, start.port)
    tasks = context.allocator.task_variables([host.name for host in start.hosts], start.counts)
    common, direct = _of_a_replica(context, start), _past_the_proxy(context)
    run, found = context.folder.path.name, []
    shared = {procs: of_a_host(context, procs) for procs in set(start.counts)}
    values = (placeholders(context, start, node) for node in range(len(start.hosts)))
    filled = [{n: command.fill(v, here) for n, v in trainer.env.items()} for here in values]
    for rank, (node, torchrun) in enumerate(zip(nodes, ranks, strict=True)):
        host, procs, local = start.hosts[node], start.counts[node], int(torchrun["LOCAL_RANK"])
        place = Place(rank, len(nodes), local, procs, len(start.hosts), master, start.port, run)
        error_file = context.folder.logs / f"replica{start.replica.index}.rank{rank}.error.json"
        env = {
            **shared[procs],
            **(tasks[rank] if tasks and trainer.backend != "mpi" else {}),
            **torchrun,
            **common,
            "TORCHELASTIC_ERROR_FILE": str(error_file),
            variables.ADDRESS: host.address.ip,
            variables.PLACE: str(place),
        }
        if context.config.lighthouse:
            env["TORCHFT_LIGHTHOUSE"] = f"http://127.0.0.1:{relay_ports[host.name]}"
        found.append(env | filled[node] | direct)
    return found


def _of_a_replica(context: Context, start: Start) -> dict[str, str]:
    config, plan, replica = context.config, context.plan, start.replica
    env = {
        "TORCHELASTIC_RESTART_COUNT": str(replica.incarnation),
        "TORCHELASTIC_MAX_RESTARTS": str(config.recovery.max_restarts),
        "TORCHELASTIC_RUN_ID": context.folder.path.name,
        "TORCHELASTIC_SIGNALS_TO_HANDLE": signal.SIGTERM.name,
        "REPLICA_GROUP_ID": str(replica.index),
        "NUM_REPLICA_GROUPS": str(config.mesh.replicas),
        variables.BACKEND: context.state.backend or "",
        variables.PATIENCE: str(config.recovery.hang_timeout or "inf"),
    }
    if config.recovery.stragglers != "off" and (len(start.nodes()) > 1 or len(plan.groups) > 1):
        env[variables.TIME_WAITS] = "1"
    if config.trainer and config.trainer.warm_start:
        env[variables.WARM] = "1"
    if context.state.updates.must_heal(replica):
        env[variables.ON_TRIAL] = "1"
    if plan.has_snapshot:
        copy = context.folder.snapshot(context.state.updates.of(replica).id)
        env[variables.SNAPSHOT] = json.dumps([plan.code_root, str(copy)])
    return env


def _past_the_proxy(context: Context) -> dict[str, str]:
    assert context.config.trainer
    agents = (host.agent for host in context.state.hosts.values() if host.agent and host.usable)
    names = (name for agent in agents for name in (agent.address, agent.host))
    return proxies.bypassing(names, {**os.environ, **context.config.trainer.env})
