"""One-sided transfers over verbs: pipelined, and striped over every rail that works."""

import functools
import logging
import os
import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from meshctl.errors import FabricError
from meshctl.rdma import verbs
from meshctl.rdma.buffers import membership
from meshctl.rdma.buffers.connection import Deadline
from meshctl.rdma.verbs import Opcode, causes
from meshctl.rdma.verbs.channel import SPIN_SECONDS, Channel, QueuePairAddress

log = logging.getLogger(__name__)

_DEPTH = 4  # chunks in flight on each rail
_ACK_TIMEOUT, _RETRIES = 18, 2  # a dead rail shows after about 3 s
# Many chunks let a fast rail take more than a slow one. Within these sizes, a chunk is worth the
# Python that posts it, and is little to send again if its rail fails.
_CHUNKS_PER_RAIL = 64
_MIN_CHUNK, _MAX_CHUNK = 1 << 20, 8 << 20
_SLEEP_FRACTION = 1 / 4  # of the time without progress, so that a slow rail does not cost a core
_MAX_SLEEP_SECONDS = 0.005


class Piece(NamedTuple):
    """Bytes to move, with the local and the remote key for each rail."""

    local: int
    remote: int
    length: int
    keys: dict[int, tuple[int, int]]


@functools.cache
def _device(name: str, _pid: int) -> verbs.Device:
    binding = verbs.binding(for_dmabuf=True)
    assert binding
    return binding.open(name)


def device(rail: int) -> verbs.Device:
    return _device(membership.rails()[rail].device, os.getpid())


def open_channel(rail: int) -> Channel:
    return Channel(device(rail), membership.rails()[rail], _DEPTH)


def connect(channel: Channel, peer: QueuePairAddress) -> None:
    channel.connect(peer, timeout=_ACK_TIMEOUT, retries=_RETRIES)


def move(
    channels: dict[int, Channel], pieces: Sequence[Piece], deadline: Deadline, *, write: bool
) -> None:
    """A rail that fails is closed and taken out of `channels`, and the others do its share.

    When this returns or raises, no request is left in flight.
    """
    in_flight: dict[int, deque[Piece]] = {rail: deque() for rail in pieces[0].keys}
    total = sum(piece.length for piece in pieces)
    size = min(max(total // (_CHUNKS_PER_RAIL * len(in_flight)), _MIN_CHUNK), _MAX_CHUNK)
    size = min(size, *(channels[rail].info.max_message for rail in in_flight))
    waiting = deque(
        Piece(piece.local + at, piece.remote + at, min(size, piece.length - at), piece.keys)
        for piece in pieces
        for at in range(0, piece.length, size)
    )
    opcode = Opcode.WRITE if write else Opcode.READ
    progress_at = time.perf_counter()
    try:
        while waiting or any(in_flight.values()):
            deadline.check()
            for rail, posted in list(in_flight.items()):
                qp = channels[rail].qp
                try:
                    if waiting and len(posted) < _DEPTH:
                        chunk = waiting.popleft()
                        posted.append(chunk)
                        lkey, rkey = chunk.keys[rail]
                        qp.post(opcode, 0, chunk.local, chunk.length, lkey, chunk.remote, rkey)
                        progress_at = time.perf_counter()
                    done = qp.poll()
                    causes.check(done)
                except FabricError as error:
                    channels.pop(rail).qp.close()
                    waiting.extend(in_flight.pop(rail))
                    if not in_flight:
                        raise
                    log.warning("rail %d failed, so the others take its share: %s", rail, error)
                    continue
                for _ in done:
                    posted.popleft()
                    progress_at = time.perf_counter()
            idle = time.perf_counter() - progress_at
            if idle > SPIN_SECONDS:
                time.sleep(min(idle * _SLEEP_FRACTION, _MAX_SLEEP_SECONDS))
    finally:
        for rail in [rail for rail, posted in in_flight.items() if posted]:
            channels.pop(rail).qp.close()
