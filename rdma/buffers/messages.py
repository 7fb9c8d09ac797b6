"""What a peer asks of a buffer's owner.

The two may be of different releases, so each `wire_name` and each field's encoded name is fixed.
"""

from msgspec import Struct, field

from meshctl.rdma.buffers.same_host import ProcessIdentity
from meshctl.rdma.verbs.channel import QueuePairAddress
from meshctl.wire import Request


class ByteRange(Struct, frozen=True, array_like=True):
    buffer: str
    offset: int
    length: int


class HandshakeReply(Struct, frozen=True):
    identity: ProcessIdentity = field(name="card")
    reads_caller: bool  # the owner can read the caller's memory
    channels: list[str]
    rails: int
    owner: str = ""  # its id, as its port may have been another's. The first release gives none.


class Handshake(Request[HandshakeReply], frozen=True):
    """The first request, by which both ends learn which channels they share."""

    wire_name = "Greet"
    identity: ProcessIdentity = field(name="card")


class LocateRanges(Request[list[tuple[int, list[int]]]], frozen=True):
    """Each range's address, and its key on each of `rails`. It fails if one may not be used so."""

    wire_name = "Locate"
    spans: list[ByteRange]
    write: bool
    rails: list[int]


class ConnectRail(Request[QueuePairAddress], frozen=True):
    """Connect a new queue pair of the owner's to the caller's."""

    wire_name = "Join"
    rail: int
    endpoint: QueuePairAddress


class StreamBytes(Request[None], frozen=True):
    """After the reply, the ranges' bytes flow over this connection."""

    wire_name = "Stream"
    spans: list[ByteRange]
    write: bool


class CopyFromCaller(Request[None], frozen=True):
    """Fill the range from the caller's memory, on the same host."""

    wire_name = "Pull"
    span: ByteRange
    address: int


class DropBuffer(Request[None], frozen=True):
    wire_name = "Drop"
    buffer: str


class GetManifest(Request[bytes | None], frozen=True):
    """A publication's manifest. Its buffers are kept until the caller asks again or hangs up."""

    wire_name = "Look"
    name: str
    after: int  # the version to be newer than
    wait: float


class OpenStagingSlots(Request[list[str]], frozen=True):
    """Two host buffers through which this caller's GPU data is staged."""

    wire_name = "Slots"


class StartStagedCopy(Request[None], frozen=True):
    """Begin a copy between a slot and the owner's GPU. An upload goes to the GPU."""

    wire_name = "Copy"
    slot: int
    span: ByteRange
    upload: bool


class AwaitStagedCopy(Request[None], frozen=True):
    wire_name = "Settle"
    slot: int
