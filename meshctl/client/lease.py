"""The guard, a small process that ties a run to the process that started it.

It renews the run's lease for as long as its owner lives, even if the owner is suspended or holds
the GIL. When the owner dies it stops the run, queued jobs included. If both die with their host,
the supervisor sees the lease stand still and ends the run itself.
"""

import logging
import os
import select
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import NamedTuple

from meshctl import entry, process_log
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.store import lease
from meshctl.store.runfolder import DeletionWatch, RunFolder

log = logging.getLogger("meshctl.guard")

_RENEW_SECONDS = 3
_WATCH_SECONDS = 0.5  # between two looks at the owner, whose pipe usually tells sooner
_RETRY_SECONDS = 1
_EXIT_SECONDS = 1  # for a killed guard, which a stalled disk can hold
_STALL_SECONDS = 3  # after which a dead owner's jobs are cancelled without the run's folder
_DISK_SECONDS = 900  # for the disk to come back, so that the run's end can be recorded


class GuardArgs(NamedTuple):
    lease_file: str
    owner: int
    on_one_machine: int = 0


class Lease:
    """The owner's end."""

    def __init__(self, folder: RunFolder, *, on_one_machine: bool) -> None:
        self._folder = folder
        arguments = GuardArgs(str(folder.lease), os.getpid(), int(on_one_machine))
        lease.take(folder)
        with folder.log("guard").open("ab") as output:
            self._guard = subprocess.Popen(
                entry.command(__name__, arguments),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )

    def give_up(self, patience: float) -> None:
        """Let the run go on without an owner, trying for `patience` seconds.

        With no patience the run has ended, and a lease that stays behind does no harm.
        """
        deadline = time.monotonic() + patience
        while True:
            try:
                lease.give_up(self._folder)
                break
            except OSError as error:
                log.warning("could not give the lease up: %s", error)
                if not patience:
                    break
                if time.monotonic() > deadline:
                    raise MeshError(f"cannot detach from the run: {error}") from None
            time.sleep(_RETRY_SECONDS)
        self._guard.kill()
        with tolerate(log, "see the guard exit", subprocess.TimeoutExpired):
            self._guard.communicate(timeout=_EXIT_SECONDS)


def _owner_lives(owner: int) -> bool:
    """Waits for a moment, or until it dies."""
    # The pipe closes when the owner dies, unless a child that it forked keeps a copy.
    pipe_closed = select.select([sys.stdin], [], [], _WATCH_SECONDS)[0]
    return not pipe_closed and os.getppid() == owner


def _keep_renewing(folder: RunFolder, deleted: threading.Event) -> None:
    """In a thread of its own, since the disk can hold any call for ever."""
    deletion = DeletionWatch(folder)
    while True:
        with tolerate(log, "see whether the run's folder is there", OSError):
            if deletion.is_certain():
                deleted.set()
                return
        with tolerate(log, "renew the lease", OSError):
            lease.renew(folder)
        time.sleep(_RENEW_SECONDS)


# These import late, as the guard idles on a login host for as long as the run lasts.


def _cancel_jobs(folder: RunFolder, arguments: GuardArgs) -> None:
    """This needs nothing from the run's folder."""
    from meshctl.allocators.registry import possible_allocators
    from meshctl.client.release import release

    for allocator in possible_allocators(
        folder.path, on_one_machine=bool(arguments.on_one_machine)
    ):
        with tolerate(log, "release the run's jobs", MeshError):
            release(folder, allocator)


def _stop_run(folder: RunFolder, arguments: GuardArgs) -> None:
    from meshctl import future
    from meshctl.client.control import RunControl
    from meshctl.store.events import stopped

    def open_run() -> RunControl | None:
        """None if the owner gave the lease up just before it went."""
        control = RunControl(folder)
        if lease.read(folder) is not None:
            return control
        folder.plan_file.stat()  # on a disk that is not mounted, everything seems to be gone
        return None

    deadline, cancelled = time.monotonic() + _DISK_SECONDS, False
    while time.monotonic() < deadline:
        try:
            control = future.start(future.in_thread(open_run)).get(_STALL_SECONDS)
        except (MeshError, OSError) as error:  # which includes TimeoutError
            log.warning("could not open the run: %s", str(error) or "the disk gives no answer")
        else:
            if control:
                control.stop(stopped(lease.OWNER_GONE))
            return
        if not cancelled:
            _cancel_jobs(folder, arguments)
            cancelled = True
        with tolerate(log, "see whether the run's folder is there", OSError):
            if folder.is_deleted():
                return
        time.sleep(_RENEW_SECONDS)


def _guard(arguments: GuardArgs) -> None:
    folder, deleted = RunFolder(Path(arguments.lease_file).parent), threading.Event()
    log.info("holding the run for process %d", arguments.owner)
    threading.Thread(target=_keep_renewing, args=(folder, deleted), daemon=True).start()
    while _owner_lives(arguments.owner):
        if deleted.is_set():
            _cancel_jobs(folder, arguments)
            return
    log.warning("process %d is gone, so the run is stopped", arguments.owner)
    _stop_run(folder, arguments)


if __name__ == "__main__":
    process_log.start()
    _guard(entry.parse(GuardArgs, sys.argv[1:]))
