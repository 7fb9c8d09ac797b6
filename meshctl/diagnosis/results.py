"""What a diagnosis says. The fields are stored in journals and printed as JSON: only add."""

from typing import Literal

from msgspec import Struct, field

Verdict = Literal["healthy", "starting", "hung", "slow", "failed", "unknown"]


class Culprit(Struct, frozen=True):
    replica: int
    rank: int | None  # None for a whole host
    host: str
    reason: str
    where: str = ""


class StackGroup(Struct, frozen=True):
    ranks: list[int]
    replicas: list[int]  # of each of those ranks
    stack: str  # a line for each frame, innermost first


class Diagnosis(Struct, frozen=True):
    verdict: Verdict
    summary: str
    culprits: list[Culprit] = field(default_factory=list)  # none if nobody can be singled out
    stacks: list[StackGroup] = field(default_factory=list)
