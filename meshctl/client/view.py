"""Looking at a run from outside, through its folder and its scheduler. This never writes.

An error from the disk or the scheduler means unknown: the view stays as it was, and says why.
"""

import logging
import math
import time
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from meshctl import future, text
from meshctl.allocators import Allocator, JobStatus
from meshctl.allocators.registry import allocator_for
from meshctl.client import job_ends, resubmission
from meshctl.errors import AllocationError, MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.analysis.results import Report
from meshctl.remote.readings import Readings
from meshctl.store import epochs, lease, outcome
from meshctl.store import events as ev
from meshctl.store.journal import JournalReader
from meshctl.store.runfolder import DeletionWatch, RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)

SCHEDULER_SECONDS = 1.5  # that someone who only looks waits for the scheduler
_HOPELESS_SECONDS = 3  # for which a job must look hopeless, as SLURM's first reason can be stale
_FRESH_SECONDS = 10  # of an epoch's file, which a supervisor rewrites every second
_FOLDER_SECONDS = 1  # between two looks for an end that is not in the journal
_REPORT_POLL_SECONDS = 0.2


class _Pace:
    """Pauses that start short, and grow with the time that has been spent looking."""

    def __init__(self, first: float, longest: float, *, reached_after: float) -> None:
        self._first, self._longest, self._reached_after = first, longest, reached_after
        self._began = time.monotonic()

    def pause(self) -> float:
        share = min(1, (time.monotonic() - self._began) / self._reached_after)
        return self._first + share * (self._longest - self._first)


class _SchedulerAnswer(NamedTuple):
    jobs: dict[str, JobStatus]
    all_gone: bool  # including any job of the run that the journal does not name


def _query(allocator: Allocator, jobs: list[str]) -> _SchedulerAnswer:
    found = allocator.status(jobs)
    ended = all(job.phase == "ended" and not job.closing for job in found.values())
    return _SchedulerAnswer(found, ended and not allocator.jobs())


