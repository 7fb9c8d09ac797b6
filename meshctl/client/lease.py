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
from pathlib import Path
from typing import NamedTuple

from meshctl import entry, process_log
from meshctl.store import lease
from meshctl.store.runfolder import RunFolder

log = logging.getLogger("meshctl.guard")

_RENEW_SECONDS = 3


class GuardArgs(NamedTuple):
    lease_file: str
    owner: int


class Lease:
    """The owner's end."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        lease.take(folder)
        with folder.log("guard").open("ab") as output:
            self._guard = subprocess.Popen(
                entry.command(__name__, GuardArgs(str(folder.lease), os.getpid())),
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd="/",
                start_new_session=True,
            )

    def give_up(self) -> None:
        """Let the run go on, or stay ended, without an owner."""
        self._folder.lease.unlink(missing_ok=True)
        self._guard.kill()
        self._guard.communicate()


def _owner_lives(owner: int) -> bool:
    """Waits until the next renewal is due."""
    # The pipe closes when the owner dies, unless a child that it forked keeps a copy.
    pipe_closed = select.select([sys.stdin], [], [], _RENEW_SECONDS)[0]
    return not pipe_closed and os.getppid() == owner


def _guard(arguments: GuardArgs) -> None:
    folder = RunFolder(Path(arguments.lease_file).parent)
    log.info("holding the run for process %d", arguments.owner)
    while _owner_lives(arguments.owner):
        try:
            lease.renew(folder)
        except FileNotFoundError:
            return
        except OSError as error:
            log.warning("could not renew the lease: %s", error)
    if folder.lease.exists():
        # Imported only now, as the guard idles on a login host for as long as the run lasts.
        from meshctl.client.control import RunControl
        from meshctl.store.events import stopped

        log.warning("process %d is gone, so the run is stopped", arguments.owner)
        RunControl(folder).stop(stopped(lease.OWNER_GONE))


if __name__ == "__main__":
    process_log.start()
    _guard(entry.parse(GuardArgs, sys.argv[1:]))
