"""Looking at a run from outside, through its journal and its scheduler. This never writes."""

import logging
import time
from collections.abc import Iterator

import msgspec

from meshctl import text
from meshctl.allocators import JobStatus
from meshctl.allocators.registry import allocator_for
from meshctl.errors import AllocationError, MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.analysis.results import Report
from meshctl.store import epochs, logs
from meshctl.store import events as ev
from meshctl.store.journal import JournalReader
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)

_HOPELESS_SECONDS = 3  # a job's first reason can be a stale one
_MAX_LOGS_TRIED = 50


class _Pace:
    """Pauses that start short, and grow with the time that has been spent looking."""

    def __init__(self, first: float, longest: float, *, reached_after: float) -> None:
        self._first, self._longest, self._reached_after = first, longest, reached_after
        self._began = time.monotonic()

    def pause(self) -> float:
        share = min(1, (time.monotonic() - self._began) / self._reached_after)
        return self._first + share * (self._longest - self._first)


class RunView:
    def __init__(self, folder: RunFolder) -> None:
        self.folder, self.plan = folder, folder.plan()
        self.state = State(self.plan)
        self.unrecorded_end: ev.Ended | None = None  # of a run whose jobs went without a word
        self._allocator = allocator_for(self.plan, folder.path)
        self._journal = JournalReader(folder.journal)
        self._unseen: list[ev.Event] = []
        self._jobs: dict[str, JobStatus] = {}  # as the scheduler last told
        self._first_seen: dict[tuple[str, str, bool], float] = {}  # a job, in a phase, hopeless
        self._answered_at = 0.0
        self._seen_live_at = 0.0
        self._reading = _Pace(0.02, 0.25, reached_after=45)
        self._asking = _Pace(1, 30, reached_after=300)
        self._next_query = time.monotonic() + self._asking.pause()

    @property
    def name(self) -> str:
        return self.plan.config.name

    @property
    def waiting_for(self) -> str:
        reasons = {job.reason for job in self._jobs.values() if job.phase == "pending"}
        return ", ".join(sorted(filter(None, reasons)))

    def refresh(self) -> State:
        for event in self._journal.read():
            self.state.apply(event)
            self._unseen.append(event)
        return self.state

    def take_events(self) -> list[ev.Event]:
        """The journal's events that no earlier call has returned."""
        self.refresh()
        taken, self._unseen = self._unseen, []
        return taken

    def follow(self) -> Iterator[list[ev.Event]]:
        """Yield what is new, often nothing, several times a second until the run has ended."""
        while True:
            self.ask_scheduler(if_due=True)
            yield self.take_events()
            if self.state.ended:
                return
            time.sleep(self._reading.pause())

    def ask_scheduler(self, *, if_due: bool = False) -> None:
        """Learn why jobs wait. If they are all gone, this view shows the run as ended."""
        state = self.refresh()
        if if_due and time.monotonic() < self._next_query:
            return
        self._next_query = time.monotonic() + self._asking.pause()
        if state.ended or not state.jobs:
            return
        try:
            self._jobs = self._allocator.status(list(state.jobs))
        except AllocationError as error:  # the controller is away, which ends no job
            log.warning("the scheduler gave no answer: %s", error)
            return
        self._answered_at = time.monotonic()
        self.refresh()
        if state.ended or len(state.jobs) > len(self._jobs):
            return
        if all(job.phase == "ended" and not job.closing for job in self._jobs.values()):
            self.presume_ended(state.ending or self._explain_end(), self._last_sign_of_life())
        else:
            self._seen_live_at = time.time()

    def presume_ended(self, ending: ev.Ending, when: float) -> None:
        self.unrecorded_end = ev.ended(ending, when)
        self.state.apply(self.unrecorded_end)

    def stuck(self) -> ev.Ending | None:
        """The failure of a run that will never get a supervisor, once that has been seen."""
        if self.state.supervisor or self.state.ended:
            return None
        now, patience = self._answered_at, self.plan.config.recovery.start_timeout
        for name, job in self._jobs.items():
            waited = now - self._first_seen.setdefault((name, job.phase, job.hopeless), now)
            if job.hopeless and waited >= _HOPELESS_SECONDS:
                cause = f"job {name} can never start: SLURM says {job.reason}; ask for less"
            elif job.phase == "running" and waited > patience:
                cause = f"job {name} runs, but no supervisor came up in {text.duration(patience)}"
            else:
                continue
            return ev.Ending("failed", AllocationError.exit_code, cause, self._host_logs())
        return None

    def report(self, number: int, patience: float = 60) -> Report:
        path, deadline = self.folder.report(number), time.monotonic() + patience
        while not any(path.parent.glob(path.name)) and time.monotonic() < deadline:
            time.sleep(0.2)  # NFS shows a new file late, and listing the folder hurries it
        try:
            return msgspec.json.decode(path.read_bytes(), type=Report)
        except OSError as error:
            raise MeshError(f"cannot read {path}: {error.strerror}") from None

    def _last_sign_of_life(self) -> float:
        signs = [self._seen_live_at, self.state.changed_at]
        with tolerate(log, "read the supervisor's last heartbeat", OSError):
            signs.append(epochs.last_rewritten(self.folder))
        return round(max(signs), 3)

    def _explain_end(self) -> ev.Ending:
        job, status = list(self._jobs.items())[-1]
        code = AllocationError.exit_code
        if status.end == "cancelled":
            return ev.Ending("stopped", code, f"job {job} was cancelled")
        if status.end == "time-limit":
            return ev.Ending("stopped", code, f"job {job} reached its time limit")
        cause, host_logs = f"job {job} ended ({status.state})", self._host_logs()
        if not self.state.supervisor:
            cause += " before any supervisor came up"
            if not host_logs:
                cause += f" and left no log; can the nodes see {self.folder.path}? Set MESHCTL_HOME"
        return ev.Ending("failed", code, cause, host_logs)

    def _host_logs(self) -> str:
        """The end of the first log that says anything."""
        patterns = ("logs/supervisor.*", "logs/agent.*", "jobs/*.out")
        paths = [path for pattern in patterns for path in sorted(self.folder.path.glob(pattern))]
        for path in paths[:_MAX_LOGS_TRIED]:
            if end := logs.tail(path):
                return f"{path}:\n{end}"
        return ""
