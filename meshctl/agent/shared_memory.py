"""Which blocks in /dev/shm a process uses. A block is known by its inode.

Reading another process's memory map can block, so `used_by` and `users` belong in a thread.
"""

import logging
import os
from collections.abc import Collection
from pathlib import Path

from meshctl import files
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

FOLDER = Path("/dev/shm")
_PREFIX = f"{FOLDER}/"


def changed_at() -> int:
    """A number that changes whenever a block comes or goes."""
    with tolerate(log, f"look at {FOLDER}", OSError, level=logging.DEBUG):
        return FOLDER.stat().st_mtime_ns
    return 0


def blocks() -> dict[int, str]:
    """Each block's name."""
    with tolerate(log, f"list {FOLDER}", OSError, level=logging.DEBUG), os.scandir(FOLDER) as found:
        return {e.inode(): e.name for e in found if e.is_file(follow_symlinks=False)}
    return {}


def used_by(pid: int, *, as_memory: bool) -> set[int]:
    """The blocks that a process has mapped or open.

    With `as_memory`, only those that it both reads and writes, as the maker of shared memory does.
    That leaves out a data set that it reads there, and a checkpoint that it saves there.
    """
    used = set()
    for line in (files.read_text(Path(f"/proc/{pid}/maps")) or "").split("\n"):
        if _PREFIX in line:
            _, access, _, _, inode, path = line.split(maxsplit=5)
            if path.startswith(_PREFIX) and (not as_memory or access == "rw-s"):
                used.add(int(inode))
    descriptors = Path(f"/proc/{pid}/fd")
    for link in (descriptors / name for name in files.names(descriptors)):
        with tolerate(log, f"follow {link}", OSError, level=logging.DEBUG):
            if str(link.readlink()).startswith(_PREFIX) and (not as_memory or _is_two_way(link)):
                used.add(link.stat().st_ino)
    return used


def _is_two_way(link: Path) -> bool:
    """In /proc, a link's own mode tells how its file was opened."""
    read_and_write = 0o600
    return link.lstat().st_mode & read_and_write == read_and_write


def users(wanted: Collection[int]) -> dict[int, set[int]]:
    """Each process that we can see using some of these blocks, with those that it uses."""
    pids = (int(name) for name in files.names(Path("/proc")) if name.isdigit())
    used = {pid: used_by(pid, as_memory=False).intersection(wanted) for pid in pids}
    return {pid: found for pid, found in used.items() if found}


def remove(block: int, name: str) -> None:
    """Unless it is another user's, or its name has gone to another block."""
    path = FOLDER / name
    with tolerate(log, f"remove {path}", OSError, level=logging.DEBUG):
        found = path.lstat()
        if (found.st_ino, found.st_uid) == (block, os.geteuid()):
            path.unlink()
            log.info("removed %s, which a worker left behind", path)
