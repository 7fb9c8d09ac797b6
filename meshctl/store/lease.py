"""The file `lease`, which is there while a process owns the run, and changes while that lives."""

import time

from meshctl.store.runfolder import RunFolder

EXPIRY_SECONDS = 30
OWNER_GONE = "the process that owned the run is gone"


def take(folder: RunFolder) -> None:
    folder.lease.write_bytes(_stamp())


def renew(folder: RunFolder) -> None:
    """In place, so that it works on a full disk. Raises FileNotFoundError once it is given up."""
    with folder.lease.open("r+b") as file:
        file.write(_stamp())


def read(folder: RunFolder) -> bytes | None:
    """The latest stamp, or None if the run has no owner."""
    try:
        return folder.lease.read_bytes()
    except FileNotFoundError:
        return None


def _stamp() -> bytes:
    return b"%020d" % time.time_ns()
