"""Copying straight from another process's memory.

Only reads cross a process boundary. To write, a peer asks the owner to read, so nobody but a
memory's owner ever changes it, and the owner can always stop.
"""

import ctypes
import functools
import logging
import math
import os
import secrets
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec import Struct

from meshctl import files
from meshctl.errors import SupervisionError

log = logging.getLogger(__name__)

PIECE = 32 << 20  # bytes copied between two checks of a deadline
_MAX_THREADS = 4  # the other cores are left to the program
_THREADS = min(_MAX_THREADS, len(os.sched_getaffinity(0)))
_PARALLEL_FROM = 2 << 20  # a smaller share is not worth handing to a thread

_libc = ctypes.CDLL(None, use_errno=True)
_libc.process_vm_readv.restype = ctypes.c_ssize_t
# Random bytes that another process tries to read, to find out whether it may.
_marker = ctypes.create_string_buffer(16)


class ProcessIdentity(Struct, frozen=True):
    """What another process needs to find out whether it can read this one."""

    machine: str
    pid: int
    address: int
    content: bytes


@functools.cache
def _identity(pid: int) -> ProcessIdentity:
    _marker.raw = secrets.token_bytes(len(_marker))
    boot = files.read_text(Path("/proc/sys/kernel/random/boot_id"))
    machine = f"{boot} {Path('/proc/self/ns/pid').stat().st_ino}"
    return ProcessIdentity(machine, pid, ctypes.addressof(_marker), _marker.raw)


def identity() -> ProcessIdentity:
    return _identity(os.getpid())


def can_read(other: ProcessIdentity) -> bool:
    """False on another host, in another PID namespace, or where ptrace rules forbid it."""
    seen = ctypes.create_string_buffer(len(other.content))
    try:
        if other.machine == identity().machine:
            read(other.pid, other.address, ctypes.addressof(seen), len(seen))
    except SupervisionError:
        log.debug("process %d is on this host, but its memory cannot be read", other.pid)
        return False
    return seen.raw == other.content


@functools.cache
def _pool(_pid: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "meshctl-copy")


def read(pid: int, source: int, target: int, length: int) -> None:
    """Copy from `pid` to here. The kernel copies page by page, so large reads are shared out."""

    def part(start: int, size: int) -> bool:
        here, there = ((ctypes.c_size_t * 2)(base + start, size) for base in (target, source))
        one, flags = ctypes.c_ulong(1), ctypes.c_ulong(0)
        return bool(_libc.process_vm_readv(pid, here, one, there, one, flags) == size)

    share = max(_PARALLEL_FROM, math.ceil(length / _THREADS))
    starts = range(share, length, share)
    others = [_pool(os.getpid()).submit(part, at, min(share, length - at)) for at in starts]
    copied = [part(0, min(share, length))]
    copied += [other.result() for other in others]  # wait for every thread, even after a failure
    if not all(copied):
        raise SupervisionError(f"the memory of process {pid} is gone")
