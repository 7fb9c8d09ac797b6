"""The lease that ties a run to the process that started it.

A small guard process renews the lease for as long as its owner lives, even if the owner is
suspended or holds the GIL. When the owner dies the guard stops the run, queued jobs included. If
both die with their host, the supervisor sees the lease stand still and ends the run itself.

Usage: python -m meshctl.client.lease LEASE_FILE OWNER_PID
"""

import contextlib
import os
import select
import subprocess
import sys
import time
from pathlib import Path

from meshctl import entry

EXPIRY_SECONDS = 30
_RENEW_SECONDS = 3


class Lease:
    def __init__(self, file: Path) -> None:
        self._file = file
        file.write_bytes(_stamp())
        with (file.parent / "logs" / "guard.log").open("ab") as log:
            self._guard = subprocess.Popen(
                entry.command(__name__, [str(file), str(os.getpid())]),
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                cwd="/",
                start_new_session=True,
            )

    def give_up(self) -> None:
        """Let the run go on, or stay ended, without an owner."""
        self._file.unlink(missing_ok=True)
        self._guard.kill()
        self._guard.communicate()


def _stamp() -> bytes:
    return b"%020d" % time.time_ns()


def _guard(file: Path, owner: int) -> None:
    # The pipe closes when the owner dies, unless a child that it forked keeps a copy.
    while os.getppid() == owner and not select.select([sys.stdin], [], [], _RENEW_SECONDS)[0]:
        if not file.exists():
            return
        with contextlib.suppress(OSError), file.open("r+b") as lease:  # in place: disks fill up
            lease.write(_stamp())
    if file.exists():
        from meshctl.client.tracker import Tracker, stopped
        from meshctl.store.runfolder import RunFolder

        Tracker(RunFolder(file.parent)).stop(stopped("the process that owned the run is gone"))


if __name__ == "__main__":
    _guard(Path(sys.argv[1]), int(sys.argv[2]))
