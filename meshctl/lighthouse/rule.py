"""Who takes the next step together. Pure.

With an empty `Roll` this is torchft's own rule, except where `_fast` says otherwise.
"""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple


class Settings(NamedTuple):
    min_replicas: int
    heartbeat_timeout: float
    join_timeout: float
    used_ids: int = 0  # quorum ids to skip
    expected: int = 0  # replicas to start together


class Roll(NamedTuple):
    """Whom the supervisor counts as members of the quorum, by torchft's replica ids."""

    ids: Sequence[str] = ()  # members, whether they are heard or not
    hold: bool = False  # grant no quorum that lacks a member of the last one
    out: Sequence[str] = ()  # no members, whatever they send
    leaving: Sequence[str] = ()  # members until they ask for the next quorum
    valid_until: float = math.inf  # on the monotonic clock; after that, hold
    starting: int = 0  # how many start together, while none has the model


class Ask(NamedTuple):
    """A replica's request for the next quorum."""

    id: str
    step: int = 0
    commit_failures: int = 0
    shrink_only: bool = False  # admit nobody new
    member: bytes = b""  # as it describes itself to the others


class Grant(NamedTuple):
    quorum_id: int
    members: list[Ask]


class Quorums:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.roll = Roll(hold=settings.expected > 1)
        self.heard_at: dict[str, float] = {}
        self.asks: dict[str, Ask] = {}
        self._asked_at: dict[str, float] = {}
        self._last: set[str] = set()
        self._quorum_id = settings.used_ids

    def hear(self, replica_id: str, now: float) -> None:
        self.heard_at[replica_id] = now

    def ask(self, ask: Ask, now: float) -> None:
        self.hear(ask.id, now)
        self.asks[ask.id], self._asked_at[ask.id] = ask, now

    def withdraw(self, replica_id: str) -> None:
        del self.asks[replica_id], self._asked_at[replica_id]

    def grant(self, now: float) -> Grant | None:
        """The next quorum, if there can be one. Those that it leaves out go on asking."""
        holds = self.roll.hold or now > self.roll.valid_until
        counted = self._counted(now)
        if not holds:
            counted -= self.asks.keys() & self.roll.leaving
        askers = counted & self.asks.keys()
        if self._last and self._last <= askers:
            chosen = self._fast(askers)
        elif not holds and self._may_change(askers, counted, now):
            chosen = askers
        else:
            return None
        staying = chosen & self._last
        if staying and any(self.asks[each].shrink_only for each in askers):
            chosen = staying
        members = [self.asks[each] for each in sorted(chosen)]
        if chosen != self._last or any(member.commit_failures for member in members):
            self._quorum_id += 1  # which makes each of them form a new process group
        self._last = chosen
        self.asks = {each: ask for each, ask in self.asks.items() if each not in chosen}
        self._asked_at = dict.fromkeys(self.asks, now)
        return Grant(self._quorum_id, members)

    def _counted(self, now: float) -> set[str]:
        oldest = now - self._settings.heartbeat_timeout
        self.heard_at = {each: at for each, at in self.heard_at.items() if at >= oldest}
        return {*self.heard_at, *self.roll.ids}.difference(self.roll.out)

    def _fast(self, askers: set[str]) -> set[str]:
        """All of the last quorum ask again, and others may join them.

        One that comes at their very step sits it out, and so has to heal: torchft would take its
        weights for theirs, although it may have committed a step that they discarded and took anew.
        """
        members = [self.asks[each] for each in self._last]
        step = max(member.step for member in members)
        if not step or any(member.commit_failures for member in members):  # they may need it
            return askers
        return {each for each in askers if each in self._last or self.asks[each].step != step}

    def _may_change(self, askers: Collection[str], counted: Collection[str], now: float) -> bool:
        settings = self._settings
        if len(askers) < settings.min_replicas or 2 * len(askers) <= len(counted):
            return False
        waited = now - min(self._asked_at[each] for each in askers)
        starts_anew = self._last.isdisjoint(counted) and len(counted) < self.roll.starting
        if len(askers) < len(counted) or starts_anew:
            return waited >= settings.join_timeout
        if self._last or len(counted) >= settings.expected:
            return True
        # The first quorum waits for the expected replicas, or the quickest would train alone.
        # A lighthouse that replaces another waits less, as all live replicas reach it at once.
        is_replacement = settings.used_ids > 0
        return waited >= (settings.heartbeat_timeout if is_replacement else settings.join_timeout)
