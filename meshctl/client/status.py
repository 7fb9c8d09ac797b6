"""A run's status: the JSON document of `meshctl status`."""

from typing import Literal

from msgspec import Struct

from meshctl import text
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

Phase = Literal["pending", "checking", "ready", "running", "succeeded", "failed", "stopped"]


class Service(Struct, frozen=True):
    host: str
    pid: int


class HostStatus(Struct, frozen=True):
    name: str
    role: str
    address: str | None
    agent_pid: int | None
    job: str
    reason: str  # why it is excluded or lost


class WorkerStatus(Struct, frozen=True):
    replica: int
    rank: int
    host: str
    pid: int
    restarts: int


class ReplicaStatus(Struct, frozen=True):
    replica: int
    state: str
    step: int | None
    restarts: int


class Status(Struct, frozen=True, kw_only=True):
    version: int = 1
    state: Phase
    name: str
    id: str
    run_dir: str
    created_at: float
    ended_at: float | None
    time_limit_at: float | None
    exit_code: int | None
    cause: str  # why it ended, or SLURM's reason while it is pending
    jobs: list[str]
    supervisor: Service | None
    lighthouse: Service | None
    hosts: list[HostStatus]
    replicas: list[ReplicaStatus]
    workers: list[WorkerStatus]


def phase_of(state: State) -> Phase:
    if state.ended:
        return state.ended.state
    if state.ready:
        return "running" if any(r.workers for r in state.replicas) else "ready"
    return "checking" if state.checking or state.check else "pending"


def status_of(folder: RunFolder, state: State, waiting_for: str = "") -> Status:
    ended, seat, lighthouse = state.ended, state.supervisor, state.lighthouse
    limits = [job.ends_at for job in state.jobs.values() if job.live and job.ends_at]
    pid = getattr(lighthouse, "pid", None)
    return Status(
        state=phase_of(state),
        name=state.plan.config.name,
        id=folder.id,
        run_dir=str(folder.path),
        created_at=state.created_at,
        ended_at=ended.time if ended else None,
        time_limit_at=None if ended else min(limits, default=None),
        exit_code=ended.exit_code if ended else None,
        cause=ended.cause if ended else waiting_for,
        jobs=list(state.jobs),
        supervisor=Service(seat.host, seat.pid) if seat else None,
        lighthouse=Service(lighthouse.host, pid) if lighthouse and pid else None,
        hosts=[
            HostStatus(
                host.name,
                host.role,
                host.agent.address if host.agent else None,
                host.agent.agent_pid if host.agent else None,
                host.job,
                host.reason,
            )
            for host in sorted(state.hosts.values(), key=lambda host: text.natural(host.name))
        ],
        replicas=[
            ReplicaStatus(
                r.index, "ended" if ended and r.live else r.phase, r.step, max(0, r.incarnation)
            )
            for r in state.replicas
        ],
        workers=[
            WorkerStatus(r.index, worker.rank, worker.host, worker.pid, r.incarnation)
            for r in state.replicas
            if r.live or ended or r.phase == "finished"
            for worker in r.workers
        ],
    )
