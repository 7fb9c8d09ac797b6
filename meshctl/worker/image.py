"""Prints, as one line of JSON, what NCCL would find in an image. It runs inside that.

Usage: python meshctl_start.py meshctl.worker.image
"""

import contextlib
import ctypes
import json
import os
from pathlib import Path
from typing import Any

from meshctl import files
from meshctl.rdma import verbs
from meshctl.worker import nccl_libraries

_BYTES = 4096


def _devices() -> dict[str, str]:
    """The devices that its libibverbs has a driver for, each with why it is unusable, or ""."""
    binding, found = verbs.binding(), {}
    if not binding:
        return {}
    for name in binding.devices():
        memory, found[name] = ctypes.create_string_buffer(_BYTES), ""
        try:
            with contextlib.closing(binding.open(name)) as device:
                device.register(ctypes.addressof(memory), _BYTES, verbs.Access.LOCAL_WRITE).close()
        except verbs.VerbsError as error:
            found[name] = str(error)
    return found


def describe() -> dict[str, Any]:
    return {
        "devices": _devices(),
        "nccl": nccl_libraries.version(),
        "nccl_conf": files.read_text(Path("/etc/nccl.conf")) or "",
        "env": {k: v for k, v in os.environ.items() if k.startswith(("NCCL_", "GLOO_"))},
    }


if __name__ == "__main__":
    print(json.dumps(describe()))
