"""What the trainers of `make gpu` do differently on a GPU and on a CPU. All else is the same."""

import os
import time

import torch

_LAG_SECONDS = 0.1
_LAG_CYCLES = 200_000_000  # about as long, on a GPU


def take(kind):
    """The device, which all workers share."""
    if kind == "cpu":
        return torch.device("cpu")
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ["NCCL_HOSTID"] = f"host{os.environ['REPLICA_GROUP_ID']}-{os.environ['RANK']}"
    os.environ.update(NCCL_NET="Socket", NCCL_SOCKET_IFNAME="lo")
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    torch.cuda.set_device(0)
    return torch.device("cuda", 0)


def lag(device):
    """Hold the device up. A GPU's host goes on meanwhile, so no clock of the host's can see it."""
    if device.type == "cuda":
        torch.cuda._sleep(_LAG_CYCLES)
    else:
        time.sleep(_LAG_SECONDS)
