"""What the ranks of one replica tell each other about a checkpoint."""

import os
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from meshctl.errors import ConfigError, MeshError

T = TypeVar("T")


class Ranks:
    """Every rank makes the same calls. They go over gloo, and so leave the GPUs' streams alone."""

    def __init__(self) -> None:
        self.rank, self.count, self.group = 0, 1, None
        if dist.is_initialized():
            self.rank, self.count = dist.get_rank(), dist.get_world_size()
            self.group = dist.new_group(backend="gloo") if self.count > 1 else None
        elif int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise ConfigError(
                "a Checkpointer's ranks work together; "
                "call torch.distributed.init_process_group before its first load or save"
            )

    def highest(self, *numbers: int) -> list[int]:
        """Of each number, among all ranks."""
        if self.count == 1:
            return list(numbers)
        found = torch.tensor(numbers, dtype=torch.int64, device="cpu")
        dist.all_reduce(found, dist.ReduceOp.MAX, self.group)
        return found.tolist()

    def share(self, work: Callable[[], T]) -> list[T]:
        """What `work` gives on each rank. If it fails on any, all raise."""
        outcomes: list[Any] = [_attempt(work)] * self.count
        if self.count > 1:
            dist.all_gather_object(outcomes, outcomes[0], self.group)
        return [_unwrap(outcome) for outcome in outcomes]

    def from_first(self, work: Callable[[], T]) -> T:
        """What `work` gives on rank 0, which alone does it."""
        outcome = [None if self.rank else _attempt(work)]
        if self.count > 1:
            dist.broadcast_object_list(outcome, 0, self.group)
        return _unwrap(outcome[0])  # type: ignore[no-any-return]

    def through_first(self, own: Callable[[], T], deal: Callable[[list[T]], list[Any]]) -> Any:
        """Rank 0 gets what `own` gives on each rank, and `deal` makes an answer for each."""
        if self.count == 1:
            return deal([own()])[0]
        gathered: list[Any] = [None] * self.count
        dist.gather_object(_attempt(own), None if self.rank else gathered, 0, self.group)
        answers, received = None, [None]
        if not self.rank:
            dealt, error = _attempt(lambda: deal([_unwrap(each) for each in gathered]))
            answers = [(None, error)] * self.count if error else [(each, None) for each in dealt]
        dist.scatter_object_list(received, answers, 0, self.group)
        return _unwrap(received[0])


def _attempt(work: Callable[[], Any]) -> tuple[Any, MeshError | None]:
    try:
        return work(), None
    except MeshError as error:
        return None, error
    except Exception as error:  # which might not pickle
        return None, MeshError(f"{type(error).__name__}: {error}")


def _unwrap(outcome: Any) -> Any:
    value, error = outcome
    if error:
        raise error
    return value
