"""Linux process controls that the standard library lacks."""

import contextlib
import os
import resource
import signal
import time
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def _prctl(option: int, value: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def adopt_orphans() -> None:
    """Make this process, and not init, the parent of its descendants' orphans."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(sig: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, sig)


def name_process(name: str) -> None:
    """Set the name that top and `ps -o comm` show. The kernel keeps 15 bytes."""
    Path("/proc/self/comm").write_text(name)


def prefer_huge_pages(address: int, length: int) -> None:
    """Ask for transparent huge pages, which fault in several times faster. It is only a hint."""
    import ctypes
    import mmap

    start = address + -address % mmap.PAGESIZE  # rounded up to a page
    span = ctypes.c_void_p(start), ctypes.c_size_t(address + length - start)
    ctypes.CDLL(None).madvise(*span, mmap.MADV_HUGEPAGE)


def raise_limits() -> None:
    """Lift the soft limits on locked memory and open files, which SLURM copies from the login."""
    for limit in (resource.RLIMIT_MEMLOCK, resource.RLIMIT_NOFILE):
        _, hard = resource.getrlimit(limit)
        with contextlib.suppress(ValueError, OSError):  # the agent logs the limits that it got
            resource.setrlimit(limit, (hard, hard))


def bind_to_node(pid: int, node: int) -> None:
    """Keep a process on those of its CPUs that belong to a NUMA node, if there are any."""
    listed = Path(f"/sys/devices/system/node/node{node}/cpulist").read_text().strip()
    spans = [span.partition("-") for span in listed.split(",") if span]
    cpus = {cpu for low, _, high in spans for cpu in range(int(low), int(high or low) + 1)}
    if allowed := cpus & os.sched_getaffinity(pid):
        os.sched_setaffinity(pid, allowed)


def is_stopped(pid: int) -> bool:
    """Whether a signal has stopped the process. One that is gone is not stopped."""
    import psutil

    try:
        return psutil.Process(pid).status() == psutil.STATUS_STOPPED
    except psutil.NoSuchProcess:
        return False


def signal_group(pid: int, sig: int) -> None:
    """A group that has gone already is no error."""
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(pid, sig)


def shell_status(code: int) -> int:
    """An exit code as a shell reports it, from one as `subprocess` does."""
    return code if code >= 0 else 128 - code


def describe_exit(code: int) -> str:
    """Words for an exit code as `subprocess` reports it."""
    if code >= 0:
        return f"exited with status {code}"
    try:
        return f"was killed by {signal.Signals(-code).name}"
    except ValueError:
        return f"was killed by signal {-code}"


class AwakeClock:
    """Monotonic seconds that leave out the times when this process was frozen.

    After SLURM resumes a suspended job, its peers' silence must not count against them. Read the
    clock at least once a second.
    """

    _LONGEST_GAP = 2.0  # between two readings; any more is taken for a freeze

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._seconds = 0.0

    def __call__(self) -> float:
        now = time.monotonic()
        self._seconds += min(now - self._read_at, self._LONGEST_GAP)
        self._read_at = now
        return self._seconds
