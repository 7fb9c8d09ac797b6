"""Linux process controls that the standard library lacks."""

import contextlib
import gc
import os
import resource
import signal
import time
from collections.abc import Iterator
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_SYS_CLOSE_RANGE, _CLOSE_RANGE_UNSHARE = 436, 2
_FIRST_FREE_DESCRIPTOR, _LAST_DESCRIPTOR = 3, 2**32 - 1
_RLIMIT_LOCKS = 10
_MFD_CLOEXEC = 1
# What people have a scheduler send to their scripts. It reaches every process of the job.
USER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGHUP, signal.SIGINT, signal.SIGXCPU)


def _prctl(option: int, value: int) -> None:
    import ctypes

    if ctypes.CDLL(None, use_errno=True).prctl(option, ctypes.c_ulong(value), 0, 0, 0):
        raise OSError(ctypes.get_errno(), "prctl failed")


def memory_file(name: str) -> int:
    """The descriptor of a file in memory. conda's builds of Python lack `os.memfd_create`."""
    import ctypes

    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor


def adopt_orphans() -> None:
    """Make this process, and not init, the parent of its descendants' orphans."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def die_with_parent(sig: int = signal.SIGKILL) -> None:
    _prctl(_PR_SET_PDEATHSIG, sig)


def ignore_user_signals() -> None:
    for number in USER_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


def heed_user_signals() -> None:
    """As a new Python process does."""
    for number in USER_SIGNALS:
        signal.signal(number, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)


def avoid_vfork() -> None:
    """Have `subprocess` fork, so that a start that is stuck on a disk holds up only its own thread.

    Before 3.11.5, Python keeps the GIL from vfork until the child has changed folder and executed.
    """
    import subprocess

    subprocess._USE_VFORK = False  # type: ignore[misc]


def keep_descriptors_apart() -> None:
    """Give this thread a table of descriptors of its own, with only the standard three.

    What it opens from then on, no fork by another thread inherits. Before Linux 5.9 the table stays
    shared.
    """
    import ctypes

    # Python's handler writes to the event loop's descriptor, from whichever thread it runs in.
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    words = _SYS_CLOSE_RANGE, _FIRST_FREE_DESCRIPTOR, _LAST_DESCRIPTOR, _CLOSE_RANGE_UNSHARE
    ctypes.CDLL(None).syscall(*map(ctypes.c_long, words))


def mark(number: int, pid: int = 0) -> None:
    """Give a process, or this one, a number that all its later descendants will bear.

    It is kept as the soft limit on file locks, which Linux has not enforced since 2.4. Unlike a
    variable, a session or a parent, no way of becoming a daemon changes that.
    """
    with contextlib.suppress(OSError, ValueError):  # it has gone, or the site sets a hard limit
        _, hard = resource.prlimit(pid, _RLIMIT_LOCKS)
        resource.prlimit(pid, _RLIMIT_LOCKS, (number, hard))


def mark_of(pid: int) -> int | None:
    """None for a process that has gone, or is another user's."""
    try:
        return resource.prlimit(pid, _RLIMIT_LOCKS)[0]
    except OSError:
        return None


@contextlib.contextmanager
def lasting_imports() -> Iterator[None]:
    """Keep the garbage collector away from modules, to start sooner."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def children_of(pid: int) -> list[int]:
    """A process that has gone has none."""
    if not Path("/proc/thread-self/children").exists():  # a kernel can be built without
        import psutil

        return [each.pid for each in psutil.process_iter(["ppid"]) if each.info["ppid"] == pid]
    found: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError):  # the thread has ended
                found += map(int, (thread / "children").read_text().split())
    return found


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
    return b"\nState:\tT" in _status(pid)


def is_alive(pid: int) -> bool:
    """False too for one that has ended, and is yet to be waited for."""
    status = _status(pid)
    return bool(status) and b"\nState:\tZ" not in status


def parent_of(pid: int) -> int:
    """0 for one that has gone."""
    return int((_status(pid).partition(b"\nPPid:")[2] or b"0").split()[0])


def _status(pid: int) -> bytes:
    try:
        # Not `stat`, whose reader waits for an exec that may be stuck on a disk.
        return Path(f"/proc/{pid}/status").read_bytes()
    except (FileNotFoundError, ProcessLookupError):
        return b""


def signal_main_thread(pid: int, sig: int) -> None:
    """`kill` may give a signal to any thread. It stands in where glibc is older than 2.30."""
    import ctypes

    tgkill = getattr(ctypes.CDLL(None), "tgkill", None)
    if tgkill is None or tgkill(pid, pid, sig):
        os.kill(pid, sig)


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
    return f"was killed by {signal_name(-code)}"


def signal_name(number: int) -> str:
    try:
        return signal.Signals(number).name
    except ValueError:
        return f"signal {number}"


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
