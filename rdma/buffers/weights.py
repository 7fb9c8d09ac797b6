"""Handing new versions of a state_dict from one process to many."""

import logging
import os
import pickle
import secrets
import shutil
import time
import warnings
from pathlib import Path
from typing import Any, Literal, NamedTuple

from meshctl import files
from meshctl.errors import MeshError
from meshctl.rdma.buffers import membership, owner, snapshot
from meshctl.rdma.buffers.owner import Contact

log = logging.getLogger(__name__)

_KEPT_FILES = 2  # versions: the newest, and the one that a reader may still be loading
_POLL_SECONDS = 0.05


class Pulled(NamedTuple):
    version: int
    state_dict: Any  # with tensors of its own, on the CPU
    channel: str  # memory, verbs, tcp or files


class WeightSync:
    """Make one in the process that publishes, and send it to those that pull.

    Versions travel as RDMABuffers. If this process has no RDMA and `folder` is given, they go
    through torch.distributed.checkpoint files in that shared folder instead.
    """

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self._name = secrets.token_hex(8)
        by_files = (
            folder is not None
            and not membership.rdma_available()
            and membership.mode() != "require"
        )
        self._folder = Path(folder or "", f"weights-{self._name}").absolute() if by_files else None
        self._owner, self._version = owner.this_process().id, 0
        self._contact: Contact | None = None

    def __getstate__(self) -> dict[str, Any]:
        listening = self._is_local and not self._folder
        return {
            **vars(self),
            "_contact": owner.this_process().contact() if listening else self._contact,
        }

    @property
    def _is_local(self) -> bool:
        return self._owner == owner.this_process().id

    def publish(self, state_dict: Any) -> int:
        """Copy the state as the next version, and return its number. The first is 1."""
        if not self._is_local:
            raise MeshError("only the process that made a WeightSync can publish to it")
        self._version += 1
        if self._folder:
            _save(self._folder, self._version, state_dict)
        else:
            owner.this_process().publish(
                self._name, snapshot.Snapshot(state_dict, self._version, copy=True)
            )
        return self._version

    def pull(self, *, newer_than: int = 0, timeout: float = 60) -> Pulled:
        """The latest version, whole. Blocks until there is one newer than `newer_than`."""
        if self._folder:
            return _load(self._folder, newer_than, timeout)
        if not (self._is_local or self._contact):
            raise MeshError("the WeightSync was sent from outside any run, so nobody can reach it")
        contact = None if self._is_local else self._contact
        version, state, transfer = snapshot.fetch(contact, self._name, newer_than, timeout)
        return Pulled(version, state, transfer.channel)

    def close(self) -> None:
        """In the publisher: free the memory or the files."""
        owner.this_process().publish(self._name, None)
        if self._folder and self._is_local:
            _remove(self._folder)


def _remove(folder: Path) -> None:
    """Remove as much as can be removed. On NFS, a file that a reader has open holds its folder."""
    shutil.rmtree(folder, ignore_errors=True)
    if os.path.lexists(folder):
        log.warning("could not remove all of %s", folder)


def _versions(folder: Path) -> list[int]:
    return sorted(int(name) for name in files.names(folder) if name.isdecimal())


def _checkpoint(verb: Literal["save", "load"], tensors: list[Any], path: Path) -> None:
    import torch.distributed.checkpoint as dcp

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        try:
            numbered = {str(i): tensor for i, tensor in enumerate(tensors) if tensor.numel()}
            getattr(dcp, verb)(numbered, checkpoint_id=path, no_dist=True)
        except dcp.api.CheckpointException as error:  # which is no Exception
            raise OSError(f"cannot {verb} {path}: {error}") from None


def _save(folder: Path, version: int, state: Any) -> None:
    skeleton, entries, tensors = snapshot.split_tensors(state)
    draft = folder / f".{version}"
    draft.mkdir(mode=0o700, parents=True)
    _checkpoint("save", tensors, draft)
    (draft / "skeleton").write_bytes(pickle.dumps((skeleton, entries)))
    draft.rename(folder / str(version))
    for old in _versions(folder)[:-_KEPT_FILES]:
        _remove(folder / str(old))


def _load(folder: Path, after: int, timeout: float) -> Pulled:
    deadline, problem = time.monotonic() + timeout, ""
    unreadable = None  # the version that was last logged as such
    while True:
        version = max(_versions(folder), default=0)
        if version > after:
            try:
                skeleton, entries = pickle.loads((folder / str(version) / "skeleton").read_bytes())
                tensors = [snapshot.allocate(entry) for entry in entries]
                _checkpoint("load", tensors, folder / str(version))
                return Pulled(version, snapshot.join_tensors(skeleton, tensors), "files")
            except OSError as error:  # newer versions have pushed it out
                if version != unreadable:
                    log.debug("could not read version %d in %s: %s", version, folder, error)
                unreadable, problem = version, f" ({error})"
        if time.monotonic() > deadline:
            raise TimeoutError(
                f"no version newer than {after} could be read in {timeout:g} s{problem}"
            )
        time.sleep(_POLL_SECONDS)
