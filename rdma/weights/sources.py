"""The two ways in which one rank offers its shards: as buffers, or as files."""

import logging
import os
import pickle
import shutil
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from meshctl import files
from meshctl.rdma.buffers import owner, snapshot
from meshctl.rdma.buffers.buffer import RDMABatch, RDMABuffer
from meshctl.rdma.buffers.owner import Contact
from meshctl.rdma.weights.shards import Shard

log = logging.getLogger(__name__)

_KEPT_FILES = 2  # versions: the newest, and the one that a reader may still be loading
_POLL_SECONDS = 0.05


class Source(NamedTuple):
    name: str
    owner: str
    contacts: tuple[Contact, ...]
    folder: Path | None

    def watch(self) -> "snapshot.Pin | _Files":
        if self.folder:
            return _Files(self.folder)
        if self.owner == owner.this_process().id:
            return snapshot.Pin(None, self.name)
        if not self.contacts:
            raise owner.out_of_reach("the WeightSync")
        return snapshot.Pin(owner.ours_first(self.contacts)[0], self.name, self.owner)


class Offer(NamedTuple):
    """One rank's part of a version."""

    version: int
    skeleton: bytes  # the state, without its tensors
    shards: list[Shard]
    siblings: list[Source]  # the ranks that hold the other shards
    data: list[RDMABuffer] | Path


class Fetch(NamedTuple):
    offer: Offer
    number: int  # of the shard
    first_row: int
    target: Any  # contiguous, and with whole rows of the shard


def publish(source: Source, version: int, description: Sequence[object], parts: list[Any]) -> None:
    import torch

    if source.folder:
        _save(source.folder, version, description, parts)
    else:
        copies = [part.clone(memory_format=torch.contiguous_format) for part in parts]
        owner.this_process().publish(source.name, snapshot.Snapshot(version, description, copies))


def withdraw(source: Source) -> None:
    owner.this_process().publish(source.name, None)
    if source.folder:
        _remove(source.folder)


def read(reads: Sequence[Fetch], timeout: float) -> str:
    """Returns the slowest channel. Raises OSError if newer versions have pushed files out."""
    import torch

    batch, channel = RDMABatch(), None
    for offer, number, first_row, target in reads:
        if isinstance(offer.data, Path):
            shard, channel = offer.shards[number], "files"
            is_whole = target.shape == shard.box.sizes
            whole = target if is_whole else snapshot.allocate(shard.box.sizes, shard.dtype)
            _checkpoint("load", {str(number): whole}, offer.data)
            if not is_whole:
                with torch.inference_mode():  # in which the target may have been made
                    target.copy_(whole[first_row : first_row + len(target)])
        else:
            row_bytes = target.nbytes // len(target)
            batch.read_into(offer.data[number], target, offset=first_row * row_bytes)
    transfer = batch.submit(timeout).get()
    return channel or transfer.channel


class _Files:
    """Asked as a `snapshot.Pin` is, though it cannot keep a version alive."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def ask(self, after: int, wait: float) -> Callable[[], Any]:
        deadline = time.monotonic() + wait

        def look() -> Any:
            while (version := max(_versions(self._folder), default=0)) <= after:
                if time.monotonic() > deadline:
                    return None
                time.sleep(_POLL_SECONDS)
            path = self._folder / str(version)
            return version, *pickle.loads((path / "skeleton").read_bytes()), path

        return look

    def close(self) -> None:
        pass


def _save(folder: Path, version: int, description: Sequence[object], parts: list[Any]) -> None:
    draft = folder / f".{version}"
    draft.mkdir(mode=0o700, parents=True, exist_ok=True)
    _checkpoint("save", {str(i): part for i, part in enumerate(parts) if part.numel()}, draft)
    (draft / "skeleton").write_bytes(pickle.dumps(description))
    draft.rename(folder / str(version))
    for old in _versions(folder)[:-_KEPT_FILES]:
        _remove(folder / str(old))


def _checkpoint(verb: Literal["save", "load"], tensors: dict[str, Any], path: Path) -> None:
    from torch.distributed.checkpoint import api, filesystem, state_dict_loader, state_dict_saver

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            if verb == "save":
                state_dict_saver.save(tensors, checkpoint_id=path, no_dist=True)
            else:
                reader = filesystem.FileSystemReader(path)
                metadata = reader.read_metadata()  # `load` would log a traceback if it had gone
                vars(reader)["read_metadata"] = lambda: metadata
                state_dict_loader.load(tensors, storage_reader=reader, no_dist=True)
        except api.CheckpointException as error:  # which is no Exception
            raise OSError(f"cannot {verb} {path}: {error}") from None


def _versions(folder: Path) -> list[int]:
    return sorted(int(name) for name in files.names(folder) if name.isdecimal())


def _remove(folder: Path) -> None:
    """Remove as much as can be removed. On NFS, a file that a reader has open holds its folder."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        log.warning("could not remove all of %s", folder)
