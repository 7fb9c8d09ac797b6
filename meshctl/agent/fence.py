"""Freezing a host's workers when their lease runs out, and thawing them when it is renewed.

The keeper does that, so that it happens even if the agent is frozen. The agent sends it a line
whenever the lease or the workers change: a time on the monotonic clock, and then process groups.
"""

import os
import select
import signal
import time

from meshctl import system

_NEVER = float("inf")


def announce(pipe: int, lease_until: float | None, groups: list[int]) -> None:
    """In the agent. Raises BlockingIOError if the keeper has long stopped reading."""
    deadline = _NEVER if lease_until is None else lease_until
    os.write(pipe, " ".join(map(str, [deadline, *groups])).encode() + b"\n")


def enforce(pipe: int) -> None:
    """In the keeper. Returns once the agent has gone."""
    deadline, unread = _NEVER, b""
    groups: set[int] = set()
    frozen: set[int] = set()
    while True:
        left = deadline - time.monotonic()
        due = groups if left <= 0 else set()
        for group in due - frozen:
            system.signal_group(group, signal.SIGSTOP)
        for group in (frozen & groups) - due:
            system.signal_group(group, signal.SIGCONT)
        frozen = due
        if not select.select([pipe], [], [], left if 0 < left < _NEVER else None)[0]:
            continue
        data = os.read(pipe, 1 << 16)
        if not data:
            return
        *lines, unread = (unread + data).split(b"\n")
        if lines:
            when, *pids = lines[-1].split()
            deadline, groups = float(when), set(map(int, pids))
