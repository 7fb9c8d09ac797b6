"""The files `epochs/N`. A supervisor owns the one that was created for it, and keeps rewriting it.

Every function raises OSError when the disk gives no answer.
"""

import msgspec
from msgspec import Struct, field

from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder
from meshctl.wire import Address


class EpochFile(Struct, frozen=True):
    """A supervisor's heartbeat on the shared disk."""

    host: str
    count: int = 0  # of rewrites; 0 until the supervisor has started
    witnesses: dict[str, Address] = field(default_factory=dict)  # agents to ask for their view
    lost: list[str] = field(default_factory=list)
    resigned: bool = False
    version: int = 1


def newest(folder: RunFolder) -> int:
    """0 if there is none."""
    names = (path.name for path in folder.epochs.iterdir())
    return max((int(name) for name in names if name.isdecimal()), default=0)


def read(folder: RunFolder, epoch: int) -> EpochFile | None:
    """None if there is no such epoch, or NFS has yet to show its content."""
    try:
        return msgspec.json.decode((folder.epochs / str(epoch)).read_bytes(), type=EpochFile)
    except (FileNotFoundError, msgspec.DecodeError):
        return None


def claim(folder: RunFolder, epoch: int, host: str) -> bool:
    """Of all hosts that claim one epoch, exactly one gets True."""
    return atomic.create(folder.epochs / str(epoch), msgspec.json.encode(EpochFile(host)))


def rewrite(folder: RunFolder, epoch: int, content: EpochFile) -> None:
    atomic.replace(folder.epochs / str(epoch), msgspec.json.encode(content))


def last_rewritten(folder: RunFolder) -> float:
    """When a supervisor last gave a sign of life, by the file server's clock; 0 if none has."""
    epoch = newest(folder)
    return (folder.epochs / str(epoch)).stat().st_mtime if epoch else 0
