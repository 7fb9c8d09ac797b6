"""Telling whose fault a silence is. Pure: agents, the supervisor and the simulation feed it.

A host that hears nothing may be the one that is cut off. So it asks three witnesses: the voters
(a few of the run's agents), the shared disk, and the scheduler. It is *in touch* if it hears

- all voters, while no other host of the run is missing, or
- most voters, and the scheduler, or
- half of the voters, and the disk.

Only a host that is in touch, or hears a supervisor that is, renews its workers' lease. Two halves
can both be in touch, but then they see each other on the disk.
"""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

MAX_VOTERS = 7

# Shares of host_timeout. Each argument for safety rests on their order.
POLL = 0.1  # between two heartbeats, on the network or on the disk
LATE = 0.115  # after this much silence, the voters try whether they can reach the host
OVERDUE = 0.25  # after this much silence, both sides turn to the other witnesses
FRESH = 0.35  # the oldest evidence that may be acted on
DEAF = 0.4  # a voter vouches for others only after this long without a supervisor
STALE = 0.5  # a heartbeat on the disk that stands still this long has stopped
LEASE = 0.9  # so that a host has frozen its workers before it can be lost


@dataclass
class Witnesses:
    """What one host has learnt from the disk and the scheduler.

    An answer counts from the time of its question, since the asker may have been frozen between.
    """

    timeout: float  # host_timeout
    disk_at: float = -math.inf
    disk_since: float = math.inf  # it has answered without a break
    scheduler_at: float = -math.inf
    changed_at: dict[str, float] = field(default_factory=dict)  # each host's heartbeat on the disk
    _beats: dict[str, object] = field(default_factory=dict)
    _watched_since: dict[str, float] = field(default_factory=dict)
    _scheduler_failed_at: float = -math.inf

    def disk_answered(self, asked_at: float, now: float, beats: Mapping[str, object]) -> None:
        """We have written our own heartbeat, and read those in `beats`."""
        if asked_at - self.disk_at > FRESH * self.timeout:
            self.disk_since = asked_at
        self.disk_at = asked_at
        for host, beat in beats.items():
            if self._beats.get(host, beat) != beat:
                self.changed_at[host] = now
        self._beats = dict(beats)
        self._watched_since = {host: self._watched_since.get(host, now) for host in beats}

    def has_stood_still(self, since: float) -> bool:
        """Whether a file that last changed then has been seen to stay the same for long enough."""
        return self.disk_at - max(since, self.disk_since) > STALE * self.timeout

    def has_stopped(self, host: str) -> bool:
        """Whether its heartbeat on the disk has. Time before we began to read it does not count."""
        watched_since = self._watched_since.get(host, -math.inf)
        return self.has_stood_still(max(self.changed_at.get(host, -math.inf), watched_since))

    def all_have_stopped(self, hosts: Collection[str]) -> bool:
        """False if there is one whose heartbeat we have yet to read."""
        return bool(hosts) and all(h in self._beats and self.has_stopped(h) for h in hosts)

    def scheduler_answered(self, asked_at: float) -> None:
        # After an outage, the other hosts get time to come back and tell what happened meanwhile.
        if asked_at - self._scheduler_failed_at > self.timeout:
            self.scheduler_at = asked_at

    def scheduler_failed(self, now: float) -> None:
        self._scheduler_failed_at = now

    def is_fresh(self, moment: float, now: float) -> bool:
        return now - moment <= FRESH * self.timeout

    def has_disk(self, now: float) -> bool:
        return self.is_fresh(self.disk_at, now)

    def in_touch_at(self, voters: Iterable[float], now: float, *, missing: bool = False) -> float:
        """The latest moment at which we were in touch, given when each voter last answered.

        A `missing` host may live, and takes over if it alone has the disk and the scheduler.
        """
        latest_first = sorted(voters, reverse=True)
        if not latest_first:
            return now
        all_at = -math.inf if missing else latest_first[-1]
        half_at = latest_first[(len(latest_first) - 1) // 2]
        return max(
            all_at,
            min(majority_at(latest_first), self.scheduler_at),
            min(half_at, self.disk_at),
        )


def majority_at(voters: Iterable[float]) -> float:
    """The latest moment since which most of the voters have answered."""
    latest_first = sorted(voters, reverse=True)
    return latest_first[len(latest_first) // 2] if latest_first else math.inf
