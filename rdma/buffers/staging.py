"""Moving GPU memory that cannot be registered: through host slots, in overlapping chunks."""

import itertools
from collections.abc import Callable, Sequence

from meshctl.rdma.buffers import gpu, messages
from meshctl.rdma.buffers.connection import BlockingConnection
from meshctl.rdma.buffers.messages import ByteRange
from meshctl.rdma.buffers.move import Move
from meshctl.rdma.verbs import Access


def transfer(
    move: Move,
    stage: gpu.Stage | None,
    connection: BlockingConnection,
    slots: Sequence[str],
    on_host: Callable[[list[Move]], str],
) -> set[str]:
    """`stage` is given if the local end is on a GPU, and the owner's `slots` if the other is."""
    span = move.span

    def part(at: int, length: int) -> ByteRange:
        return ByteRange(span.buffer, span.offset + at, length)

    def copy(slot: int, at: int, length: int, *, here: bool, upload: bool) -> None:
        if here and stage:
            stage.copy(slot, move.local, move.local_offset + at, length, upload=upload)
        elif not here and slots:
            connection.call(messages.StartStagedCopy(slot, part(at, length), upload))

    def synchronize(slot: int) -> None:
        if stage:
            stage.synchronize(slot)
        if slots:
            connection.call(messages.AwaitStagedCopy(slot))

    def between_hosts(slot: int, at: int, length: int) -> Move:
        far = ByteRange(slots[slot], 0, length) if slots else part(at, length)
        if stage:
            return Move(far, False, stage.slots[slot], Access.LOCAL_WRITE, move.write)
        return Move(far, False, move.local, move.access, move.write, move.local_offset + at)

    starts = range(0, span.length or 1, gpu.SLOT_BYTES)  # an empty move still has one chunk
    chunks = [
        (i % gpu.SLOTS, at, min(gpu.SLOT_BYTES, span.length - at)) for i, at in enumerate(starts)
    ]
    used = set()
    # While one chunk travels between the hosts, the source's GPU fills the other slot.
    copy(*chunks[0], here=move.write, upload=False)
    for chunk, following in itertools.zip_longest(chunks, chunks[1:]):
        if following:
            copy(*following, here=move.write, upload=False)
        synchronize(chunk[0])
        used.add(on_host([between_hosts(*chunk)]))
        copy(*chunk, here=not move.write, upload=True)
    for slot in range(gpu.SLOTS):
        synchronize(slot)
    return used
