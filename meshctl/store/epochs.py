"""Heartbeats on the shared disk: a supervisor keeps rewriting its file `epochs/N`, and an agent its
`hosts/HOST.beat` whenever the network is in doubt.

Every function raises OSError when the disk gives no answer.
"""

import errno
import os
import time
from collections.abc import Iterable
from pathlib import Path

import msgspec
from msgspec import Struct, field

from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder
from meshctl.wire import Address

_BLOCK = 4096


class EpochFile(Struct, frozen=True):
    """A supervisor's heartbeat on the shared disk."""

    host: str
    count: int = 0  # of rewrites; 0 until the supervisor has started
    witnesses: dict[str, Address] = field(default_factory=dict)  # the voters
    lost: list[str] = field(default_factory=list)
    resigned: bool = False
    version: int = 1
    fenced: list[str] = field(default_factory=list)  # about to be lost
    ping: list[str] = field(default_factory=list)  # as in `Configure`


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


def read_newest(folder: RunFolder) -> tuple[int, EpochFile | None]:
    epoch = newest(folder)
    return epoch, read(folder, epoch) if epoch else None


def claim(folder: RunFolder, epoch: int, content: EpochFile) -> bool:
    """Of all hosts that claim one epoch, exactly one gets True."""
    return atomic.create(folder.epochs / str(epoch), msgspec.json.encode(content))


def rewrite(folder: RunFolder, epoch: int, content: EpochFile) -> None:
    path, data = folder.epochs / str(epoch), msgspec.json.encode(content)
    try:
        atomic.replace(path, data)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        _overwrite(path, data.ljust(max(path.stat().st_size, _BLOCK)))


def beat(folder: RunFolder, host: str) -> None:
    _overwrite(folder.hosts / f"{host}.beat", b"%020d" % time.time_ns())


def read_beats(folder: RunFolder, hosts: Iterable[str]) -> dict[str, bytes]:
    """Only a change in one means anything, as the hosts' clocks differ."""
    return {host: _content(folder.hosts / f"{host}.beat") for host in hosts}


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _overwrite(path: Path, data: bytes) -> None:
    """In place, which needs no new block, and so works on a full disk."""
    with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)


def last_rewritten(folder: RunFolder) -> float:
    """When a supervisor last gave a sign of life, by the file server's clock; 0 if none has."""
    epoch = newest(folder)
    return (folder.epochs / str(epoch)).stat().st_mtime if epoch else 0
