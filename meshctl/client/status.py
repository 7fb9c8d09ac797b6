"""A run's status: the JSON document of `meshctl status`."""

import logging
from typing import Literal

from msgspec import Struct

from meshctl import text
from meshctl.client import requests
from meshctl.client.view import RunView
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)
_STEPS_SECONDS = 2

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


def current(view: RunView, *, if_due: bool = False) -> Status:
    """From the journal, the scheduler and the supervisor. `if_due` spares the scheduler."""
    view.ask_scheduler(if_due=if_due)
    if not view.state.ended and any(replica.active for replica in view.state.replicas):
        # The journal's steps are only a little older.
        with tolerate(log, "ask for the latest steps", MeshError, level=logging.INFO):
            view.state.apply(ev.Progress(requests.ask(view, protocol.Steps(), _STEPS_SECONDS)))
    return _status(view.folder, view.state, view.waiting_for)


def _status(folder: RunFolder, state: State, waiting_for: str) -> Status:
    ended, supervisor, lighthouse = state.ended, state.supervisor, state.lighthouse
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
        supervisor=Service(supervisor.host, supervisor.pid) if supervisor else None,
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
