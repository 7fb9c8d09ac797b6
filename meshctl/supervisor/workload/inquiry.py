"""Gathering the hosts' alarms, so that `causes` can explain a failure."""

import asyncio
import logging
import time

from meshctl import future
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import causes
from meshctl.supervisor.workload.causes import Clue

log = logging.getLogger(__name__)
_WITNESSES = 3
_WITNESS_SECONDS = 1


async def explain(
    failure: ev.ReplicaFailed, state: State, heartbeats: Heartbeats
) -> ev.ReplicaFailed:
    """It waits only where a path is in trouble, to ask other hosts about that."""
    if failure.kind == "host":
        return failure
    replica = state.replicas[failure.replica]
    clue = causes.best_clue(failure, replica, _clues(state, heartbeats))
    if clue is None:
        return causes.unexplained(failure)
    is_local = bool(clue.raised.path) and await _is_well_elsewhere(clue, state, heartbeats)
    return causes.explained(failure, replica, clue, is_local=is_local)


def _clues(state: State, heartbeats: Heartbeats) -> list[Clue]:
    training = (name for replica in state.replicas if replica.live for name in replica.hosts)
    members = filter(None, map(heartbeats.members.get, training))
    to_wall_clock = time.time() - time.monotonic()
    return [
        Clue(member.host.name, raised, member.seen_at + to_wall_clock - raised.ago)
        for member in members
        for raised in (member.seen.alarms if member.seen else ())
    ]


async def _is_well_elsewhere(clue: Clue, state: State, heartbeats: Heartbeats) -> bool:
    """Others look now: their last look may be from before a shared disk filled or stalled."""
    path = clue.raised.path

    async def is_well_on(name: str) -> bool:
        member = heartbeats.members.get(name)
        with tolerate(log, f"ask {name} about {path}", MeshError, TimeoutError):
            async with asyncio.timeout(_WITNESS_SECONDS):
                seen = await member.refresh(look=True) if member else None
            if seen and path not in seen.unanswered:
                return all(raised.is_over for raised in seen.alarms if raised.path == path)
        return False

    others = [
        host
        for host in state.hosts.values()
        if host.usable and host.name != clue.host and not heartbeats.is_overdue(host.name)
    ]
    others.sort(key=lambda host: (path in host.troubled_paths, not host.is_spare))
    return any(await future.together(is_well_on(host.name) for host in others[:_WITNESSES]))
