"""A whole state_dict as buffers and one small manifest, and the way back."""

import concurrent.futures
import contextlib
import io
import math
import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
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


def pickle_without(state: object, is_apart: Callable[[Any], bool]) -> tuple[bytes, list[Any]]:
    """The state pickled without some of its tensors, and those tensors."""
    found: dict[int, tuple[int, Any]] = {}

    class Pickler(pickle.Pickler):
        def persistent_id(self, value: Any) -> int | None:
            if not is_apart(value):
                return None
            index, _ = found.setdefault(id(value), (len(found), value))  # tied tensors share one
            return index

    skeleton = io.BytesIO()
    Pickler(skeleton).dump(state)
    return skeleton.getvalue(), [tensor for _, tensor in found.values()]


def join_tensors(skeleton: bytes, tensors: list[Any]) -> Any:
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    return Unpickler(io.BytesIO(skeleton)).load()


def allocate(shape: Sequence[int], dtype: Any) -> Any:
    import torch

    tensor = torch.empty(shape, dtype=dtype, device="cpu")
    if tensor.nbytes >= _HUGE_PAGE:  # first touch is most of the cost of a copy
        system.prefer_huge_pages(tensor.data_ptr(), tensor.nbytes)
    return tensor


class Snapshot:
    """Published tensors. Their buffers go with `drop`, or when nobody holds this any more."""

    def __init__(self, version: int, description: Sequence[object], tensors: list[Any]) -> None:
        buffers = [RDMABuffer(tensor, read_only=True) for tensor in tensors]
        self.version = version
        self.manifest = pickle.dumps((version, *description, buffers))
        self.drop = weakref.finalize(self, _drop_all, owner.this_process(), buffers)
        self.drop.atexit = False

    @classmethod
    def of(cls, state: object, version: int) -> "Snapshot":
        """For `fetch`. Only tensors that are not contiguous are copied."""
        paths = {id(tensor): path for path, tensor in tensors_in(state)}
        skeleton, tensors = pickle_without(state, _is_plain)
        entries = [Entry(paths.get(id(t)), tuple(t.shape), t.dtype) for t in tensors]
        dense = [tensor.detach().resolve_conj().contiguous() for tensor in tensors]
        return cls(version, (skeleton, entries), dense)


def _drop_all(home: owner.Owner, buffers: list[RDMABuffer]) -> None:
    for buffer in buffers:
        home.drop(buffer._name)


class Pin:
    """Keeps the version that it was last given alive, by a connection of its own.

    `contact` is None for a publication of this process.
    """

    def __init__(self, contact: Contact | None, name: str, owner_id: str = "") -> None:
        self._contact, self._name = contact, name
        self._peer = contact and peer.Peer(contact, owner_id, idle_seconds=math.inf)
        self._held: owner.Publication | None = None

    def ask(self, after: int, wait: float) -> Callable[[], Any]:
        """Ask for a version newer than `after`, without blocking.

        The function that is returned waits for its manifest, and gives None if none comes in time.
        """
        there = self._peer
        if there is None:
            return lambda: self._look_here(after, wait)
        request = messages.GetManifest(self._name, after, wait)
        asked = there.submit(
            lambda: there.connection.call(request), Deadline(wait + _REPLY_SECONDS)
        )
        return lambda: self._load(asked)

    def _look_here(self, after: int, wait: float) -> Any:
        self._held = owner.this_process().wait_for_publication(self._name, after, wait)
        return self._held and pickle.loads(self._held.manifest)

    def _load(self, asked: "concurrent.futures.Future[bytes | None]") -> Any:
        data = asked.result()
        if not data:
            return None
        manifest = pickle.loads(data)
        *_, buffers = manifest
        for buffer in buffers:
            # The owner may have joined our run after it pickled its contacts into the manifest.
            buffer._contact = self._contact
        return manifest

    def close(self) -> None:
        self._held = None
        if self._peer:
            self._peer.close()


def fetch(
    contact: Contact, name: str, after: int, timeout: float, place: Callable[[Entry], Any]
) -> tuple[int, Any, Transfer]:
    """The first version of `name` that is newer than `after`."""
    deadline = Deadline(timeout)
    with contextlib.closing(Pin(contact, name)) as pin:
        if (manifest := pin.ask(after, timeout)()) is None:
            raise TimeoutError(f"nothing newer than version {after} was published in {timeout:g} s")
        version, skeleton, entries, buffers = manifest
        tensors, batch = [place(entry) for entry in entries], RDMABatch()
        for buffer, tensor in zip(buffers, tensors, strict=True):
            batch.read_into(buffer, tensor)
        transfer = batch.submit(max(_MIN_TRANSFER_SECONDS, deadline.left)).get()
    return version, join_tensors(skeleton, tensors), transfer
