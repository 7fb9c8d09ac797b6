"""A part's bytes, and the plan by which a state is copied into them.

A part has four regions: its tensors, its `Contents`, the `Metadata` of the whole version (on rank 0
alone), and its other objects. `Marks` says where they end. No part outlasts its run.
"""

import contextlib
import dataclasses
import io
import math
import mmap
import os
import pickle
import weakref
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import torch
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner
from torch.distributed.checkpoint.filesystem import FileSystemWriter
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex
from torch.distributed.checkpoint.planner import SavePlan, WriteItem
from torch.distributed.checkpoint.stateful import Stateful
from torch.distributed.tensor import DTensor

from meshctl.checkpoints.ranks import Ranks
from meshctl.errors import ConfigError

_ALIGNMENT = 64
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MAPPED_SLOTS = 3  # as many as a vault gives one rank


class Marks(NamedTuple):
    tensors: int
    contents: int
    metadata: int
    objects: int  # and so the part's size


class Contents(NamedTuple):
    plan: SavePlan
    offsets: dict[MetadataIndex, int]  # of its tensors


class Stored(NamedTuple):
    """The `storage_data` of one item, in the metadata of a version in memory."""

    rank: int
    offset: int  # 0 for an object that is no tensor


def tensor_at(
    memory: mmap.mmap, offset: int, shape: torch.Size, dtype: torch.dtype
) -> torch.Tensor:
    """Its storage is no larger than itself, so that torch.save takes no more."""
    if not (count := math.prod(shape)):
        return torch.empty(shape, dtype=dtype, device="cpu")
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).view(shape)


def tensor_of(item: WriteItem, memory: mmap.mmap, offset: int) -> torch.Tensor:
    assert item.tensor_data
    return tensor_at(
        memory, offset, item.tensor_data.chunk.sizes, item.tensor_data.properties.dtype
    )


def check(state: object) -> None:
    if not isinstance(state, Mapping):
        raise ConfigError(
            f"the state is a {type(state).__name__}; pass a dict, such as {{'model': model}}"
        )


def unwrapped(state: Mapping[str, Any]) -> dict[str, Any]:
    """With each `Stateful`'s state in its place."""
    check(state)
    return {key: _state_of(value) for key, value in state.items()}


def _state_of(value: Any) -> Any:
    # Tensors are ruled out first, as isinstance is slow for a protocol such as Stateful.
    is_stateful = not isinstance(value, torch.Tensor) and isinstance(value, Stateful)
    return value.state_dict() if is_stateful else value


class Flattened:
    """One save's state, by the names that torch.distributed.checkpoint gives its items."""

    def __init__(self, state: dict[str, Any]) -> None:
        self._state = state
        self.values: dict[str, Any] = {}
        self._add(state, "")
        self.planner = DefaultSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.planner.set_up_planner(self.values)
        self.shape = list(self.values), [*map(_shape_of, self.values.values())]

    def _add(self, state: Mapping[Any, Any], prefix: str) -> None:
        """torch flattens ten times slower, so it gets only what is neither tensor nor mapping."""
        for key, value in state.items():
            if isinstance(value, torch.Tensor):
                self.values[f"{prefix}{key!s}"] = value
            elif isinstance(value, Mapping):
                self._add(value, f"{prefix}{key!s}.")
            else:
                self.values |= _planner_for({f"{prefix}{key!s}": value}).state_dict

    def local_plan(self) -> SavePlan:
        for name, value in self.values.items():
            if type(value) in _PLAIN and (value.is_meta or value.layout != torch.strided):
                raise ConfigError(f"{name} is a meta or sparse tensor; save only dense ones")
        return _planner_for(self._state).create_local_plan()

    def tensor(self, index: MetadataIndex) -> Any:
        value = self.values[index.fqn]
        if type(value) in _PLAIN:
            return value
        if type(value) is DTensor and type(local := value.to_local()) in _PLAIN:
            return local
        return self.planner.lookup_object(index)


def _planner_for(state: dict[str, Any]) -> DefaultSavePlanner:
    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    return planner


def _shape_of(value: Any) -> object:
    """All that a plan depends on."""
    if type(value) in _PLAIN:
        return value.shape, value.dtype
    if isinstance(value, DTensor):
        return value.shape, value.dtype, value.placements, value.device_mesh
    return (type(value), value.size(), value.dtype) if isinstance(value, torch.Tensor) else None


