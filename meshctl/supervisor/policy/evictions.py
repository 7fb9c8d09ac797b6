"""Letting the quorum go on without a replica that is cut off, long before its host is lost. Pure.

That ends nothing, and is undone as soon as the host is heard: the replica then heals.
"""

from collections.abc import Mapping, Sequence

from meshctl.remote.witnesses import FRESH, LATE
from meshctl.supervisor.policy import copies
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.policy.liveness import MemberView
from meshctl.supervisor.policy.roster import Roster

PATIENCE = 0.11  # of host_timeout, for a try. By default that lets TCP repeat a lost packet
_MAX_SUSPECTS = 256


def suspects(roster: Roster, now: float) -> list[str]:
    """The hosts that the voters are to try."""
    late = [view.host for view in roster.members.values() if _is_late(view, now)]
    return late if len(late) <= _MAX_SUSPECTS else []


def is_unreachable(reached: Sequence[bool], voters: int) -> bool:
    """`reached` has the answer of each voter that gave one."""
    return not any(reached) and len(reached) > max(1, voters / 2)


def _is_late(view: MemberView, now: float) -> bool:
    return now - view.heard_at > LATE * view.timeout


def _is_cut_off(view: MemberView | None, now: float) -> bool:
    return view is not None and view.unreached_at > max(view.heard_at, now - FRESH * view.timeout)


class Evictions:
    def __init__(self, roster: Roster, min_replicas: int) -> None:
        self._roster, self._min_replicas = roster, min_replicas
        self.out: dict[str, tuple[list[MemberView], float]] = {}  # by id: silent hosts, since when

    def review(self, replicas: Mapping[int, ReplicaView], now: float) -> dict[int, list[str]]:
        """Take back those that are heard. Returns the newly evicted, each with its silent hosts."""
        members = self._roster.members
        running = {replica.torchft_id for replica in replicas.values()}
        self.out = {
            each: (hosts, since)
            for each, (hosts, since) in self.out.items()
            if each in running and any(view.heard_at < since for view in hosts)
        }
        evicted = {}
        for index, replica in replicas.items():
            hosts = [members[name] for name in replica.hosts if _is_cut_off(members.get(name), now)]
            is_in = replica.torchft_id and replica.torchft_id not in self.out
            if hosts and is_in and self._others_wait(list(replicas.values()), now):
                assert replica.torchft_id
                self.out[replica.torchft_id] = hosts, now
                evicted[index] = [view.host for view in hosts]
        return evicted

    def _others_wait(self, replicas: Sequence[ReplicaView], now: float) -> bool:
        """Whether replicas that we hear have the model, and could go on but for the others."""
        members, mandate = self._roster.members, self._roster.mandate
        heard = [
            replica
            for replica in copies.holders(replicas)
            if replica.committed_in is not None
            and replica.torchft_id
            and all(name in members and not _is_late(members[name], now) for name in replica.hosts)
        ]
        can_go_on = mandate.in_touch and mandate.has_majority and len(heard) >= self._min_replicas
        return can_go_on and any(replica.is_waiting for replica in heard)
