"""A tensor, an array or a memoryview, seen as an address and a length."""

import contextlib
import ctypes
import logging
import sys
import threading
from collections import deque
from collections.abc import Iterator
from typing import Any

from meshctl import text
from meshctl.errors import ConfigError, MeshError
from meshctl.rdma.buffers import dmabuf
from meshctl.rdma.host.findings import FIXES
from meshctl.rdma.verbs import Access, Device, Region, VerbsError, causes

log = logging.getLogger(__name__)


_REMEMBERED_COPIES = 64  # each stage has only two under way, so older ones are long done


class _PyBuffer(ctypes.Structure):
    """CPython's Py_buffer, of which only the first member is read. The rest is room to spare."""

    _fields_ = (("buf", ctypes.c_void_p), ("_rest", ctypes.c_void_p * 12))


def _address_of(view: memoryview) -> int:
    """ctypes' own from_buffer refuses read-only memory."""
    found = _PyBuffer()
    ctypes.pythonapi.PyObject_GetBuffer(ctypes.py_object(view), ctypes.byref(found), 0)
    address = found.buf or 0
    ctypes.pythonapi.PyBuffer_Release(ctypes.byref(found))
    return int(address)


def view_at(address: int, length: int) -> memoryview:
    return memoryview((ctypes.c_char * length).from_address(address)).cast("B")


class Memory:
    """Keeps `data` alive, along with its registrations, until it is closed."""

    def __init__(self, data: Any) -> None:
        self.tensor: Any = None
        self.on_device = False
        self._produced: Any = None
        self.copies: deque[Any] = deque(maxlen=_REMEMBERED_COPIES)  # events of staged copies
        self._regions: dict[Device, Region] = {}
        self._users, self._closed, self._idle = 0, False, threading.Condition()
        torch = sys.modules.get("torch")  # if it is not loaded, this is no tensor
        if torch and isinstance(data, torch.Tensor):
            self._wrap_tensor(torch, data)
            return
        try:
            self._view: memoryview | None = memoryview(data)
        except (TypeError, ValueError) as error:
            kind = type(data).__name__
            raise ConfigError(
                f"expected a tensor, an array or a memoryview, not {kind}: {error}"
            ) from None
        if not self._view.c_contiguous:
            raise ConfigError("the array is not contiguous; pass numpy.ascontiguousarray(array)")
        # In a structured array's format, which has braces, an O may be part of a field's name.
        if "O" in self._view.format and "{" not in self._view.format:
            raise ConfigError("the array holds Python objects, which mean nothing elsewhere")
        self.address, self.nbytes = _address_of(self._view), self._view.nbytes
        self.writable = not self._view.readonly

    def _wrap_tensor(self, torch: Any, tensor: Any) -> None:
        plain = (
            type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
        )
        if not plain or tensor.is_meta:
            raise ConfigError("the tensor has no dense memory of its own; pass its local tensor")
        if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
            raise ConfigError("the tensor is not contiguous; pass tensor.contiguous()")
        # Not detach(), which shares autograd's count of changes. torchft heals during a forward
        # pass, whose backward pass would then refuse to run.
        self.tensor = tensor.data
        self.address, self.nbytes, self.writable = tensor.data_ptr(), tensor.nbytes, True
        self.on_device = is_on_device(tensor)
        self.mark_produced()

    def mark_produced(self) -> None:
        """Order later transfers after what has been queued on the caller's current stream."""
        if self.on_device:
            module = sys.modules["torch"].get_device_module(self.tensor.device)
            self._produced = module.Event()
            self._produced.record(module.current_stream(self.tensor.device))

    def synchronize(self) -> None:
        """Wait for the GPU work that `mark_produced` recorded."""
        if self._produced:
            self._produced.synchronize()

    @contextlib.contextmanager
    def using(self) -> Iterator[None]:
        """Hold off `close`. Do not block on the network inside."""
        with self._idle:
            if self._closed:
                raise MeshError("the buffer has been dropped")
            if self.tensor is not None and self.tensor.data_ptr() != self.address:
                raise MeshError("the buffer's tensor has been resized; make a new buffer")
            self._users += 1
        try:
            yield
        finally:
            with self._idle:
                self._users -= 1
                self._idle.notify_all()

    def region(self, device: Device, access: Access) -> Region:
        with self.using(), self._idle:
            if device not in self._regions:
                self._regions[device] = self._register(device, access)
            return self._regions[device]

    def _register(self, device: Device, access: Access) -> Region:
        try:
            return device.register(self.address, self.nbytes, access)
        except VerbsError as error:
            if self.on_device:  # no peer memory module, so try the other route
                log.debug("registering GPU memory as a dma-buf instead: %s", error)
                return dmabuf.register(device, self.tensor, access)
            if causes.classify(error).code == "memlock":
                problem = f"locked memory is exhausted at {text.size(self.nbytes)} more"
                raise MeshError(f"{problem} (memlock); {FIXES['memlock']}") from None
            raise

    def close(self) -> None:
        """When this returns, nothing reads or writes the memory any more."""
        with self._idle:
            self._closed = True
            self._idle.wait_for(lambda: not self._users)
            for copy in self.copies:
                copy.synchronize()
            while self._regions:
                self._regions.popitem()[1].close()
            self.tensor = self._view = None


def is_on_device(tensor: Any) -> bool:
    return bool(tensor.device.type != "cpu")
