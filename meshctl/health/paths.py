"""Whether a host's paths answer, and have room."""

import asyncio
import os
from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from meshctl import future, text
from meshctl.config.spec import Plan

SHARED_MEMORY = "/dev/shm"
_FULL_BYTES, _FULL_INODES = 64 << 20, 100
_FULL_SHARE = 0.05  # or a small disk would be full while it is empty


class Room(Struct, frozen=True):
    free: int
    total: int

    def is_used_up(self, least: int) -> bool:
        return self.free < min(least, _FULL_SHARE * self.total)


class PathReading(Struct, frozen=True, omit_defaults=True):
    path: str
    stalled_for: float | None = None
    error: str = ""
    space: Room | None = None  # None where nothing can be written, or the file system does not tell
    inodes: Room | None = None


class Trouble(NamedTuple):
    code: str
    message: str


def of_a_run(plan: Plan, folder: os.PathLike[str]) -> list[str]:
    """Those that the user has named, and those that any run on this host needs."""
    env = {**os.environ, **(plan.config.trainer.env if plan.config.trainer else {})}
    needed = [plan.workdir, os.fspath(folder), env.get("TMPDIR") or "/tmp", SHARED_MEMORY]
    return list(dict.fromkeys([*plan.config.health.paths, *needed]))


class Paths:
    """A stalled mount keeps the thread that asked it, so it is not asked again until it answers."""

    def __init__(self) -> None:
        self._asked: dict[str, tuple[float, asyncio.Task[PathReading]]] = {}

    async def read(self, paths: Sequence[str], timeout: float) -> list[PathReading]:
        clock = asyncio.get_running_loop().time
        for path in paths:
            if path not in self._asked or self._asked[path][1].done():
                self._asked[path] = clock(), asyncio.create_task(future.in_thread(_read, path))
        asked = [self._asked[path] for path in paths]
        await asyncio.wait([answer for _, answer in asked], timeout=timeout)
        return [
            answer.result() if answer.done() else PathReading(path, stalled_for=clock() - since)
            for path, (since, answer) in zip(paths, asked, strict=True)
        ]


def _read(path: str) -> PathReading:
    try:
        disk = os.statvfs(path)  # which, unlike stat, NFS does not answer from its cache
    except OSError as error:
        return PathReading(path, error=error.strerror or str(error))
    if disk.f_flag & os.ST_RDONLY:
        return PathReading(path)
    space = Room(disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize)
    inodes = Room(disk.f_favail, disk.f_files)
    return PathReading(
        path, space=space if space.total else None, inodes=inodes if inodes.total else None
    )


def trouble(reading: PathReading) -> Trouble | None:
    path, space, inodes = reading.path, reading.space, reading.inodes
    if reading.stalled_for is not None:
        return Trouble("path-stalled", f"{path} does not answer")
    if reading.error:
        return Trouble("path-missing", f"{path} cannot be reached: {reading.error}")
    if space and space.is_used_up(_FULL_BYTES):
        left = f"{text.size(space.free)} of {text.size(space.total)} are free"
        return Trouble("disk-full", f"the disk of {path} is full: {left}")
    if inodes and inodes.is_used_up(_FULL_INODES):
        left = f"{inodes.free} of {inodes.total} are free"
        return Trouble("disk-full", f"the disk of {path} is out of inodes: {left}")
    return None
