"""WeightSync, as its users hold it."""

import os
import pickle
import secrets
from pathlib import Path
from typing import Any

from meshctl.errors import ConfigError, MeshError
from meshctl.rdma.buffers import membership, owner, snapshot
from meshctl.rdma.weights import pulling, shards, sources, targets
from meshctl.rdma.weights.pulling import Pulled
from meshctl.rdma.weights.sources import Source


class WeightSync:
    """Make one in each process that publishes, and send any of them to those that pull.

    Versions travel as RDMABuffers. If this process has no RDMA and `folder` is given, they go
    through torch.distributed.checkpoint files in that shared folder instead.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        name = secrets.token_hex(8)
        by_files = (
            folder is not None
            and not membership.rdma_available()
            and membership.mode() != "require"
        )
        own_folder = Path(folder or "", f"weights-{name}").absolute() if by_files else None
        self._source = Source(name, owner.this_process().id, (), own_folder)
        self._version = 0
        self._siblings: list[Source] = []
        self._gathered: set[object] = set()  # the spreads whose ranks are among the siblings

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_source": self._reachable(), "_gathered": set()}

    @property
    def _is_local(self) -> bool:
        return self._source.owner == owner.this_process().id

    def _reachable(self) -> Source:
        if not self._is_local or self._source.folder:
            return self._source
        return self._source._replace(contacts=tuple(owner.this_process().contacts()))

    def publish(self, state_dict: Any) -> int:
        """Copy the state as the next version, and return its number. The first is 1.

        If it holds DTensors, every rank must publish it, each to a WeightSync of its own.
        """
        if not self._is_local:
            raise MeshError("only the process that made a WeightSync can publish to it")
        try:
            skeleton, tensors = snapshot.pickle_without(state_dict, shards.is_tensor)
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ConfigError(f"the state cannot be pickled, so cannot be sent: {error}") from error
        parts = [shards.local_part(tensor) for tensor in tensors]
        spreads = shards.spreads(tensors)
        for spread in spreads:
            if spread not in self._gathered:
                _, *self._siblings = shards.gather([self._reachable(), *self._siblings], *spread)
                self._gathered.add(spread)
        description = skeleton, [shard for shard, _ in parts], self._siblings if spreads else []
        sources.publish(self._source, self._version + 1, description, [part for _, part in parts])
        self._version += 1
        return self._version

    def pull(self, *, into: Any = None, newer_than: int = 0, timeout: float = 60) -> Pulled:
        """The latest version, whole. Blocks until there is one newer than `newer_than`.

        With `into`, such as a model's state_dict, it fills those tensors and reads nothing else.
        """
        if into is not None and not targets.has_tensors(into):
            raise ConfigError("`into` holds no tensors; pass one such as model.state_dict()")
        return pulling.pull(self._source, newer_than, timeout, into)

    def close(self) -> None:
        """In the publisher: free the memory or the files."""
        if self._is_local:
            sources.withdraw(self._source)
