"""Getting rid of a run's jobs. They are found by the run's folder, so no journal is needed."""

import logging
import time

from meshctl.allocators import Allocator, OtherClusterError
from meshctl.allocators.registry import possible_allocators
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_CANCEL_AGAIN_SECONDS = 5
_FORCE_AFTER_SECONDS = 20
_RELEASE_SECONDS = 120
_CLOSING_SECONDS = 5  # then a job that is over counts as gone, as an epilog can take minutes
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.05, 1
_PAUSE_GROWTH = 1.5


def release(folder: RunFolder, allocator: Allocator, *, grace: float = 0) -> None:
    """Wait for the run's jobs to go, and cancel those that stay for over `grace` seconds."""
    start, pause = time.monotonic(), _FIRST_PAUSE_SECONDS
    cancel_at, problem = start + grace, ""
    while time.monotonic() < start + _RELEASE_SECONDS:
        try:
            left = list(allocator.jobs())
            is_late = time.monotonic() > start + _CLOSING_SECONDS
            if not left or (is_late and all(s.closing for s in allocator.status(left).values())):
                return
            problem = f"job {', '.join(left)} has not ended"
            if time.monotonic() >= cancel_at:
                log.info("cancelling job %s", ", ".join(left))
                cancel_at = time.monotonic() + _CANCEL_AGAIN_SECONDS
                allocator.cancel(left, force=time.monotonic() > start + _FORCE_AFTER_SECONDS)
        except OtherClusterError as error:
            raise go_there(folder, error) from None
        except AllocationError as error:
            log.warning("the scheduler gave no answer: %s", error)
            problem = f"it is unknown whether the jobs have ended ({error})"
        pause = min(_LONGEST_PAUSE_SECONDS, pause * _PAUSE_GROWTH)
        time.sleep(pause)
    raise AllocationError(
        f"after {_RELEASE_SECONDS} s, {problem}; repeat `meshctl down {folder.id}`"
    )


def release_damaged(folder: RunFolder) -> None:
    """End a run whose plan cannot be read."""
    for allocator in possible_allocators(folder.path, on_one_machine=folder.has_only_local_jobs()):
        try:
            allocator.jobs()
        except OtherClusterError as error:
            raise go_there(folder, error) from None
        mark_ended(folder)
        release(folder, allocator)


def mark_ended(folder: RunFolder) -> None:
    """Tell the agents to go, even those that nobody can reach."""
    with tolerate(log, "mark the run as ended", OSError):
        folder.ended.touch()


def go_there(folder: RunFolder, error: OtherClusterError) -> OtherClusterError:
    return OtherClusterError(
        f"cannot release {folder.id}: {error}; run `meshctl down {folder.id}` on that cluster"
    )
