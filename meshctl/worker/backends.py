"""Tells the devices that each torch.distributed backend can take here."""

import ctypes
import ctypes.util
import importlib.util
import shutil
from typing import Any

from meshctl.worker import result
from meshctl.worker.compat.torch import backend_devices


def _mpi_takes_cuda() -> bool:
    """torch lists cuda for MPI whatever the library can do, so ask the library."""
    try:
        return bool(ctypes.CDLL(ctypes.util.find_library("mpi")).MPIX_Query_cuda_support())
    except (OSError, AttributeError):
        return False


def probe() -> dict[str, Any]:
    table: dict[str, list[str]] = {}
    gpus = 0
    has_mpi_binding = importlib.util.find_spec("mpi4py") is not None
    if importlib.util.find_spec("torch"):
        import torch
        import torch.distributed as dist

        gpus = torch.cuda.device_count()
        built = [name for name in ("gloo", "nccl", "ucc") if dist.is_backend_available(name)]
        table = {name: backend_devices(name) for name in built}
        has_mpi_binding = has_mpi_binding or dist.is_mpi_available()
    if has_mpi_binding and shutil.which("mpirun"):
        table["mpi"] = ["cpu", "cuda"] if _mpi_takes_cuda() else ["cpu"]
    return {"backends": table, "gpus": gpus, "mpirun": bool(shutil.which("mpirun"))}


if __name__ == "__main__":
    result.say(probe())
