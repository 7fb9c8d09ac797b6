"""The keys by which agents know the processes that a supervisor starts."""

import re

from meshctl.store.records import Replica
from meshctl.store.state import State


def prefix(replica: Replica) -> str:
    """What the keys of all processes of a replica's latest incarnation start with."""
    return f"replica{replica.index}.{replica.incarnation}."


def worker_key(replica: Replica, rank: int) -> str:
    return f"{workers_prefix(replica)}{rank}."


def workers_prefix(replica: Replica) -> str:
    return f"{prefix(replica)}rank"


def store_key(replica: Replica) -> str:
    return f"{prefix(replica)}store."


def is_stray(key: str, host: str, state: State) -> bool:
    """Whether a supervisor started this process, and the state has no place for it."""
    if re.fullmatch(r"lighthouse\.\d+\.", key):
        lighthouse = state.lighthouse
        return not (lighthouse and lighthouse.host == host and key == lighthouse_key(state))
    if not re.match(r"replica\d+\.\d+\.", key):
        return False
    known = (r for r in state.replicas if r.phase != "idle" and host in r.hosts)
    return not any(key.startswith(prefix(replica)) for replica in known)


def lighthouse_key(state: State) -> str:
    return f"lighthouse.{state.lighthouses}."
