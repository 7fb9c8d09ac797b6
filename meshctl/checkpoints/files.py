"""Loading by torch.distributed.checkpoint, and saving with it where there is no vault."""

import contextlib
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.filesystem import FileSystemReader
from torch.distributed.checkpoint.state_dict_loader import load as dcp_load
from torch.distributed.checkpoint.state_dict_saver import save as dcp_save
from torch.distributed.checkpoint.storage import StorageReader

from meshctl.checkpoints import folder
from meshctl.checkpoints.ranks import Ranks
from meshctl.errors import MeshError


def save(state: dict[str, Any], step: int, into: Path, keep: int, ranks: Ranks) -> None:
    draft = ranks.from_first(lambda: folder.new_draft(into, step))
    try:
        with _plain_errors(f"write step {step} to {into}"):
            dcp_save(state, checkpoint_id=draft, process_group=ranks.group, no_dist=not ranks.group)
        shares = ranks.share(lambda: folder.checksums_of_rank(draft, ranks.rank))
        sums = {name: crc for share in shares for name, crc in share.items()}
        ranks.from_first(lambda: folder.publish(draft, step, sums, keep))
    except MeshError:
        shutil.rmtree(draft, ignore_errors=True)
        raise


def load(state: dict[str, Any], checkpoint: Path, ranks: Ranks) -> None:
    ranks.share(lambda: folder.verify(checkpoint, ranks.rank, ranks.count))
    load_from(FileSystemReader(checkpoint), state, str(checkpoint), ranks)


def load_from(reader: StorageReader, state: dict[str, Any], what: str, ranks: Ranks) -> None:
    with _plain_errors(f"load {what}"):
        dcp_load(state, storage_reader=reader, process_group=ranks.group, no_dist=not ranks.group)


@contextlib.contextmanager
def _plain_errors(doing: str) -> Iterator[None]:
    """Raise the lowest failed rank's error, on every rank, in place of a CheckpointException.

    That is no Exception, and its text has every rank's traceback.
    """
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")
            yield
    except CheckpointException as failed:
        rank, (error, _) = min(failed.failures.items())
        if isinstance(error, folder.DamagedCheckpointError):
            raise error from None
        raise MeshError(f"rank {rank} cannot {doing}: {error}") from failed
