"""What is known of one rank. Durations are seconds before the record was made, on its own clock."""

from typing import Literal, NamedTuple

from msgspec import Struct

Source = Literal[
    "script",  # it calls `progress`
    "torchft",
    "optimizer",
    "optimizer since start",  # it has resumed from a step that we do not know
]
INFERRED: tuple[Source, ...] = ("optimizer", "optimizer since start")


class Frame(NamedTuple):
    file: str
    line: int
    function: str


Stack = tuple[Frame, ...]  # innermost first


class Collective(NamedTuple):
    name: str
    number: int  # all members of a group number its collectives alike
    shape: str = ""  # of its tensors, if every rank must give the same


class GroupPlace(Struct, frozen=True):
    """A rank's place in one process group."""

    key: str  # equal for the members, and for no other group of their replica
    name: str = ""  # empty for the default group
    size: int = 0  # 0 if the members are unknown, as in torchft's groups
    entered: int = 0  # its latest collective, which on a GPU may be far ahead of `pending`
    finished: tuple[Collective, ...] = ()  # the last few
    pending: Collective | None = None  # the oldest that has not finished
    waited: float = 0  # since it entered that
    caller: Stack = ()  # from where
    is_on_gpu: bool = False


class Sight(Struct, frozen=True):
    """One look into a worker."""

    stack: Stack = ()
    groups: tuple[GroupPlace, ...] = ()
    place: tuple[int, int] | None = None  # its rank and world size, to torch
    threads: tuple[Stack, ...] = ()  # its others, of which the agent passes on the script's own
    child: Stack = ()  # of the process that it waits for, such as a data loader's
    holds_gil: bool = False  # so its groups are unknown
    is_working: bool = False  # it or a child uses the CPU or does I/O


class Pace(Struct, frozen=True):
    """The medians of a worker's latest steps."""

    step: float
    busy: float | None = None  # what it does not spend waiting for other ranks
    least_busy: float | None = None  # the lower quartile of that, which no few slow steps move
    loading: float = 0  # the part of `busy` in its data loader
    longest_pause: float = 0  # between two steps, since it started


class Rank(Struct, frozen=True):
    replica: int
    rank: int
    host: str
    still_for: float = 0  # since it took a step, or entered or finished a collective
    discarding_for: float = 0  # since its last committed step, if it has discarded a later one
    has_stepped: bool = False
    has_left: bool = False  # its process has ended
    is_over: bool = False  # its script has come to its end
    is_stopped: bool = False
    phase: str | None = None
    pace: Pace | None = None
    sight: Sight | None = None
