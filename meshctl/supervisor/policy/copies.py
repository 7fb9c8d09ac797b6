"""Which replicas hold the model's state, and whom the lighthouse must wait for. Pure."""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from meshctl.remote.protocol import QuorumMembership
from meshctl.store.records import Replica


@dataclass(frozen=True)
class ReplicaView:
    """A running replica, none of whose workers has ended, as its hosts last told."""

    hosts: Sequence[str]
    uses_torchft: bool = False
    torchft_id: str | None = None  # while its manager sends heartbeats
    committed_in: int | None = None  # the quorum of its latest step, where steps can be seen
    joined_at: float = -math.inf  # with its first step
    stepped_at: float = math.inf  # or tried to
    is_waiting: bool = False  # for its peers, since that step


def holders(replicas: Sequence[ReplicaView]) -> list[ReplicaView]:
    """Those that were in the latest quorum. With no steps to see, any may hold the state."""
    latest = max((r.committed_in for r in replicas if r.committed_in is not None), default=None)
    return [replica for replica in replicas if replica.committed_in == latest]


def last_copies(replicas: Sequence[ReplicaView], silent: Collection[str]) -> set[str]:
    """The hosts whose loss would leave some state on no replica that we hear."""
    held = holders(replicas) if any(r.uses_torchft for r in replicas) else replicas
    if any(r.uses_torchft and not any(host in silent for host in r.hosts) for r in held):
        return set()
    return {host for replica in replicas for host in replica.hosts}  # an older step beats none


def membership(
    replicas: Sequence[ReplicaView], silent: Collection[str], *, in_touch: bool
) -> QuorumMembership:
    """The lighthouse counts every running replica, heard or not, until the supervisor gives it up.

    So one that is cut off together with the lighthouse is never a majority by itself. The quorum
    may not shrink at all while we cannot judge, nor while a holder cannot be counted on. Those that
    are left might train on from an older step, or leave it behind before the journal says so.
    """
    ids = [replica.torchft_id for replica in replicas if replica.torchft_id]
    held = [replica for replica in holders(replicas) if replica.committed_in is not None]
    present = all(r.torchft_id and not any(host in silent for host in r.hosts) for r in held)
    return QuorumMembership(ids, hold=not (in_touch and present))


@dataclass
class Frontier:
    """The latest quorum in which any worker has committed, even one that has ended since."""

    quorum: int = 0
    seen_at: float = -math.inf
    _first_news: dict[int, tuple[int, int]] = field(default_factory=dict)  # incarnation and step

    def note(self, committed_in: Iterable[int | None], now: float) -> None:
        latest = max((quorum or 0 for quorum in committed_in), default=0)
        if latest > self.quorum:
            self.quorum, self.seen_at = latest, now

    def is_held(self, replicas: Sequence[ReplicaView]) -> bool:
        """If not, the quorum must wait until the loss of the state has been announced."""
        return any(r.committed_in is not None and r.committed_in >= self.quorum for r in replicas)

    def leaves_behind(
        self, replica: ReplicaView, asked_at: float, replicas: Sequence[ReplicaView]
    ) -> bool:
        """Whether the others have gone on without it, or are about to. It is then no copy.

        `asked_at` dates our news of it: hosts that commit together are not heard together.
        """
        if replica.committed_in is None or not replica.uses_torchft:
            return False
        if replica.committed_in < self.quorum:
            return asked_at > self.seen_at
        return not replica.torchft_id and any(other.torchft_id for other in holders(replicas))

    def takes_back(self, replica: Replica, step: int, committed_in: Collection[int | None]) -> bool:
        """Whether it was left behind, and has caught up. Ask at each news of its workers.

        It may have taken more steps than the journal says before it was left, and a new supervisor
        may not hear of the quorums since. So no step counts that was in our first news of it.
        """
        incarnation, first = self._first_news.get(replica.index, (None, step))
        if incarnation != replica.incarnation:
            first = step
            self._first_news[replica.index] = replica.incarnation, step
        if replica.behind_at is None:
            return False
        return step > max(replica.behind_at, first) and self.quorum in committed_in


@dataclass
class Makeweights:
    """Made-up members, so that replicas that lack the model are never a majority by themselves.

    They would train on without a holder that is late. Makeweights delay every change of quorum by
    the join timeout, so they are added only when half of that has passed.
    """

    join_timeout: float
    _needed_since: float = -math.inf  # a new supervisor cannot tell for how long

    def ids(self, replicas: Sequence[ReplicaView], now: float) -> list[str]:
        """`replicas` has those that are yet to be counted too, since they may be at any moment."""
        held = len(holders(replicas))
        lacking = len(replicas) - held
        counted = sum(1 for replica in replicas if replica.torchft_id)
        self._needed_since = min(self._needed_since, now) if lacking else math.inf
        is_due = counted and lacking > held and now - self._needed_since > self.join_timeout / 2
        if not is_due:
            return []
        needed = 2 * lacking - counted  # which leaves those that lack it at half of all members
        return [f"makeweight {number}" for number in range(needed)]
