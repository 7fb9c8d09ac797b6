"""From hosts' readings to findings. Pure."""

import statistics
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from meshctl import text
from meshctl.health import paths
from meshctl.health.host import HostReading
from meshctl.health.paths import PathReading
from meshctl.rdma.host.findings import Finding, finding

_LOW_SHARE = 0.02  # of a disk's space or inodes
_SMALL_SHM = 128 << 20  # Docker's default is 64 MiB. NCCL and data loaders need more
_LOW_MEMORY_SHARE = 0.5
_SKEW_SECONDS = 1.0


class Offset(NamedTuple):
    """How far a host's clock is ahead of ours, give or take `error`."""

    seconds: float
    error: float

    @classmethod
    def of(cls, reading: HostReading, sent_at: float, received_at: float) -> "Offset":
        there, back = reading.asked_at - sent_at, received_at - reading.answered_at
        return cls((there - back) / 2, abs(there + back) / 2)


def judge_paths(
    readings: Mapping[str, HostReading], named: Collection[str], *, is_training: bool
) -> Iterator[Finding]:
    """Trouble that every host has is no one host's fault, so it is mostly a warning.

    It fails the check only before training starts, and only for a path that the user has `named`.
    The run may well do without the other paths.
    """
    troubles = {
        (host, each.path): paths.trouble(each)
        for host, reading in readings.items()
        for each in reading.paths
    }
    sharing = Counter((path, found.code) for (_, path), found in troubles.items() if found)
    for host, reading in readings.items():
        for each in reading.paths:
            found = troubles[host, each.path]
            if found is None:
                yield from _little_room(host, each)
                continue
            is_everywhere = sharing[each.path, found.code] == len(readings)
            if each.path in named:
                fails = not (is_everywhere and is_training)
            else:
                # Programs fall back to /tmp where TMPDIR is missing.
                fails = not is_everywhere and found.code != "path-missing"
            yield finding(found.code, "fail" if fails else "warn", found.message, hosts=[host])


def _little_room(host: str, reading: PathReading) -> Iterator[Finding]:
    path, space = reading.path, reading.space
    if path == paths.SHARED_MEMORY and space and space.free < _SMALL_SHM:
        message = f"{path} has only {text.size(space.free)} free"
        yield finding("small-shm", "warn", message, hosts=[host])
    for what, room in (("space", space), ("inodes", reading.inodes)):
        if room and room.free < _LOW_SHARE * room.total:
            message = f"the disk of {path} has less than {_LOW_SHARE:.0%} of its {what} left"
            yield finding("disk-full", "warn", message, hosts=[host])


def judge_idle(readings: Mapping[str, HostReading]) -> Iterator[Finding]:
    """Of hosts on which the run has nothing working yet."""
    available = [reading.available_memory for reading in readings.values()]
    for host, reading in readings.items():
        expected, whose = reading.promised_memory, "the job was given"
        if not expected:
            expected, whose = statistics.median_high(available), "other hosts have"
        if reading.available_memory < _LOW_MEMORY_SHARE * expected:
            has = text.size(reading.available_memory)
            message = f"only {has} of memory are available, where {whose} {text.size(expected)}"
            yield finding("low-memory", "warn", message, hosts=[host])
        if strays := reading.strays:
            first, *others = strays
            more = f", and {len(others)} more" if others else ""
            who = f"{first.name} (process {first.pid} of {first.user}){more}"
            yield finding("stray-load", "warn", f"the job's CPUs also run {who}", hosts=[host])


def judge_clocks(offsets: Mapping[str, Offset]) -> Iterator[Finding]:
    """Against the median, so of two hosts that differ both are named."""
    if not offsets:
        return
    usual = statistics.median(offset.seconds for offset in offsets.values())
    doubt = statistics.median(offset.error for offset in offsets.values())
    for host, offset in offsets.items():
        skew = offset.seconds - usual
        if abs(skew) - offset.error - doubt > _SKEW_SECONDS:
            side = "ahead of" if skew > 0 else "behind"
            message = f"its clock is {text.duration(abs(skew))} {side} the hosts' median"
            yield finding("clock-skew", "warn", message, hosts=[host])
