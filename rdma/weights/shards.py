"""Which part of a tensor this process holds."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, TypeVar

from meshctl.errors import ConfigError

T = TypeVar("T")


class Box(NamedTuple):
    """A part of a tensor. A scalar counts as one row."""

    starts: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def volume(self) -> int:
        return math.prod(self.sizes)

    def overlap(self, other: "Box") -> "Box":
        starts = tuple(map(max, self.starts, other.starts))
        ends = map(min, self._ends, other._ends)
        return Box(starts, tuple(max(0, end - at) for at, end in zip(starts, ends, strict=True)))

    def within(self, outer: "Box") -> tuple[slice, ...]:
        """The index that picks it from the tensor that holds `outer`."""
        bounds = zip(self.starts, self._ends, outer.starts, strict=True)
        return tuple(slice(start - origin, end - origin) for start, end, origin in bounds)

    def rows(self, start: int, count: int) -> "Box":
        return Box((start, *self.starts[1:]), (count, *self.sizes[1:]))

    @property
    def _ends(self) -> list[int]:
        return [start + size for start, size in zip(self.starts, self.sizes, strict=True)]


class Shard(NamedTuple):
    shape: tuple[int, ...]  # of the whole tensor
    dtype: Any
    box: Box
    requires_grad: bool | None  # None unless it is a Parameter


def is_sharded(tensor: Any) -> bool:
    return hasattr(tensor, "device_mesh")


def is_tensor(value: object) -> bool:
    """One whose bytes can travel. Any other is pickled along with the state."""
    import torch

    if not isinstance(value, torch.Tensor) or value.layout != torch.strided or value.is_meta:
        return False
    is_plain = type(value) is torch.Tensor or isinstance(value, torch.nn.Parameter)
    return (is_plain and not value.is_quantized) or is_sharded(value)


def local_part(tensor: Any) -> tuple[Shard, Any]:
    """What this process holds of it, and the memory of that."""
    import torch

    shape = tuple(tensor.shape)
    local, box = tensor, Box((0,) * len(shape), shape)
    if is_sharded(tensor):
        if any(placement.is_partial() for placement in tensor.placements):
            raise ConfigError("a DTensor is Partial, so has no value yet; redistribute it first")
        (chunk,) = tensor.__create_chunk_list__()
        local, box = tensor._local_tensor, Box(tuple(chunk.offsets), tuple(chunk.sizes))
    box = box if shape else Box((0,), (1,))
    trains = tensor.requires_grad if isinstance(tensor, torch.nn.Parameter) else None
    return Shard(shape, tensor.dtype, box, trains), local.data.view(box.sizes)


def spreads(tensors: Iterable[Any]) -> list[tuple[Any, tuple[int, ...]]]:
    """Each device mesh, with the dimensions along which it divides some of these."""
    found = (
        (t.device_mesh, tuple(i for i, how in enumerate(t.placements) if not how.is_replicate()))
        for t in tensors
        if is_sharded(t)
    )
    return list(dict.fromkeys(found))


def gather(known: list[T], mesh: Any, dimensions: Iterable[int]) -> list[T]:
    """A collective: what all the ranks along those dimensions know, ours first."""
    import torch.distributed as dist

    for group in map(mesh.get_group, dimensions):
        heard: list[Any] = [None] * group.size()
        dist.all_gather_object(heard, known, group)
        known = list(dict.fromkeys([*known, *(each for theirs in heard for each in theirs)]))
    return known
