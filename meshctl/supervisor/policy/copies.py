"""Which replicas hold the model's state, and whom the lighthouse must wait for. Pure."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from meshctl.remote.protocol import Membership


@dataclass(frozen=True)
class ReplicaView:
    """A running replica, none of whose workers has ended, as its hosts last told."""

    hosts: Sequence[str]
    uses_torchft: bool = False
    torchft_id: str | None = None  # while its manager sends heartbeats
    committed_in: int | None = None  # the quorum of its latest step, where steps can be seen


def holders(replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
    """Those that were in the latest quorum. With no steps to see, any may hold the state."""
    latest = max((r.committed_in for r in replicas if r.committed_in is not None), default=None)
    return [replica for replica in replicas if replica.committed_in == latest]


def last_copies(replicas: Sequence[ReplicaView], silent: Collection[str]) -> set[str]:
    """The hosts whose loss would leave some state on no replica that we hear."""
    held = holders(replicas)
    if any(r.uses_torchft and not any(host in silent for host in r.hosts) for r in held):
        return set()
    return {host for replica in held for host in replica.hosts}


def membership(
    replicas: Sequence[ReplicaView], silent: Collection[str], *, in_touch: bool
) -> Membership:
    """The lighthouse counts every running replica, heard or not, until the supervisor gives it up.

    So one that is cut off together with the lighthouse is never a majority by itself. While no
    holder can be counted on, or we cannot judge, the quorum may not shrink at all: those that are
    left would train on from an older step.
    """
    ids = [replica.torchft_id for replica in replicas if replica.torchft_id]
    held = [replica for replica in holders(replicas) if replica.committed_in is not None]
    present = any(r.torchft_id and not any(host in silent for host in r.hosts) for r in held)
    return Membership(ids, hold=not in_touch or (bool(held) and not present))
