"""A run's status: the JSON document of `meshctl status`."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from meshctl import text
from meshctl.client import job_ends, requests, updates
from meshctl.client.view import SCHEDULER_SECONDS, RunView
from meshctl.diagnosis import stalls
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.readings import Read, Readings
from meshctl.store import events as ev
from meshctl.store import lease, moves
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)
_STEPS_SECONDS = 2
_NEWS_SECONDS = 2  # by which the supervisor's news of a step may be late
_RUNS_AT_ONCE = 16
_ALARM_SECONDS = 3600  # for which an alarm is shown; a standing one is shown until it ends
_HUNG_SCHEDULER_SECONDS = 0.1  # for each further run, once the scheduler has kept one waiting

Phase = Literal[
    "pending", "checking", "ready", "running", "succeeded", "failed", "stopped", "unknown"
]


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


class AlarmStatus(Struct, frozen=True):
    host: str
    code: str
    message: str
    time: float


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
    cause: str  # why it ended, why its state is unknown, or SLURM's reason while it is pending
    jobs: list[str]
    supervisor: Service | None
    lighthouse: Service | None
    hosts: list[HostStatus]
    replicas: list[ReplicaStatus]
    workers: list[WorkerStatus]
    command: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)  # as given to --set
    commit: str | None = None
    step_seconds: float | None = None  # of late, while the run takes steps
    stall: str = ""  # who holds it up, once that has been warned of
    alarms: list[AlarmStatus] = field(default_factory=list)  # standing or recent, oldest first
    update: str = ""  # one that is under way, or what a failed one has left
    moving: str = ""  # how far it has come into its next allocation


def phase_of(state: State) -> Phase:
    if state.ended:
        return state.ended.state
    if state.ready:
        return "running" if any(r.workers for r in state.replicas) else "ready"
    return "checking" if state.checking or state.check else "pending"


def current(
    view: RunView,
    *,
    if_due: bool = False,
    patience: float = SCHEDULER_SECONDS,
    with_ranks: bool = False,
) -> Status:
    """From the journal, the supervisor and the scheduler, for which it waits `patience` seconds.

    `if_due` spares the scheduler. `with_ranks` adds each rank's pace to the view's readings.
    """
    answered = _ask_supervisor(view, with_ranks)
    has_queued_jobs = any(job.is_queued for job in view.state.jobs.values())
    if has_queued_jobs or not answered:
        view.ask_scheduler(if_due=if_due, patience=patience)
    state = view.state
    if state.ended:
        return _status(view, state.ended.state, state.ended.cause)
    if answered:
        return _status(view, phase_of(state), view.waiting_for)
    try:
        return _status(view, *_without_an_answer(view))
    except OSError as error:
        return _status(view, "unknown", f"cannot read the run's folder: {error.strerror}")


def current_of_all(
    folders: Sequence[RunFolder], complain: Callable[[ConfigError], None]
) -> list[Status]:
    """Of those that can be opened. A scheduler that hangs is waited for once, not for each run."""
    hung = threading.Event()

    def ask(view: RunView) -> Status:
        patience = _HUNG_SCHEDULER_SECONDS if hung.is_set() else SCHEDULER_SECONDS
        found = current(view, patience=patience)
        if view.is_asking:
            hung.set()
        return found

    statuses: list[Status | Future[Status]] = []
    with ThreadPoolExecutor(_RUNS_AT_ONCE) as pool:
        for folder in folders:
            try:
                view = RunView(folder)
                has_ended = view.refresh().ended
            except ConfigError as error:
                complain(error)
            else:
                statuses.append(current(view) if has_ended else pool.submit(ask, view))
    return [each if isinstance(each, Status) else each.result() for each in statuses]


def _ask_supervisor(view: RunView, with_ranks: bool) -> bool:
    """Whether it answers. Its steps are a little newer than the journal's."""
    state, view.readings = view.refresh(thorough=True), None
    if state.supervisor and not state.ended:
        with tolerate(log, "ask for the latest steps", MeshError, level=logging.INFO):
            readings = _read(view, with_ranks)
            progress = replace(readings.progress, epoch=state.supervisor.epoch)
            view.refresh().apply(ev.Progress(progress.steps))
            view.readings = replace(readings, progress=progress)
            return True
    return False


