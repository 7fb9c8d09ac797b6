"""Which members are the voters. Pure.

They change one at a time, so that an old and a new majority always overlap.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from meshctl.remote.witnesses import MAX_VOTERS
from meshctl.supervisor.policy.liveness import MemberView


class Electorate:
    def __init__(self, members: Mapping[str, MemberView], names: Sequence[str] = ()) -> None:
        self._members = members
        self.names = list(names)
        self._newcomer: str | None = None
        self._leaving: Collection[str] = ()
        self._enough = MAX_VOTERS
        self.is_steady = False  # the last review found nothing to change, or to wait for

    @property
    def is_complete(self) -> bool:
        """Whether no other member could become one."""
        return len(self.names) == MAX_VOTERS and not self._leaving

    def phase_out(self, leaving: Collection[str], enough: int) -> None:
        """These give way to other members, and stay only while there are fewer than `enough`."""
        self._leaving, self._enough = leaving, min(enough, MAX_VOTERS)
        self.names = sorted(self.names, key=leaving.__contains__)  # last in line for supervisor

    def answered_at(self) -> list[float]:
        """For each, when the last heartbeat that it answered was sent."""
        views = [self._members[name] for name in self.names]
        # Half of the old voters can miss most of the new, so a new one counts once all know of it.
        if self._newcomer and all(self._newcomer in view.known_voters for view in views):
            self._newcomer = None
        return [-math.inf if v.host == self._newcomer else v.answered_poll_at for v in views]

    def add_one(self, answering: Sequence[str]) -> None:
        """From the members that answer, once the last change has settled. Or make room for one."""
        self.is_steady = False
        if not self._have_settled(answering):
            return
        others = [name for name in answering if name not in self.names]
        lasting = [name for name in others if name not in self._leaving]
        leaving = [name for name in self.names if name in self._leaving]
        has_enough = len(self.names) - len(leaving) >= self._enough
        has_room = len(self.names) < MAX_VOTERS
        if lasting or has_enough:
            others = lasting
        if leaving and (has_enough or (lasting and not has_room)):
            self.drop(leaving[-1])
        elif others and has_room:
            spread = len(self.names) * len(others) // MAX_VOTERS  # over the run's jobs and racks
            self._newcomer = others[spread] if self.names else None
            self.names = [*self.names, others[spread]]
        else:
            self.is_steady = True

    def drop(self, name: str) -> None:
        self.names = [voter for voter in self.names if voter != name]
        if self._newcomer == name:
            self._newcomer = None

    def _have_settled(self, answering: Collection[str]) -> bool:
        return not self._newcomer and all(
            name in answering and self._members[name].is_configured for name in self.names
        )
