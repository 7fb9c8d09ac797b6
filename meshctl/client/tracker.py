"""Following a run from outside, through its journal and its scheduler."""

import contextlib
import time
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from meshctl import files, future, provision, text, wire
from meshctl.allocators import JobStatus
from meshctl.client.lease import Lease
from meshctl.errors import INTERRUPTED, AllocationError, MeshError, SupervisionError
from meshctl.rdma.analysis.results import Report
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store.journal import Journal
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

R = TypeVar("R")

_ORDERLY_STOP_SECONDS = 30
_FORCE_AFTER_SECONDS = 20
_RELEASE_SECONDS = 120
_SUCCESSION_SECONDS = 10  # for a new supervisor to start, once the old one is missed
_HOPELESS_SECONDS = 3  # a job's first reason can be a stale one


class Tracker:
    """With a lease, the run ends when this process does."""

    def __init__(self, folder: RunFolder, lease: Lease | None = None) -> None:
        self.folder, self.plan, self._lease = folder, folder.plan(), lease
        self.state = State(self.plan)
        self.allocator = provision.allocator_for(self.plan, folder.path)
        self.jobs: dict[str, JobStatus] = {}  # as the scheduler last told
        self._journal = Journal(folder.journal)
        self._unseen: list[ev.Event] = []
        self._began = time.monotonic()
        self._next_query = self._began + 1
        self._since: dict[str, float] = {}

    def refresh(self) -> State:
        for event in self._journal.read():
            self.state.apply(event)
            self._unseen.append(event)
        return self.state

    def take_events(self) -> list[ev.Event]:
        """The events that no earlier call has returned."""
        self.refresh()
        taken, self._unseen = self._unseen, []
        return taken

    def follow(self) -> Iterator[list[ev.Event]]:
        """Yield what is new, often nothing, several times a second until the run has ended."""
        while True:
            self.reconcile(if_due=True)
            yield self.take_events()
            if self.state.ended:
                return
            time.sleep(min(0.25, 0.02 + (time.monotonic() - self._began) / 200))

    def reconcile(self, *, if_due: bool = False) -> None:
        """Ask the scheduler, and end a run that has no supervisor left to end it."""
        state = self.refresh()
        now = time.monotonic()
        if if_due and now < self._next_query:
            return
        # Gently: at first every second, and in the end twice a minute.
        self._next_query = now + min(30, 1 + (now - self._began) / 10)
        if state.ended or not (jobs := list(state.jobs)):
            return
        try:
            self.jobs = self.allocator.status(jobs)
        except AllocationError:  # the controller is away, which ends no job
            return
        if len(self.refresh().jobs) > len(jobs) or state.ended:
            return
        if all(job.phase == "ended" and not job.closing for job in self.jobs.values()):
            self._end(state.ending or self._obituary())
        elif cause := self._stuck(now):
            self.stop(ev.Ending("failed", AllocationError.exit_code, cause, self._host_logs()))

    @property
    def waiting_for(self) -> str:
        reasons = {job.reason for job in self.jobs.values() if job.phase == "pending"}
        return ", ".join(sorted(filter(None, reasons)))

    def _stuck(self, now: float) -> str | None:
        if self.state.supervisor:
            return None
        patience = self.plan.config.recovery.start_timeout
        for name, job in self.jobs.items():
            waited = now - self._since.setdefault(f"{name} {job.phase} {job.hopeless}", now)
            if job.hopeless and waited >= _HOPELESS_SECONDS:
                return f"job {name} can never start: SLURM says {job.reason}; ask for less"
            if job.phase == "running" and waited > patience:
                return f"job {name} runs, but no agent came up within {text.duration(patience)}"
        return None

    def _obituary(self) -> ev.Ending:
        job, status = list(self.jobs.items())[-1]
        code = AllocationError.exit_code
        if status.state == "CANCELLED":
            return ev.Ending("stopped", code, f"job {job} was cancelled")
        if status.state == "TIMEOUT":
            return ev.Ending("stopped", code, f"job {job} reached its time limit")
        if self.state.supervisor:
            return ev.Ending("failed", code, f"job {job} ended ({status.state})", self._host_logs())
        cause = f"job {job} ended ({status.state}) before any agent came up"
        if not (logs := self._host_logs()):
            cause += f" and left no log; can the nodes see {self.folder.path}? Set MESHCTL_HOME"
        return ev.Ending("failed", code, cause, logs)

    def _host_logs(self) -> str:
        """The end of the first log that says anything."""
        logs = [*sorted(self.folder.logs.glob("agent.*")), *self.folder.path.glob("jobs/*.out")]
        return next((f"{log}:\n{end}" for log in logs[:50] if (end := files.tail(log))), "")

    def report(self, number: int, patience: float = 60) -> Report:
        path, deadline = self.folder.report(number), time.monotonic() + patience
        while not any(path.parent.glob(path.name)) and time.monotonic() < deadline:
            time.sleep(0.2)  # NFS shows a new file late, and listing the folder hurries it
        try:
            return msgspec.json.decode(path.read_bytes(), type=Report)
        except OSError as error:
            raise MeshError(f"cannot read {path}: {error.strerror}") from None

    def ask(self, request: wire.Request[R], timeout: float = 30) -> R:
        """Put a request to the supervisor."""
        state = self.refresh()
        if state.ended:
            raise MeshError(f"{self.plan.config.name} has ended ({state.ended.state})")
        seat = state.supervisor
        host = state.hosts.get(seat.host) if seat else None
        if not (seat and host and host.agent):
            raise SupervisionError(f"{self.plan.config.name} has no hosts yet; try again soon")
        address = wire.Address(host.agent.address, seat.port)

        async def call() -> R:
            connection = await wire.connect(
                address, self.folder.key, "the supervisor", min(timeout, 10), keepalive=10
            )
            with contextlib.closing(connection):
                return await connection.call(request, timeout)

        return future.start(call()).get()

    def insist(self, request: wire.Request[R], timeout: float = 30) -> R:
        """Like `ask`, but if the supervisor has died, put the request to its successor."""
        asked = self.refresh().supervisor
        try:
            return self.ask(request, timeout)
        except SupervisionError:
            patience = self.plan.config.recovery.host_timeout + _SUCCESSION_SECONDS
            deadline = time.monotonic() + patience
            while self.refresh().supervisor == asked and not self.state.ended:
                if time.monotonic() > deadline:
                    raise
                time.sleep(0.05)
        return self.ask(request, timeout)

    def stop(self, ending: ev.Ending) -> None:
        """End the run, and return once the scheduler agrees that its jobs are gone."""
        with contextlib.suppress(MeshError):
            self.ask(protocol.StopRun(ending.cause), 5)
            deadline = time.monotonic() + _ORDERLY_STOP_SECONDS
            while not self.refresh().ended and time.monotonic() < deadline:
                time.sleep(0.05)
        with contextlib.suppress(OSError):
            self.folder.ended.touch()
        self.release()
        self._end(self.state.ending or ending)
        self.detach()

    def detach(self) -> None:
        if self._lease:
            self._lease.give_up()
            self._lease = None

    def release(self) -> None:
        """Wait for the jobs of a run that is over to go, and cancel those that stay."""
        start, pause, problem = time.monotonic(), 0.05, ""
        # After an orderly end the jobs complete by themselves, which reads better in sacct.
        cancel_at = start + (3 if self.refresh().ended else 0)
        left = list(self.state.jobs)
        while (now := time.monotonic()) < start + _RELEASE_SECONDS:
            try:
                strays = self.allocator.jobs() if self.state.submitting else []
                found = self.allocator.status([*{*self.refresh().jobs, *strays}])
                left = [job for job, seen in found.items() if seen.phase != "ended" or seen.closing]
                if not left:
                    return
                if now >= cancel_at:
                    cancel_at = now + 5
                    self.allocator.cancel(left, force=now > start + _FORCE_AFTER_SECONDS)
            except AllocationError as error:
                problem = f" ({error})"
            time.sleep(pause := min(1, pause * 1.5))
        raise AllocationError(
            f"job {', '.join(left)} has not ended after {_RELEASE_SECONDS} s{problem}; "
            f"repeat `meshctl down {self.folder.id}`"
        )

    def _end(self, ending: ev.Ending) -> None:
        if not self.refresh().ended:
            ended = ev.Ended(ending.state, ending.exit_code, ending.cause, ending.detail)
            self._journal.append(ended)
            if not self.refresh().ended:  # the disk is full
                self.state.apply(ended)


def stopped(cause: str) -> ev.Ending:
    return ev.Ending("stopped", INTERRUPTED, cause)
