"""Where each published tensor is to go: into new memory, or into the reader's own."""

from collections.abc import Iterator, Mapping, MutableMapping, MutableSequence
from typing import Any, NamedTuple

from meshctl import text
from meshctl.errors import ConfigError
from meshctl.rdma.buffers import snapshot
from meshctl.rdma.weights import shards
from meshctl.rdma.weights.shards import Box
from meshctl.rdma.weights.sources import Offer


class Destination(NamedTuple):
    number: int  # of the published tensor
    box: Box
    memory: Any


class Fresh:
    """A whole state, in new tensors on the CPU."""

    def __init__(self, offer: Offer) -> None:
        self._offer = offer
        self._tensors = [snapshot.allocate(shard.shape, shard.dtype) for shard in offer.shards]
        parts = map(shards.local_part, self._tensors)
        self.targets = [
            Destination(i, shard.box, memory) for i, (shard, memory) in enumerate(parts)
        ]

    def finish(self) -> Any:
        from torch.nn import Parameter

        tensors = [
            tensor if shard.requires_grad is None else Parameter(tensor, shard.requires_grad)
            for tensor, shard in zip(self._tensors, self._offer.shards, strict=True)
        ]
        return snapshot.join_tensors(self._offer.skeleton, tensors)


class InPlace:
    """Raises ConfigError, with nothing changed, unless all of `into` has been published."""

    def __init__(self, offer: Offer, into: Any) -> None:
        import torch

        self._into = into
        stand_ins = [torch.empty(shard.shape, device="meta") for shard in offer.shards]
        self._numbers = {id(tensor): number for number, tensor in enumerate(stand_ins)}
        self._values: list[tuple[Any, Any, Any]] = []  # containers, keys, and what is no tensor
        self.targets: list[Destination] = []
        self._match(into, snapshot.join_tensors(offer.skeleton, stand_ins), "into")

    def finish(self) -> Any:
        for container, key, value in self._values:
            container[key] = value
        return self._into

    def _match(self, mine: Any, theirs: Any, where: str) -> None:
        if _is_any_tensor(mine):
            self._match_tensor(mine, theirs, where)
            return
        offered = dict(_items(theirs))
        for key, value in _items(mine):
            inner = f"{where}[{key!r}]"
            if key not in offered:
                hint = text.suggest(str(key), map(str, offered)) if offered else "leave it out"
                raise ConfigError(f"{inner} was not published; {hint}")
            if has_tensors(value):
                self._match(value, offered[key], inner)
            elif has_tensors(offered[key]):
                raise ConfigError(f"{inner} lacks the tensors that were published there")
            elif isinstance(mine, MutableMapping | MutableSequence):
                self._values.append((mine, key, offered[key]))
            elif value != offered[key]:
                raise ConfigError(f"{inner} has changed, and {where} cannot; make that a list")

    def _match_tensor(self, mine: Any, theirs: Any, where: str) -> None:
        if not shards.is_tensor(mine):
            raise ConfigError(f"{where} has no dense memory of its own to fill")
        if id(theirs) not in self._numbers:
            raise ConfigError(f"{where} is a tensor, but was not published as a dense one")
        if mine.shape != theirs.shape:
            ours, published = tuple(mine.shape), tuple(theirs.shape)
            raise ConfigError(f"{where} has the shape {ours}, but {published} was published")
        shard, memory = shards.local_part(mine)
        dimensions = zip(memory.shape, memory.stride(), strict=True)
        if any(size > 1 and stride == 0 for size, stride in dimensions):
            raise ConfigError(f"{where} is expanded, so its elements share memory; clone it")
        self.targets.append(Destination(self._numbers[id(theirs)], shard.box, memory))


def has_tensors(state: object) -> bool:
    return _is_any_tensor(state) or any(has_tensors(value) for _, value in _items(state))


def _is_any_tensor(value: object) -> bool:
    import torch

    return isinstance(value, torch.Tensor)


def _items(state: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(state, Mapping):
        yield from state.items()
    elif isinstance(state, list | tuple):
        yield from enumerate(state)
