"""The file `lease`, which is there while a process owns the run, and changes while that lives."""

import time

from meshctl.store.runfolder import RunFolder

_FRESH_SECONDS = 30
OWNER_GONE = "the process that owned the run is gone"


def take(folder: RunFolder) -> None:
    folder.lease.write_bytes(_stamp())


def renew(folder: RunFolder) -> None:
    """In place, so that it works on a full disk. Raises OSError."""
    with folder.lease.open("r+b") as file:
        file.write(_stamp())


def give_up(folder: RunFolder) -> None:
    """Raises OSError unless the lease is known to be gone."""
    try:
        folder.lease.unlink()
    except FileNotFoundError:
        folder.plan_file.stat()  # on a disk that is not mounted, everything seems to be gone


def is_fresh(folder: RunFolder) -> bool:
    """Whether it was renewed lately, by the owner's clock or the file server's. Raises OSError."""
    stamp = read(folder)
    if stamp is None:
        return False
    times = [folder.lease.stat().st_mtime, int(stamp) / 1e9 if stamp.isdigit() else 0]
    return any(abs(time.time() - when) < _FRESH_SECONDS for when in times)


def read(folder: RunFolder) -> bytes | None:
    """The latest stamp, or None if the run has no owner."""
    try:
        return folder.lease.read_bytes()
    except FileNotFoundError:
        return None


def _stamp() -> bytes:
    return b"%020d" % time.time_ns()