class Layout:
    """This rank's part, for as long as the state keeps its shape. All ranks make one together."""

    def __init__(self, flat: Flattened, ranks: Ranks) -> None:
        self.shape = flat.shape
        contents, metadata = ranks.through_first(flat.local_plan, _deal)
        self._offsets = contents.offsets
        self._tensors = [item for item in contents.plan.items if item.tensor_data]
        self._objects = [item for item in contents.plan.items if not item.tensor_data]
        self._described = pickle.dumps(contents), metadata
        self._tensors_end = sum(map(_room_for, self._tensors))
        self._mapped: dict[int, list[torch.Tensor]] = {}  # by the inode of a slot

    def objects(self, flat: Flattened) -> bytes:
        saved: dict[str, bytes] = {}
        for item in self._objects:
            try:
                data = flat.planner.resolve_data(item)
            except (pickle.PickleError, TypeError, AttributeError) as error:
                raise ConfigError(f"{item.index.fqn} cannot be pickled: {error}") from None
            assert isinstance(data, io.BytesIO)
            saved[item.index.fqn] = data.getvalue()
        return pickle.dumps(saved)

    def marks(self, objects: bytes) -> Marks:
        contents_end = self._tensors_end + len(self._described[0])
        metadata_end = contents_end + len(self._described[1])
        return Marks(self._tensors_end, contents_end, metadata_end, metadata_end + len(objects))

    @torch.no_grad()
    def fill(self, slot: int, flat: Flattened, objects: bytes) -> None:
        """Copy the part into the memory behind that descriptor."""
        sources = [flat.tensor(item.index) for item in self._tensors]
        gpus = {source.device for source in sources if source.is_cuda}
        if sources:
            targets = self._targets(slot, pinned_for=next(iter(gpus), None))
            if all(type(source) in _PLAIN for source in sources):
                torch._foreach_copy_(targets, sources, non_blocking=bool(gpus))
            else:  # a subclass, such as a quantised tensor, may lack that operator
                for target, source in zip(targets, sources, strict=True):
                    target.copy_(source, non_blocking=bool(gpus))
        with open(slot, "r+b", closefd=False) as file:
            file.seek(self._tensors_end)
            file.writelines([*self._described, objects])
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()

    def _targets(self, slot: int, *, pinned_for: torch.device | None) -> list[torch.Tensor]:
        if (inode := os.fstat(slot).st_ino) not in self._mapped:
            if len(self._mapped) == _MAPPED_SLOTS:
                del self._mapped[next(iter(self._mapped))]
            memory = mmap.mmap(slot, self._tensors_end or 1, mmap.MAP_SHARED | mmap.MAP_POPULATE)
            memory.madvise(mmap.MADV_DONTFORK)  # or each data loader would keep it alive
            targets = [tensor_of(item, memory, self._offsets[item.index]) for item in self._tensors]
            if pinned_for:
                _pin(memory, pinned_for, for_the_life_of=targets[0])
            self._mapped[inode] = targets
        return self._mapped[inode]


def _pin(memory: mmap.mmap, gpu: torch.device, for_the_life_of: object) -> None:
    """If the driver refuses, copies are merely slower.

    A script need not have set its device, and a call on the default one would make a context there.
    """
    runtime, address = torch.cuda.cudart(), torch.frombuffer(memory, dtype=torch.uint8).data_ptr()

    def unpin(_: mmap.mmap) -> None:
        with torch.cuda.device(gpu):
            runtime.cudaHostUnregister(address)

    with torch.cuda.device(gpu):
        if int(runtime.cudaHostRegister(address, len(memory), 0)) == 0:
            weakref.finalize(for_the_life_of, unpin, memory).atexit = False
        else:
            with contextlib.suppress(RuntimeError):  # the next kernel would raise that refusal
                torch.ones(1, device=gpu)


def _room_for(item: WriteItem) -> int:
    assert item.tensor_data
    nbytes = math.prod(item.tensor_data.chunk.sizes) * item.tensor_data.properties.dtype.itemsize
    return math.ceil(nbytes / _ALIGNMENT) * _ALIGNMENT


def _deal(plans: list[SavePlan]) -> list[tuple[Contents, bytes]]:
    """Each rank's contents, and for rank 0 the metadata. Only one rank saves a shared item."""
    plans, metadata = DefaultSavePlanner().create_global_plan(plans)
    metadata.storage_data, dealt = {}, []
    for rank, plan in enumerate(FileSystemWriter("").prepare_global_plan(plans)):
        offsets, end = {}, 0
        for item in plan.items:
            if item.tensor_data:
                offsets[item.index], end = end, end + _room_for(item)
            metadata.storage_data[item.index] = Stored(rank, offsets.get(item.index, 0))
        dealt.append(Contents(dataclasses.replace(plan, planner_data=None), offsets))
    return [(each, b"" if rank else pickle.dumps(metadata)) for rank, each in enumerate(dealt)]


class MappedPart:
    """A part to read. It takes over the descriptor."""

    def __init__(self, fd: int, marks: list[int]) -> None:
        self._marks = Marks(*marks)
        try:
            self.memory = mmap.mmap(fd, self._marks.objects)
        finally:
            os.close(fd)

    def contents(self) -> Contents:
        return cast(Contents, self._unpickle(self._marks.tensors, self._marks.contents))

    def metadata(self) -> Metadata:
        return cast(Metadata, self._unpickle(self._marks.contents, self._marks.metadata))

    def objects(self) -> dict[str, bytes]:
        return dict(self._unpickle(self._marks.metadata, self._marks.objects))

    def _unpickle(self, start: int, end: int) -> Any:
        return pickle.loads(self.memory[start:end])
