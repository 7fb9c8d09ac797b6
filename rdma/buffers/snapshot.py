"""A whole state_dict as buffers and one small manifest, and the way back."""

import contextlib
import io
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from meshctl import system
from meshctl.rdma.buffers import messages, owner, peer
from meshctl.rdma.buffers.buffer import RDMABatch, RDMABuffer
from meshctl.rdma.buffers.connection import Deadline
from meshctl.rdma.buffers.move import Transfer
from meshctl.rdma.buffers.owner import Contact

_HUGE_PAGE = 2 << 20
_REPLY_SECONDS = 5  # beyond the owner's own wait, so that its "nothing new" arrives in time
_MIN_TRANSFER_SECONDS = 1  # for a version that was published at the last moment

Path = tuple[object, ...]


class Entry(NamedTuple):
    """One tensor of a state."""

    path: Path | None
    shape: tuple[int, ...]
    dtype: Any


def _is_plain(value: object) -> bool:
    import torch

    return type(value) is torch.Tensor and value.layout == torch.strided and not value.is_meta


def tensors_in(state: object, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    state = getattr(state, "_local_tensor", state)  # a DTensor's shard
    if _is_plain(state):
        yield path, state
    elif isinstance(state, Mapping | list | tuple):
        for key, value in state.items() if isinstance(state, Mapping) else enumerate(state):
            yield from tensors_in(value, (*path, key))


def split_tensors(state: object) -> tuple[bytes, list[Entry], list[Any]]:
    """The state pickled without its tensors, and those tensors."""
    paths = {id(tensor): path for path, tensor in tensors_in(state)}
    found: dict[int, tuple[int, Any]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not _is_plain(value):
                return None
            index, _ = found.setdefault(id(value), (len(found), value))  # tied tensors share one
            return index

    skeleton = io.BytesIO()
    Pickler(skeleton).dump(state)
    tensors = [tensor for _, tensor in found.values()]
    entries = [Entry(paths.get(id(t)), tuple(t.shape), t.dtype) for t in tensors]
    return skeleton.getvalue(), entries, [tensor.detach() for tensor in tensors]


def join_tensors(skeleton: bytes, tensors: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    return Unpickler(io.BytesIO(skeleton)).load()


def allocate(entry: Entry) -> Any:
    import torch

    tensor = torch.empty(entry.shape, dtype=entry.dtype)
    if tensor.nbytes >= _HUGE_PAGE:  # first touch is most of the cost of a copy
        system.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Snapshot:
    """A published state. Its buffers go with `drop`, or when nobody holds it any more."""

    def __init__(self, state: object, version: int, *, copy: bool) -> None:
        import torch

        skeleton, entries, tensors = split_tensors(state)
        dense = {"memory_format": torch.contiguous_format}
        tensors = [t.clone(**dense) if copy else t.resolve_conj().contiguous() for t in tensors]
        buffers = [RDMABuffer(tensor, read_only=True) for tensor in tensors]
        self.version = version
        self.manifest = pickle.dumps((version, skeleton, entries, buffers))
        self.drop = weakref.finalize(self, _drop_all, buffers)
        self.drop.atexit = False


def _drop_all(buffers: list[RDMABuffer]) -> None:
    for buffer in buffers:
        buffer.drop().get()


def fetch(
    contact: Contact | None,
    name: str,
    after: int,
    timeout: float,
    place: Callable[[Entry], Any] = allocate,
) -> tuple[int, Any, Transfer]:
    """The first version of `name` that is newer than `after`. `contact` is None for our own."""
    deadline = Deadline(timeout)
    with contextlib.ExitStack() as stack:
        if contact:
            # A connection of its own, which keeps this version alive until it closes.
            there = stack.enter_context(contextlib.closing(peer.Peer(contact)))
            request = messages.GetManifest(name, after, timeout)
            manifest = there.submit(
                lambda: there.connection.call(request), Deadline(timeout + _REPLY_SECONDS)
            ).result()
        else:
            pinned = owner.this_process().wait_for_publication(name, after, timeout)
            manifest = pinned.manifest if pinned else None
        if manifest is None:
            raise TimeoutError(f"nothing newer than version {after} was published in {timeout:g} s")
        version, skeleton, entries, buffers = pickle.loads(manifest)
        tensors, batch = [place(entry) for entry in entries], RDMABatch()
        for buffer, tensor in zip(buffers, tensors, strict=True):
            batch.read_into(buffer, tensor)
        transfer = batch.submit(max(_MIN_TRANSFER_SECONDS, deadline.left)).get()
    return version, join_tensors(skeleton, tensors), transfer