class RunView:
    """A run's state, kept up to date from its journal and its scheduler.

    Without `every_step`, its events leave out the progress that later events outdate.
    """

    def __init__(self, folder: RunFolder, *, every_step: bool = False) -> None:
        self.folder, self.plan = folder, folder.plan()
        self.allocator = allocator_for(self.plan, folder.path)
        self.state = State(self.plan)
        self.state.created_at = folder.created_at()  # in case the journal has lost its first line
        self.unrecorded_end: ev.Ended | None = None  # one that the journal lacks
        self.lost_jobs: dict[str, JobStatus] = {}  # the last ones, if the owner is to replace them
        self.jobs: dict[str, JobStatus] = {}  # as the scheduler last told
        self.readings: Readings | None = None  # as the supervisor told when last asked
        self.disk_error: OSError | None = None
        self.scheduler_error: AllocationError | None = None
        journal = JournalReader(folder.journal)
        self._new_events = journal.read_all if every_step else journal.read
        self._deletion = DeletionWatch(folder)
        self._unseen: list[ev.Event] = []
        self._first_seen: dict[tuple[str, str, bool], float] = {}  # by (job, phase, is hopeless)
        self._query: future.Future[_SchedulerAnswer] | None = None
        self._asked_at = self._answered_at = self._seen_live_at = 0.0
        self._next_folder_look = 0.0
        self._epoch_stamp: float | None = None
        self._epoch_changed_at = -math.inf
        self._reading = _Pace(0.02, 0.25, reached_after=45)
        self._asking = _Pace(1, 30, reached_after=300)
        self._next_query = time.monotonic() + self._asking.pause()

    @property
    def name(self) -> str:
        return self.plan.config.name

    @property
    def waiting_for(self) -> str:
        reasons = {job.reason for job in self.jobs.values() if job.phase == "pending"}
        return ", ".join(sorted(filter(None, reasons)))

    @property
    def is_asking(self) -> bool:
        """Whether the scheduler has yet to answer the last question."""
        return self._query is not None

    def refresh(self, *, thorough: bool = False) -> State:
        """With `thorough`, look for an end outside the journal even if that is not due."""
        try:
            self._read_journal()
            if thorough or time.monotonic() >= self._next_folder_look:
                self._next_folder_look = time.monotonic() + _FOLDER_SECONDS
                self._look_at_folder()
        except OSError as error:
            log.warning("could not read the run's folder: %s", error)
            self.disk_error = error
        return self.state

    def _read_journal(self) -> None:
        for event in self._new_events():
            self.state.apply(event)
            self._unseen.append(event)

    def _look_at_folder(self) -> None:
        if self.state.ended:
            return
        if self._deletion.is_certain():
            cause = f"its folder, {self.folder.path}, was deleted"
            self.presume_ended(ev.Ending("failed", MeshError.exit_code, cause), time.time())
            return
        self.folder.plan_file.stat()  # on a disk that is not mounted, the journal just looks empty
        if ended := outcome.read(self.folder):
            self._read_journal()
            if not self.state.ended:
                self.presume_ended(ended, ended.time)
        self.disk_error = None

    def take_events(self) -> list[ev.Event]:
        """The journal's events that no earlier call has returned."""
        self.refresh()
        taken, self._unseen = self._unseen, []
        return taken

    def follow(self) -> Iterator[list[ev.Event]]:
        """Yield what is new, often nothing, several times a second until the run has ended."""
        while True:
            self.ask_scheduler(if_due=True, patience=0)
            yield self.take_events()
            if self.state.ended:
                return
            time.sleep(self._reading.pause())

    def ask_scheduler(self, *, if_due: bool = False, patience: float = SCHEDULER_SECONDS) -> None:
        """Learn why jobs wait. If they are all gone, this view shows the run as ended.

        An answer that takes over `patience` seconds is taken up by a later call.
        """
        if self.refresh().ended:
            return
        if self._query and self._query.done():
            self._take_answer(0)
        if self._query is None:
            if self.state.ended or (if_due and time.monotonic() < self._next_query):
                return
            self._asked_at = time.monotonic()
            self._query = future.start(
                future.in_thread(_query, self.allocator, list(self.state.jobs))
            )
        self._take_answer(max(0, self._asked_at + patience - time.monotonic()))

    def _take_answer(self, timeout: float) -> None:
        assert self._query
        try:
            answer = self._query.get(timeout)
        except TimeoutError:
            return
        except AllocationError as error:  # the controller is away, which ends no job
            log.warning("the scheduler gave no answer: %s", error)
            self.scheduler_error = error
        else:
            self.jobs, self.scheduler_error, self.lost_jobs = answer.jobs, None, {}
            self._answered_at = time.monotonic()
            if answer.all_gone:
                with tolerate(log, "tell whether the run has ended", OSError):
                    self._judge_ended_jobs()
            else:
                self._seen_live_at = time.time()
        self._query, self._next_query = None, time.monotonic() + self._asking.pause()

    def _judge_ended_jobs(self) -> None:
        state = self.refresh(thorough=True)
        if state.ended or self.disk_error or not self.jobs or state.jobs.keys() - self.jobs.keys():
            return
        last = job_ends.last_jobs(state, self.jobs)
        if any(job.forgotten for job in last.values()) and self.epoch_is_fresh():
            return
        is_due = resubmission.is_due(state, last, time.time())
        if (is_due or resubmission.is_under_way(state)) and lease.is_fresh(self.folder):
            self.lost_jobs = last
            return
        ending = state.ending or job_ends.ending(self.folder, state, last)
        self.presume_ended(ending, self._last_sign_of_life())

    def epoch_is_fresh(self) -> bool:
        """Whether a supervisor has rewritten its file lately. Raises OSError."""
        stamp = epochs.last_rewritten(self.folder)
        # The file server's clock may be off, so a change that we saw counts whatever its time.
        if self._epoch_stamp not in (None, stamp):
            self._epoch_changed_at = time.monotonic()
        self._epoch_stamp = stamp
        age = min(abs(time.time() - stamp), time.monotonic() - self._epoch_changed_at)
        return age < _FRESH_SECONDS

    def presume_ended(self, ending: ev.Ending, when: float) -> None:
        self.unrecorded_end = ev.ended(ending, round(max(when, self.state.created_at), 3))
        self.state.apply(self.unrecorded_end)

    def stuck(self) -> ev.Ending | None:
        """The failure of a run that will never get a supervisor, once that has been seen."""
        if self.state.supervisor or self.state.ended:
            return None
        if self.disk_error:  # it may have one that we cannot see, and gets its time afresh
            self._first_seen.clear()
            return None
        now, patience = self._answered_at, self.plan.config.recovery.start_timeout
        for name, job in self.jobs.items():
            waited = now - self._first_seen.setdefault((name, job.phase, job.hopeless), now)
            if job.hopeless and waited >= _HOPELESS_SECONDS:
                cause = f"job {name} can never start: SLURM says {job.reason}; ask for less"
            elif job.phase == "running" and waited > patience and not self._may_have_supervisor():
                cause = f"job {name} runs, but no supervisor came up in {text.duration(patience)}"
            else:
                continue
            detail = job_ends.host_logs(self.folder)
            return ev.Ending("failed", AllocationError.exit_code, cause, detail)
        return None

    def _may_have_supervisor(self) -> bool:
        """One whose journal is held up may still be rewriting its epoch's file."""
        with tolerate(log, "look for a supervisor", OSError):
            return self.epoch_is_fresh()
        return True

    def report(self, number: int, patience: float = 60) -> Report:
        path, deadline = self.folder.report(number), time.monotonic() + patience
        while True:
            try:
                any(path.parent.iterdir())  # NFS shows a new file late, and a listing hurries it
                return msgspec.json.decode(path.read_bytes(), type=Report)
            except OSError as error:
                if time.monotonic() >= deadline:
                    raise MeshError(f"cannot read {path}: {error.strerror}") from None
            except (msgspec.DecodeError, UnicodeError) as error:
                raise MeshError(f"{path} is damaged: {error}") from None
            time.sleep(_REPORT_POLL_SECONDS)

    def _last_sign_of_life(self) -> float:
        signs = [self._seen_live_at, self.state.changed_at]
        with tolerate(log, "read the supervisor's last heartbeat", OSError):
            signs.append(epochs.last_rewritten(self.folder))
        return max(signs)
