"""What the agents last told of the processes that they run."""

from collections.abc import Iterable

from meshctl.remote.protocol import HostState, ProcState
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.heartbeats import Heartbeats


def host(heartbeats: Heartbeats, name: str) -> HostState | None:
    member = heartbeats.members.get(name)
    return member.seen if member else None


def process(heartbeats: Heartbeats, name: str, key: str) -> ProcState | None:
    seen = host(heartbeats, name)
    return seen.procs.get(key) if seen else None


def workers(heartbeats: Heartbeats, replica: Replica) -> dict[int, ProcState]:
    """Each rank that there is news of."""
    found = {}
    for worker in replica.workers:
        if proc := process(heartbeats, worker.host, keys.worker_key(replica, worker.rank)):
            found[worker.rank] = proc
    return found


def furthest_step(procs: Iterable[ProcState]) -> int:
    """0 if none has taken one."""
    return max((proc.step or 0 for proc in procs), default=0)
