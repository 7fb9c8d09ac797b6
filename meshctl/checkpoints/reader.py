"""Giving torch.distributed.checkpoint a version that is in the vaults."""

import io
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.checkpoint.metadata import Metadata, MetadataIndex, TensorStorageMetadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.distributed.checkpoint.storage import StorageReader
from torch.futures import Future

from meshctl.checkpoints.parts import MappedPart, Marks, tensor_at

Fetch = Callable[[int, list[tuple[int, int]]], MappedPart]
"""A rank's part, of which at least the given ranges of bytes are filled."""


class MemoryReader(StorageReader):
    def __init__(self, metadata: Metadata, marks: list[list[int]], fetch: Fetch) -> None:
        self._metadata, self._marks, self._fetch = metadata, marks, fetch

    def read_metadata(self) -> Metadata:
        return self._metadata

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        """Keep the plan here: sending it to rank 0 and back would change nothing."""
        self._plan = plan
        return LoadPlan([])

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        """Part by part, so that no more than one is fetched from another host at a time."""
        by_rank = defaultdict(list)
        for item in self._plan.items:
            by_rank[self._metadata.storage_data[item.storage_index].rank].append(item)
        for rank, items in by_rank.items():
            self._read_part(rank, items, planner)
        done: Future[None] = Future()
        done.set_result(None)
        return done

    @torch.no_grad()
    def _read_part(self, rank: int, items: list[ReadItem], planner: LoadPlanner) -> None:
        marks = Marks(*self._marks[rank])
        tensors = [item for item in items if item.type == LoadItemType.TENSOR]
        places = [self._place_of(item.storage_index) for item in tensors]
        ranges = [(at, at + math.prod(shape) * dtype.itemsize) for at, shape, dtype in places]
        part = self._fetch(rank, [*ranges, (marks.metadata, marks.objects)])
        for item, place in zip(tensors, places, strict=True):
            saved, target = tensor_at(part.memory, *place), planner.resolve_tensor(item)
            if saved.shape != item.lengths:
                for axis, length in enumerate(item.lengths):
                    saved = saved.narrow(axis, item.storage_offsets[axis], length)
            planner.commit_tensor(item, target.copy_(saved))
        objects = part.objects()
        for item in items:
            if item.type == LoadItemType.BYTE_IO:
                planner.load_bytes(item, io.BytesIO(objects[item.storage_index.fqn]))

    def _place_of(self, index: MetadataIndex) -> tuple[int, torch.Size, torch.dtype]:
        whole = self._metadata.state_dict_metadata[index.fqn]
        assert isinstance(whole, TensorStorageMetadata)
        assert index.index is not None
        offset = self._metadata.storage_data[index].offset
        return offset, whole.chunks[index.index].sizes, whole.properties.dtype

    # The rest of the interface has nothing to do.

    def reset(self, checkpoint_id: object = None) -> None:
        pass

    def set_up_storage_reader(self, *_: Any, **__: Any) -> None:
        pass

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: object) -> bool:
        return False
