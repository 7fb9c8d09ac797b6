"""Whether a process, or any below it, does work."""

import contextlib
import os
import time
from pathlib import Path

from meshctl import system

_BUSY_SHARE = 0.02  # of a core. Pools and pollers that wait for work use less
_BUSY_BYTES = 10_000  # read or written in a second, as by a slow upload
_CLOCK_SECONDS = 0.02  # by which the kernel's count of CPU time can be off
_CPU_FIELDS = slice(11, 15)  # of `stat`, after the name: its own ticks, and its ended children's
_IO_FIELDS = slice(1, 4, 2)  # of the words in `io`: the values of rchar and wchar


class Meter:
    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._own_cpu = self._own_bytes = 0.0  # what the looking has cost
        self._last: tuple[float, float] | None = None

    def has_worked(self, within: float) -> bool:
        """Whether they have used as much CPU or I/O as slow work does `within` so many seconds.

        That counts from the first call, or from the last that returned True.
        """
        began = time.thread_time()
        ticks, moved, waits_for_disk = 0, 0.0, False
        family = [self._pid]
        for pid in family:  # the list grows as it is walked
            with contextlib.suppress(OSError):  # it has ended
                folder = Path(f"/proc/{pid}")
                ticks += sum(map(int, self._stat(folder)[_CPU_FIELDS]))
                waits_for_disk |= any(self._stat(task)[0] == "D" for task in folder.glob("task/*"))
                moved += sum(map(int, self._read(folder / "io").split()[_IO_FIELDS]))
            family += system.children_of(pid)
        cpu = ticks / os.sysconf("SC_CLK_TCK")
        if self._pid == os.getpid():
            cpu, moved = cpu - self._own_cpu, moved - self._own_bytes
        self._own_cpu += time.thread_time() - began
        last_cpu, last_moved = self._last or (cpu, moved)
        has_worked = (
            waits_for_disk
            or abs(cpu - last_cpu) > _BUSY_SHARE * within + _CLOCK_SECONDS
            or abs(moved - last_moved) > _BUSY_BYTES * within
        )
        self._last = (cpu, moved) if has_worked else (last_cpu, last_moved)
        return has_worked

    def _stat(self, task: Path) -> list[str]:
        return self._read(task / "stat").rpartition(")")[2].split()

    def _read(self, path: Path) -> str:
        text = path.read_text(errors="replace")
        self._own_bytes += len(text)
        return text
