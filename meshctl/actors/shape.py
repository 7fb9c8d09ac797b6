"""Named dimensions, shared by every kind of mesh."""

import copy
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Generic, Self, TypeVar

from meshctl import text
from meshctl.errors import ConfigError

T = TypeVar("T")
_Pick = int | slice  # in a mesh's class, `slice` is its method


class Point(Mapping[str, int]):
    """A place in a mesh: `point["gpus"]` along one dimension, `point.rank` among all."""

    def __init__(self, rank: int, sizes: Mapping[str, int]) -> None:
        self.rank, self.sizes = rank, dict(sizes)

    def __getitem__(self, dimension: str) -> int:
        inner = itertools.takewhile(dimension.__ne__, reversed(self.sizes))
        return self.rank // math.prod(self.sizes[name] for name in inner) % self.sizes[dimension]

    def __iter__(self) -> Iterator[str]:
        return iter(self.sizes)

    def __len__(self) -> int:
        return len(self.sizes)

    def __hash__(self) -> int:
        return hash(self.rank)

    def __repr__(self) -> str:
        return " ".join([f"rank {self.rank}", *(f"{name}={at}" for name, at in self.items())])


class Mesh(Generic[T]):
    """Members in row-major order. Reshaping returns a view of the same members."""

    def __init__(self, sizes: Mapping[str, int], members: Sequence[T]) -> None:
        self._sizes, self._members = dict(sizes), tuple(members)

    @property
    def sizes(self) -> dict[str, int]:
        return dict(self._sizes)

    def size(self, dimension: str | None = None) -> int:
        """The length of one dimension, or the number of members."""
        return len(self._members) if dimension is None else self._length(dimension)

    def __len__(self) -> int:
        return len(self._members)

    def slice(self, **where: _Pick) -> Self:
        """Select along dimensions. An index drops its dimension; a slice keeps it."""
        picks = {name: range(length) for name, length in self._sizes.items()}
        for name, wanted in where.items():
            length = self._length(name)
            if isinstance(wanted, int) and -length <= wanted < length:
                picks[name] = range(wanted % length, wanted % length + 1)
            elif isinstance(wanted, slice) and picks[name][wanted]:
                picks[name] = picks[name][wanted]
            else:
                raise ConfigError(f"{name}={wanted!r} selects nothing: there are {length} {name}")
        ranks = [0]
        for name, picked in picks.items():
            ranks = [rank * self._sizes[name] + index for rank in ranks for index in picked]
        sizes = {name: len(p) for name, p in picks.items() if not isinstance(where.get(name), int)}
        return self._reshaped(sizes, [self._members[rank] for rank in ranks])

    def split(self, **plan: Sequence[str] | int) -> Self:
        """Split dimensions: `split(hosts=("replica", "host"), replica=2)`.

        Give the length of every new dimension but one.
        """
        lengths = {name: value for name, value in plan.items() if isinstance(value, int)}
        parts = {name: value for name, value in plan.items() if not isinstance(value, int)}
        for name in parts:
            self._length(name)
        sizes: dict[str, int] = {}
        for old, length in self._sizes.items():
            names = parts.get(old, [old])
            given = {name: lengths.pop(name) for name in names if old in parts and name in lengths}
            known, unknown = math.prod(given.values()), len(names) - len(given)
            if unknown > 1 or known < 1 or (length % known if unknown else length != known):
                raise ConfigError(f"cannot split {length} {old} into {tuple(names)} with {given}")
            if repeated := sizes.keys() & names:
                raise ConfigError(f"the dimension {repeated.pop()!r} would appear twice")
            sizes |= {name: given.get(name, length // known) for name in names}
        if lengths:
            raise ConfigError(f"{next(iter(lengths))!r} is not one of the new dimensions")
        return self._reshaped(sizes, self._members)

    def flatten(self, dimension: str) -> Self:
        """The same members, along one dimension."""
        return self._reshaped({dimension: len(self._members)}, self._members)

    def _length(self, dimension: str) -> int:
        if dimension not in self._sizes:
            raise ConfigError(f"no dimension {dimension!r}; {text.suggest(dimension, self._sizes)}")
        return self._sizes[dimension]

    def _reshaped(self, sizes: Mapping[str, int], members: Sequence[T]) -> Self:
        view = copy.copy(self)
        Mesh.__init__(view, sizes, members)
        return view

    def _extent(self) -> str:
        return ", ".join(f"{name}={length}" for name, length in self._sizes.items()) or "one"


class ValueMesh(Mesh[T]):
    """One reply from each member of a mesh."""

    def values(self) -> list[T]:
        """In rank order."""
        return list(self._members)

    def items(self) -> list[tuple[Point, T]]:
        return [(Point(rank, self._sizes), value) for rank, value in enumerate(self._members)]

    def item(self, **where: int) -> T:
        """The value at one point."""
        chosen = self.slice(**where)
        if len(chosen) != 1:
            raise ConfigError(f"item() needs an index for each of: {chosen._extent()}")
        return chosen._members[0]

    def __iter__(self) -> Iterator[tuple[Point, T]]:
        return iter(self.items())

    def __repr__(self) -> str:
        return f"ValueMesh({self._extent()}: {self.values()!r})"
