"""Staging GPU memory through pinned host memory."""

import contextlib
from typing import Any

from meshctl.rdma.buffers.memory import Memory, view_at

SLOTS = 2
SLOT_BYTES = 16 << 20  # large beside the requests that each chunk costs, and little to pin


def as_bytes(memory: Memory, offset: int, length: int) -> Any:
    """Part of any memory as a tensor of bytes."""
    import torch

    if memory.tensor is None:
        return torch.frombuffer(view_at(memory.address + offset, length), dtype=torch.uint8)
    return memory.tensor.reshape(-1).view(torch.uint8)[offset : offset + length]


class Stage:
    """Two pinned slots, so that the GPU fills or empties one while the other is on the wire."""

    def __init__(self) -> None:
        import torch

        pinned = torch.cuda.is_available()
        self._hosts = [
            torch.empty(SLOT_BYTES, dtype=torch.uint8, pin_memory=pinned) for _ in range(SLOTS)
        ]
        self.slots = [Memory(host.numpy()) for host in self._hosts]
        self._streams: dict[Any, Any] = {}
        self._pending: dict[int, Any] = {}

    def copy(self, slot: int, memory: Memory, offset: int, length: int, *, upload: bool) -> None:
        """Begin a copy between a slot and the device. `synchronize` waits for it."""
        import torch

        with memory.using():
            device, module = memory.tensor.device, torch.get_device_module(memory.tensor.device)
            if device not in self._streams:
                self._streams[device] = module.Stream(device)
            on_device = as_bytes(memory, offset, length)
            on_host = self._hosts[slot][:length]
            source, target = (on_host, on_device) if upload else (on_device, on_host)
            memory.synchronize()
            # Leaving a stream restores this thread's device's, which would give GPU 0 a context.
            is_cuda = device.type == "cuda"
            on_its_gpu = torch.cuda.device(device) if is_cuda else contextlib.nullcontext()
            with on_its_gpu, module.stream(self._streams[device]):
                target.copy_(source, non_blocking=True)
                done = module.Event()
                done.record(self._streams[device])
            self._pending[slot] = done
            memory.copies.append(done)

    def synchronize(self, slot: int) -> None:
        if done := self._pending.pop(slot, None):
            done.synchronize()

    def close(self) -> None:
        for slot, memory in enumerate(self.slots):
            self.synchronize(slot)
            memory.close()
