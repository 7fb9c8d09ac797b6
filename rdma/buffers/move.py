"""One transfer's two ends, and what it reports when it is done."""

from typing import NamedTuple

from meshctl.rdma.buffers.memory import Memory
from meshctl.rdma.buffers.messages import ByteRange
from meshctl.rdma.verbs import Access


class Move(NamedTuple):
    span: ByteRange
    remote_on_device: bool
    local: Memory
    access: Access  # with which to register `local`
    write: bool
    local_offset: int = 0


class Transfer(NamedTuple):
    """A finished transfer. For a batch that used several channels, `channel` is the slowest."""

    channel: str  # memory, verbs or tcp
    nbytes: int
    seconds: float
