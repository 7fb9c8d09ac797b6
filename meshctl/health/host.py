"""What a check reads of a host itself: its paths, memory, load and clock."""

import contextlib
import os
import time
from collections.abc import Mapping

from msgspec import Struct

from meshctl.health.paths import PathReading
from meshctl.wire import Request

_STRAY_SECONDS = 5  # of age, as anything works hard while it starts
_STRAY_CPUS = 0.5  # on average over its life


class Stray(Struct, frozen=True):
    pid: int
    name: str
    user: str
    cpus: float


class HostReading(Struct, frozen=True, kw_only=True):
    paths: list[PathReading]
    available_memory: int  # to this job, with what it holds already
    promised_memory: int | None  # by its cgroup
    strays: list[Stray]
    asked_at: float  # by the host's own clock
    answered_at: float


class ReadHost(Request[HostReading], frozen=True):
    timeout: float  # for each path


def strays(ours: Mapping[str, str]) -> list[Stray]:
    """The processes that keep our CPUs busy, and have none of the variables in `ours`."""
    import psutil

    found, now, our_cpus = [], time.time(), os.sched_getaffinity(0)
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):  # it has ended, or is hidden from us
            age = now - process.create_time()
            cpus = sum(process.cpu_times()[:2]) / max(age, _STRAY_SECONDS)
            if age < _STRAY_SECONDS or cpus < _STRAY_CPUS:
                continue
            threads = (psutil.Process(thread.id) for thread in process.threads())
            is_running = any(thread.status() == psutil.STATUS_RUNNING for thread in threads)
            env = process.as_dict(["environ"])["environ"] or {}  # another user's is closed
            is_ours = bool(ours.items() & env.items())
            if is_running and not is_ours and our_cpus & os.sched_getaffinity(process.pid):
                found.append(Stray(process.pid, process.name(), process.username(), round(cpus, 1)))
    return sorted(found, key=lambda stray: -stray.cpus)