def _read(view: RunView, with_ranks: bool) -> Readings:
    try:
        return requests.ask(view, Read(with_ranks), _STEPS_SECONDS)
    except SupervisionError:
        raise
    except MeshError:  # the supervisor of release 0.1.0 knows only the steps
        steps = requests.ask(view, protocol.Steps(), _STEPS_SECONDS)
        return Readings(ev.Progress(steps, time=time.time()), [])


def _without_an_answer(view: RunView) -> tuple[Phase, str]:
    """The state and its cause, for a run that has not been seen to end. Raises OSError."""
    state = view.state
    if view.disk_error:
        raise view.disk_error
    if view.lost_jobs:
        return "pending", f"{job_ends.in_words(view.lost_jobs)}; its owner is to submit another"
    phases = {job.phase for job in view.jobs.values()}
    if "pending" in phases and "running" not in phases and not view.scheduler_error:
        return "pending", view.waiting_for
    if view.epoch_is_fresh():
        return phase_of(state), view.waiting_for
    if not state.jobs and not lease.is_fresh(view.folder):
        return "unknown", f"its journal names no job; `meshctl down {view.folder.id}` ends it"
    doubts = []
    if phase_of(state) != "pending":
        doubts.append("no supervisor answers, or has written to the run's folder lately")
    if view.scheduler_error:
        doubts.append(str(view.scheduler_error))
    elif view.is_asking and state.jobs and not view.jobs:
        doubts.append("the scheduler gives no answer")
    return ("unknown", "; ".join(doubts)) if doubts else ("pending", view.waiting_for)


def _status(view: RunView, phase: Phase, cause: str) -> Status:
    folder, state = view.folder, view.state
    ended, supervisor, lighthouse = state.ended, state.supervisor, state.lighthouse
    limits = [job.ends_at for job in state.jobs.values() if job.live and job.ends_at]
    pid, revision = getattr(lighthouse, "pid", None), state.updates.settled
    held_up = (r.stall.diagnosis.summary for r in state.replicas if r.stall and r.active)
    return Status(
        state=phase,
        name=state.plan.config.name,
        id=folder.id,
        run_dir=str(folder.path),
        created_at=state.created_at,
        ended_at=max(ended.time, state.created_at) if ended else None,  # clocks can differ
        time_limit_at=None if ended else min(limits, default=None),
        exit_code=ended.exit_code if ended else None,
        cause=cause,
        command=list(revision.command),
        overrides=list(state.plan.overrides),
        commit=revision.commit,
        moving=moves.describe(state),
        update=updates.in_words(view),
        step_seconds=_step_seconds(view),
        stall="" if ended else next(held_up, ""),
        alarms=_alarms(state),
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
            if not host.was_left
        ],
        replicas=[
            ReplicaStatus(r.index, "ended" if ended and r.live else r.phase, r.step, r.restarts)
            for r in state.replicas
        ],
        workers=[
            WorkerStatus(r.index, worker.rank, worker.host, worker.pid, r.restarts)
            for r in state.replicas
            if r.live or ended or r.phase == "finished"
            for worker in r.workers
        ],
    )


def _alarms(state: State) -> list[AlarmStatus]:
    now = state.ended.time if state.ended else time.time()
    hosts = [host for host in state.hosts.values() if host.usable]
    shown = {
        *(alarm for host in hosts for alarm in host.troubled_paths.values()),
        *(state.unfit[host.name] for host in hosts if host.name in state.unfit),
        *(a for a in state.recent_alarms if not a.path and now - a.time < _ALARM_SECONDS),
    }
    in_order = sorted(shown, key=lambda alarm: (alarm.epoch, alarm.seq))
    return [AlarmStatus(each.host, each.code, each.message, each.time) for each in in_order]


def _step_seconds(view: RunView) -> float | None:
    """None for a run that has stopped stepping: its last rate would be a lie."""
    progress = view.readings.progress if view.readings else None
    if not (progress and progress.times):
        return None
    since_last_step = progress.time - max(progress.times.values())
    is_stepping = since_last_step < stalls.patience(progress.step_seconds) + _NEWS_SECONDS
    return progress.step_seconds if is_stepping else None
