"""Prints, as one line of JSON, what NCCL would find in an image. It runs inside that.

Usage: python meshctl_start.py meshctl.worker.image
"""

import contextlib
import ctypes
import json
import os
import sys
from pathlib import Path
from typing import Any

from meshctl import files
from meshctl.rdma import verbs

_BYTES = 4096


def _devices() -> dict[str, str]:
    """Those that its libibverbs has a driver for, each with the reason why it is of no use."""
    binding, found = verbs.binding(), {}
    for name in binding.devices() if binding else ():
        assert binding
        memory, found[name] = ctypes.create_string_buffer(_BYTES), ""
        try:
            with contextlib.closing(binding.open(name)) as device:
                device.register(ctypes.addressof(memory), _BYTES, verbs.Access.LOCAL_WRITE).close()
        except verbs.VerbsError as error:
            found[name] = str(error)
    return found


def _nccl_version() -> str | None:
    """torch's wheels bring their own NCCL, which beats the system's."""
    bundled = (str(Path(folder, "nvidia/nccl/lib/libnccl.so.2")) for folder in sys.path)
    for library in (*bundled, "libnccl.so.2"):
        with contextlib.suppress(OSError):
            code = ctypes.c_int()
            ctypes.CDLL(library).ncclGetVersion(ctypes.byref(code))
            return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"
    return None


def describe() -> dict[str, Any]:
    return {
        "devices": _devices(),
        "nccl": _nccl_version(),
        "nccl_conf": files.read_text(Path("/etc/nccl.conf")) or "",
        "env": {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "GLOO_"))},
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
