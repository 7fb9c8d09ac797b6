"""What meshctl relies on in torch beyond its stable API. Importing this does not import torch."""

import contextlib
import functools
import inspect
import multiprocessing
import os
import socket
import sys
from collections.abc import Callable
from typing import Any

from meshctl.worker import place, reports, watcher
from meshctl.worker.compat.patch import TORCH, Patch, expect

STORE_SOCKET = Patch(
    TORCH,
    "store socket",
    loss="the group's store listens on every interface, and ranks that came early must reconnect",
)
STORE = Patch(
    TORCH,
    "store",
    loss="the group has no store until rank 0 calls init_process_group",
    workaround="call init_process_group first of all",
)
RENDEZVOUS = Patch(
    TORCH,
    "rendezvous",
    loss="a script that sets its own MASTER_ADDR or MASTER_PORT finds no store",
    workaround="leave those variables as they are",
)
RESEED = Patch(
    TORCH,
    "reseed",
    loss="the workers on a host draw the same random numbers",
    workaround="seed torch in the script or set trainer.warm_start to false",
)
BACKEND_DEVICES = Patch(
    TORCH,
    "backend devices",
    loss="the backend is chosen from meshctl's own list of the devices that each one takes",
)
ABORT = Patch(TORCH, "abort process groups", loss="`meshctl inject abort` may have no effect")

_USE_OUR_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_SPAWNS_ITS_OWN = (
    "each worker spawns a world of its own, so the training runs once for each; "
    "set mesh.procs_per_host to 1, or have the script take RANK and WORLD_SIZE"
)
_USUAL_DEVICES = {"gloo": ["cpu", "cuda"], "nccl": ["cuda"], "ucc": ["cpu", "cuda"]}
_UNUSED_TAG = 0x6D657368  # of a message that no rank sends

_store: object = None  # it serves for as long as something refers to it


def serve_store(listener: socket.socket) -> bool:
    """Serve a replica group's TCPStore on a socket where early clients are already waiting.

    Takes over `listener`, and returns whether a store now serves its port.
    """
    port = listener.getsockname()[1]
    with STORE_SOCKET.guard():
        _start_store(port, master_listen_fd=listener.fileno())
        listener.detach()
        return True
    with contextlib.suppress(OSError):  # torch may have closed it before it failed
        listener.close()
    with STORE.guard():
        _start_store(port)
        return True
    os.environ[_USE_OUR_STORE] = "False"  # makes init_process_group serve one
    return False


def _start_store(port: int, **options: Any) -> None:
    global _store
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    address = os.environ["MASTER_ADDR"]
    _store = TCPStore(address, port, is_master=True, wait_for_workers=False, **options)


def patch_rendezvous(rendezvous: Any) -> None:
    """torch takes any address for its launcher's store, and waits there in vain.

    So the replica's world meets at our store, whatever address a script or a wrapper has set, and
    any other world serves its own.
    """
    own = place.own()
    if not own or os.environ.get(_USE_OUR_STORE) != "True":
        return
    with RENDEZVOUS.guard():
        original = rendezvous._create_c10d_store
        names = list(inspect.signature(original).parameters)[:4]
        expect(names == ["hostname", "port", "rank", "world_size"], f"it takes {names}")

        @functools.wraps(original)
        def create(
            hostname: str, port: int, rank: int, world_size: int, *more: Any, **named: Any
        ) -> Any:
            watcher.start()
            if os.environ.get(_USE_OUR_STORE) != "True" or _has_own_launcher(own):
                return original(hostname, port, rank, world_size, *more, **named)
            is_spawned = multiprocessing.parent_process() is not None and port != own.port
            if is_spawned and own.world > 1 and world_size > 1 and place.own():
                reports.warn(_SPAWNS_ITS_OWN)
            if (rank, world_size) == (own.rank, own.world) and not is_spawned:
                place.withhold_from_children()
                store = original(own.address, own.port, rank, world_size, *more, **named)
                return _with_fresh_keys(store, rank)
            os.environ[_USE_OUR_STORE] = str(port == own.port)
            try:
                return original(hostname, port, rank, world_size, *more, **named)
            finally:
                os.environ[_USE_OUR_STORE] = "True"

        rendezvous._create_c10d_store = create


def _has_own_launcher(own: place.Place) -> bool:
    """A torchrun that was let run has a store, and gives its workers its own id."""
    return os.environ.get("TORCHELASTIC_RUN_ID", own.run) != own.run


def _with_fresh_keys(store: Any, rank: int) -> Any:
    """A world that follows another, as in a wrapper with two scripts, must not read its keys."""
    from torch.distributed import PrefixStore  # type: ignore[attr-defined]

    number = store.add(f"meshctl/worlds/{rank}", 1)
    return store if number == 1 else PrefixStore(f"world{number}", store)


def reseed() -> None:
    """Give a forked process random numbers of its own, if torch was imported before the fork."""
    torch = sys.modules.get("torch")
    if torch is None:
        return
    with RESEED.guard():
        inherited = torch.initial_seed()
        # Not torch.seed(), which also fixes the seed of each GPU's generator.
        torch.default_generator.seed()
        expect(torch.initial_seed() != inherited, "seeding default_generator changes nothing")


def read_later(tensor: Any) -> Callable[[], float | None]:
    """A function that gives the tensor's one number, or None while its GPU has yet to get there."""
    torch = sys.modules["torch"]
    if tensor.numel() != 1:
        raise ValueError("it is not a single number")
    local = getattr(tensor, "to_local", tensor.detach)().detach()  # this rank's part of a DTensor
    if local.is_cpu:
        number = float(local)
        return lambda: number
    copy, passed = local.to("cpu", non_blocking=True), torch.Event(local.device)
    passed.record(torch.accelerator.current_stream(local.device))
    return lambda: float(copy) if passed.query() else None


def has_compiled() -> bool:
    """Whether the script has run anything under torch.compile."""
    return bool(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COUNTER", 0))


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keep torch.compile from tracing our code. That costs each call some microseconds."""
    return sys.modules["torch"]._disable_dynamo(function)  # type: ignore[no-any-return]


def backend_devices(backend: str) -> list[str]:
    """The kinds of device whose tensors gloo, nccl or ucc takes."""
    with BACKEND_DEVICES.guard():
        import torch.distributed as dist

        return list(dist.Backend.backend_capability[backend])
    return _USUAL_DEVICES[backend]


def abort_process_groups() -> bool:
    """Make every later collective of torch.distributed fail. False if it has no process group."""
    dist = sys.modules.get("torch.distributed")
    if dist is None:
        return False
    with ABORT.guard():
        if not (dist.is_available() and dist.is_initialized()):
            return False
        c10d = dist.distributed_c10d
        for group in list(c10d._world.pg_map):
            if "cpu:gloo" in dist.get_backend_config(group) and group.size() > 1:
                _close_gloo_connections(group)
        c10d._abort_process_group()
    return True


def _close_gloo_connections(group: Any) -> None:
    """gloo's abort() does nothing, so whoever holds the group, as DDP does, would train on.

    gloo does close all of a group's connections when a receive times out. It has a set of them for
    each network interface, and picks the set by the message's tag.
    """
    from datetime import timedelta

    import torch

    peer = (group.rank() + 1) % group.size()
    interfaces = os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")
    for tag in range(_UNUSED_TAG, _UNUSED_TAG + len(interfaces)):
        with contextlib.suppress(RuntimeError):  # the timeout
            group.recv([torch.empty(1, device="cpu")], peer, tag).wait(timedelta(milliseconds=1))
