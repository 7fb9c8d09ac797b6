"""Ending a run from outside, and releasing its jobs. No other client code writes to a live run."""

import logging
import time
from collections.abc import Callable, Iterator

from meshctl.allocators.registry import allocator_for
from meshctl.client import requests
from meshctl.client.view import RunView
from meshctl.errors import AllocationError, MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store.journal import JournalWriter
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_ASK_SECONDS = 5
_ORDERLY_STOP_SECONDS = 30
_SELF_RELEASE_SECONDS = 3  # jobs that complete by themselves read better in sacct
_CANCEL_AGAIN_SECONDS = 5
_FORCE_AFTER_SECONDS = 20
_RELEASE_SECONDS = 120


class RunControl:
    """`give_up_lease` is given if the run ends when this process does."""

    def __init__(self, folder: RunFolder, give_up_lease: Callable[[], None] | None = None) -> None:
        self.view = RunView(folder)
        self._allocator = allocator_for(self.view.plan, folder.path)
        self._journal = JournalWriter(folder.journal)
        self._give_up_lease = give_up_lease

    def follow(self) -> Iterator[list[ev.Event]]:
        """As the view does, but end a run that has no supervisor to end it."""
        for events in self.view.follow():
            if failure := self.view.stuck():
                self.stop(failure)
            self._record_end()
            yield events

    def stop(self, ending: ev.Ending) -> None:
        """End the run, and return once the scheduler agrees that its jobs are gone."""
        view = self.view
        log.info("stopping %s: %s", view.folder.id, ending.cause)
        with tolerate(log, "have the supervisor stop the run", MeshError, level=logging.INFO):
            requests.ask(view, protocol.StopRun(ending.cause), _ASK_SECONDS)
            deadline = time.monotonic() + _ORDERLY_STOP_SECONDS
            while not view.refresh().ended and time.monotonic() < deadline:
                time.sleep(0.05)
        with tolerate(log, "mark the run as ended", OSError):
            view.folder.ended.touch()
        self.release()
        if not view.refresh().ended:
            view.presume_ended(view.state.ending or ending, round(time.time(), 3))
        self._record_end()
        self.detach()

    def detach(self) -> None:
        if self._give_up_lease:
            self._give_up_lease()
            self._give_up_lease = None

    def release(self) -> None:
        """Wait for the jobs of a run that is over to go, and cancel those that stay."""
        start, pause, problem = time.monotonic(), 0.05, ""
        cancel_at = start + (_SELF_RELEASE_SECONDS if self.view.refresh().ended else 0)
        left = list(self.view.state.jobs)
        while time.monotonic() < start + _RELEASE_SECONDS:
            try:
                left = self._jobs_left()
                if not left:
                    return
                if time.monotonic() >= cancel_at:
                    log.info("cancelling job %s", ", ".join(left))
                    cancel_at = time.monotonic() + _CANCEL_AGAIN_SECONDS
                    force = time.monotonic() > start + _FORCE_AFTER_SECONDS
                    self._allocator.cancel(left, force=force)
            except AllocationError as error:
                log.warning("the scheduler gave no answer: %s", error)
                problem = f" ({error})"
            pause = min(1, pause * 1.5)
            time.sleep(pause)
        raise AllocationError(
            f"job {', '.join(left)} has not ended after {_RELEASE_SECONDS} s{problem}; "
            f"repeat `meshctl down {self.view.folder.id}`"
        )

    def _jobs_left(self) -> list[str]:
        unrecorded = self._allocator.jobs() if self.view.state.submitting else []
        found = self._allocator.status([*{*self.view.refresh().jobs, *unrecorded}])
        return [job for job, seen in found.items() if seen.phase != "ended" or seen.closing]

    def _record_end(self) -> None:
        if self.view.unrecorded_end:
            self._journal.append(self.view.unrecorded_end)
            self.view.unrecorded_end = None
