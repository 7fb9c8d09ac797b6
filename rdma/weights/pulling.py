"""Reading one whole version, from as many ranks as hold its shards."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.buffers import membership, snapshot
from meshctl.rdma.buffers.connection import Deadline
from meshctl.rdma.weights import sources
from meshctl.rdma.weights.shards import Box
from meshctl.rdma.weights.sources import Fetch, Offer, Source
from meshctl.rdma.weights.targets import Destination, Fresh, InPlace

_SCRATCH = 16 << 20  # bytes at a time, for parts that cannot be read straight into their place
# A transfer is given this long, plus the time that its bytes take at the slowest rate.
_TRANSFER_SECONDS = 60
_SLOWEST_BYTES_PER_SECOND = 5 << 20
_MAX_WAIT_SECONDS = 1e6  # a timeout may be infinite, which a wait on a lock does not accept
_RETRY_SECONDS = 0.05
_SLOWEST_LAST = (*membership.CHANNELS, "files")
_TORN = "the tensors of `into` may now hold a mix of two versions, so pull again before using them"


class Pulled(NamedTuple):
    version: int
    state_dict: Any  # `into`, or else with tensors of its own, on the CPU
    channel: str  # memory, verbs, tcp or files


class _Part(NamedTuple):
    """What one rank holds of one target."""

    offer: Offer
    target: Destination
    box: Box

    @property
    def held(self) -> Box:
        return self.offer.shards[self.target.number].box

    @property
    def dtype(self) -> Any:
        return self.offer.shards[self.target.number].dtype

    @property
    def place(self) -> Any:
        return self.target.memory[self.box.within(self.target.box)]

    def read_to(self, memory: Any) -> Fetch:
        first_row = self.box.starts[0] - self.held.starts[0]
        return Fetch(self.offer, self.target.number, first_row, memory)


def pull(source: Source, after: int, timeout: float, into: Any) -> Pulled:
    deadline, is_torn = Deadline(timeout), False
    while True:
        try:
            with contextlib.ExitStack() as pins:
                offers = _agree(source, after, deadline, pins)
                state = Fresh(offers[0]) if into is None else InPlace(offers[0], into)
                parts = [part for target in state.targets for part in _parts(target, offers)]
                is_torn = into is not None
                channel = _fill(parts, timeout) or ("files" if source.folder else "memory")
                return Pulled(offers[0].version, state.finish(), channel)
        except (TimeoutError, MeshError) as error:
            if not is_torn:
                raise
            kind = type(error) if isinstance(error, MeshError) else SupervisionError
            raise kind(f"{error}; {_TORN}") from None
        except OSError as error:  # newer versions have pushed its files out
            problem = f"no version newer than {after} could be read in {timeout:g} s ({error})"
        if deadline.left < 0:
            raise MeshError(f"{problem}; {_TORN}") if is_torn else TimeoutError(problem)
        time.sleep(_RETRY_SECONDS)


def _agree(
    first: Source, after: int, deadline: Deadline, pins: contextlib.ExitStack
) -> list[Offer]:
    """The same version from every rank. Those that lag are asked again."""

    def answer(asked: Callable[[], Any], lack: str) -> Offer:
        if (manifest := asked()) is None:
            raise TimeoutError(f"{lack} in {deadline.seconds:g} s")
        return Offer(*manifest)

    def left() -> float:
        return min(max(0, deadline.left), _MAX_WAIT_SECONDS)

    watches = [pins.enter_context(contextlib.closing(first.watch()))]
    asked = watches[0].ask(after, left())
    offers = {0: answer(asked, f"nothing newer than version {after} was published")}
    watches += [pins.enter_context(contextlib.closing(s.watch())) for s in offers[0].siblings]
    while True:
        newest = max(offer.version for offer in offers.values())
        lagging = [i for i in range(len(watches)) if i not in offers or offers[i].version < newest]
        if not lagging:
            return [offers[i] for i in range(len(watches))]
        questions = {i: watches[i].ask(newest - 1, left()) for i in lagging}  # all before any wait
        for i, asked in questions.items():
            offers[i] = answer(asked, f"not every rank published version {newest}")
        if deadline.left < -_TRANSFER_SECONDS:
            raise TimeoutError("the ranks do not publish their versions in step")


def _parts(target: Destination, offers: Sequence[Offer]) -> list[_Part]:
    """The parts that make up `target`. Where several ranks hold one, the first is read."""
    number, parts = target.number, {}
    for offer in offers:
        if len(offer.shards) != len(offers[0].shards) or (
            offer.shards[number].shape != offers[0].shards[number].shape
        ):
            raise MeshError("the ranks published different states; publish the same one on each")
        box = target.box.overlap(offer.shards[number].box)
        if box.volume and box not in parts:
            parts[box] = _Part(offer, target, box)
    if sum(box.volume for box in parts) != target.box.volume:
        raise MeshError("the published shards do not make up a whole tensor")
    return list(parts.values())


def _fill(parts: Sequence[_Part], timeout: float) -> str | None:
    """Read the parts into their places. Returns the slowest channel, or None if there were none."""
    import torch

    nbytes = sum(part.box.volume * part.dtype.itemsize for part in parts)
    timeout = max(timeout, _TRANSFER_SECONDS + nbytes / _SLOWEST_BYTES_PER_SECOND)
    direct, indirect = [], []
    for part in parts:
        place = part.place
        fits = place.dtype == part.dtype and part.box.sizes[1:] == part.held.sizes[1:]
        if fits and place.is_contiguous() and not (place.is_conj() or place.is_neg()):
            direct.append(part.read_to(place))
        else:
            indirect.append(part)
    channels = [sources.read(direct, timeout)] if direct else []
    for group in _in_groups(indirect):
        rows = [part.held.rows(part.box.starts[0], part.box.sizes[0]) for part in group]
        scratch = [snapshot.allocate(r.sizes, p.dtype) for p, r in zip(group, rows, strict=True)]
        channels.append(sources.read(list(map(_Part.read_to, group, scratch)), timeout))
        with torch.inference_mode():  # which alone may change a tensor that was made under it
            for part, box, memory in zip(group, rows, scratch, strict=True):
                part.place.copy_(memory[part.box.within(box)])
    return max(channels, key=_SLOWEST_LAST.index, default=None)


def _in_groups(parts: Sequence[_Part]) -> Iterator[list[_Part]]:
    """Each takes about _SCRATCH. A file is read whole, so its rows are not divided."""
    group, nbytes = [], 0
    for part in parts:
        row_bytes = math.prod(part.held.sizes[1:]) * part.dtype.itemsize
        first, count = part.box.starts[0], part.box.sizes[0]
        step = count if isinstance(part.offer.data, Path) else max(1, _SCRATCH // row_bytes)
        for at in range(0, count, step):
            rows = min(step, count - at)
            group.append(part._replace(box=part.box.rows(first + at, rows)))
            nbytes += rows * row_bytes
            if nbytes >= _SCRATCH // 2:
                yield group
                group, nbytes = [], 0
    if group:
        yield group
