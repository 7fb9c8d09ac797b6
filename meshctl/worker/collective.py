"""One rank of a check's all_reduce. It verifies the sums, and tells what carried them."""

import contextlib
import datetime
import os
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from meshctl import entry, system
from meshctl.worker import reports, result
from meshctl.worker.compat import nccl_log
from meshctl.worker.compat import torch as compat

_LARGE_ON_A_GPU, _LARGE_ON_A_CPU = 1 << 24, 1 << 18  # elements; each size has its own algorithm
_SMALL = 257
_FLOAT32_BYTES = 4
_PERIOD = 61  # a prime, so that a misplaced chunk shows; the sums of 180,000 ranks fit 24 bits
_TIMED_ROUNDS = 3
_COPY_SECONDS = 0.2


class RankArgs(NamedTuple):
    backend: str
    rank: int
    world: int
    gpu: int  # -1 for CPU tensors
    master: str
    port: int  # 0 for rank 0, which announces one
    timeout: float


def main(arguments: RankArgs) -> None:
    port = arguments.port or _serve_store(arguments.master)
    import torch.distributed as dist

    timeout = datetime.timedelta(seconds=arguments.timeout)
    store = dist.TCPStore(arguments.master, port, timeout=timeout)  # type: ignore[attr-defined]
    with _nccls_log() as log:
        device = _device(arguments.gpu)
        dist.init_process_group(
            arguments.backend,
            store=store,
            rank=arguments.rank,
            world_size=arguments.world,
            timeout=timeout,
        )
        large = _LARGE_ON_A_GPU if arguments.gpu >= 0 else _LARGE_ON_A_CPU
        rounds = [_reduce(size, device) for size in (_SMALL, *[large] * (1 + _TIMED_ROUNDS))]
    # Nobody leaves while another may be receiving, and rank 0, which has the store, leaves last.
    _meet(store, "reduced", arguments.world, waits=True)
    _meet(store, "left", arguments.world, waits=not arguments.rank)
    result.say(
        {
            "wrong": sum(wrong for wrong, _ in rounds),
            "bytes": _FLOAT32_BYTES * large,
            "seconds": min(seconds for _, seconds in rounds[1:]),
            "transports": nccl_log.transports("".join(log)),
        }
    )
    os._exit(0)  # a process group's destructor can wait for peers that have gone


def _serve_store(address: str) -> int:
    """The port is told before torch is imported, so that all ranks import it side by side."""
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=socket.SOMAXCONN)
    port: int = listener.getsockname()[1]
    reports.send("port", port, retry=True)
    os.environ["MASTER_ADDR"] = address
    if not compat.serve_store(listener):
        sys.exit(f"torch cannot serve a store on port {port}")
    return port


def _device(gpu: int) -> str:
    import torch

    if gpu < 0:
        return "cpu"
    torch.cuda.set_device(gpu)
    return f"cuda:{gpu}"


def _reduce(size: int, device: str) -> tuple[int, float]:
    """How many sums came out wrong, and the seconds taken. All are exact in float32."""
    import torch
    import torch.distributed as dist

    def wait() -> float:
        if device != "cpu":
            torch.cuda.synchronize()
        return time.perf_counter()

    def weight(rank: int) -> int:
        return 1 + rank % 2

    pattern = (torch.arange(size, dtype=torch.int32, device=device) % _PERIOD).float()
    tensor = pattern * weight(dist.get_rank())
    began = wait()
    dist.all_reduce(tensor)
    seconds = wait() - began
    expected = pattern * sum(map(weight, range(dist.get_world_size())))
    return int((tensor != expected).sum()), seconds


def _meet(store: Any, name: str, world: int, *, waits: bool) -> None:
    if store.add(name, 1) == world:
        store.set(f"all {name}", "")
    if waits:
        store.wait([f"all {name}"])


@contextlib.contextmanager
def _nccls_log() -> Iterator[list[str]]:
    """Its pieces so far. They go to our output as they come, since a stuck rank is killed."""
    fd, pieces, done = system.memory_file("nccl"), list[str](), threading.Event()
    path = f"/proc/self/fd/{fd}"
    os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT,NET,ENV", NCCL_DEBUG_FILE=path)

    def copy() -> None:
        with os.fdopen(os.dup(fd), errors="replace") as file:
            is_last = False
            while not is_last:
                is_last = done.wait(_COPY_SECONDS)
                new = file.read()
                pieces.append(new)
                print(new, end="", flush=True)

    copier = threading.Thread(target=copy, daemon=True)
    copier.start()
    try:
        yield pieces
    finally:
        done.set()
        copier.join()


if __name__ == "__main__":
    main(entry.parse(RankArgs, sys.argv[1:]))
