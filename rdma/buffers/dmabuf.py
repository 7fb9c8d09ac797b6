"""Registering GPU memory as a dma-buf, which needs no peer memory module in the kernel."""

import ctypes
import errno
import math
import mmap
import os
from typing import Any

from meshctl.rdma.verbs import Access, Device, Operation, Region, VerbsError

_DMA_BUF_FD = 1  # CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD


def register(device: Device, tensor: Any, access: Access) -> Region:
    """Register the pages that hold a contiguous CUDA tensor. CUDA exports only whole pages."""
    import torch

    address = tensor.data_ptr()
    start = address - address % mmap.PAGESIZE
    pages = math.ceil((address + tensor.nbytes - start) / mmap.PAGESIZE)
    length = pages * mmap.PAGESIZE
    fd = ctypes.c_int(-1)
    try:
        export = ctypes.CDLL("libcuda.so.1").cuMemGetHandleForAddressRange
    except (OSError, AttributeError):
        raise VerbsError(Operation.EXPORT_GPU_MEMORY, errno.EOPNOTSUPP) from None
    with torch.cuda.device(tensor.device):
        torch.cuda.current_stream().query()  # gives this thread the device's context
        span = ctypes.c_uint64(start), ctypes.c_size_t(length)
        no_flags = ctypes.c_uint64(0)
        if export(ctypes.byref(fd), *span, _DMA_BUF_FD, no_flags):
            raise VerbsError(Operation.EXPORT_GPU_MEMORY, errno.EOPNOTSUPP)
    try:
        return device.register_dmabuf(fd.value, start, length, access)
    finally:
        os.close(fd.value)
