"""Meshes of hosts, and of the processes on them."""

import asyncio
import math
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from meshctl import future, protocol, system, wire
from meshctl.allocators import hostlist
from meshctl.errors import ConfigError, MeshError
from meshctl.future import Future, all_of
from meshctl.mesh import calls, logs, torch_env
from meshctl.mesh.actors import Actor, ActorMesh
from meshctl.mesh.host import Host, Proc
from meshctl.mesh.shape import Mesh, Point
from meshctl.protocol import ProcSpec

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

_STOP_SECONDS = 5


class ProcMesh(Mesh[Proc]):
    """Processes. They end with `stop`, with their run, or with the process that spawned them."""

    def __repr__(self) -> str:
        hosts = hostlist.fold(proc.host.name for proc in self._members)
        return f"ProcMesh({self._extent()} on {hosts})"

    def spawn(self, name: str, actor: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Construct an actor in every process, and return the mesh of them. Blocks until then."""
        if not (isinstance(actor, type) and issubclass(actor, Actor)):
            raise ConfigError(f"{actor!r} is not a subclass of meshctl.Actor")
        recipe = calls.dumps((actor, args, kwargs), f"{actor.__name__} or one of its arguments")
        self._ask_each(lambda rank: calls.CreateActor(name, rank, self._sizes, recipe))
        return cast(A, ActorMesh(self._sizes, self._members, name, actor))

    def setup_torch_env(self, env: Mapping[str, str] | None = None) -> None:
        """Make these processes one torch.distributed group, with torchrun's variables and `env`.

        Each call serves a fresh store. Blocks until the variables are set.
        """
        first = self._members[0]
        port = future.start(calls.send(first, calls.ListenForStore())).get()
        per_host = Counter(proc.host.name for proc in self._members)
        ranks = torch_env.rank_variables(list(per_host.values()), first.host.address.ip, port)
        for variables, proc in zip(ranks, self._members, strict=True):
            variables["LOCAL_RANK"] = str(proc.local_rank)  # a slice keeps its own GPUs
        self._ask_each(lambda rank: calls.JoinGroup({**ranks[rank], **(env or {})}))

    def stop(self) -> Future[None]:
        """End the processes and all their children: SIGTERM, then SIGKILL after 5 s."""

        async def stop() -> None:
            await stop_procs(self._members, _STOP_SECONDS)
            for proc in self._members:
                await asyncio.to_thread(logs.remote_output.finish, proc.host.folder.path, proc.key)

        return future.start(stop())

    def _ask_each(self, request: Callable[[int], wire.Request[None]]) -> None:
        sends = (calls.send(proc, request(rank)) for rank, proc in enumerate(self._members))
        future.start(all_of(sends)).get()


class Lighthouse:
    """A running torchft lighthouse. Give workers `address` as TORCHFT_LIGHTHOUSE."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self.address = f"http://{wire.Address(proc.host.address.ip, proc.port)}"

    def stop(self) -> Future[None]:
        return future.start(stop_procs([self._proc], 0))

    def __repr__(self) -> str:
        return f"Lighthouse({self.address})"


class HostMesh(Mesh[Host]):
    """Hosts that passed the fabric check."""

    @property
    def names(self) -> list[str]:
        """The hosts' names, in rank order."""
        return [host.name for host in self._members]

    def __repr__(self) -> str:
        return f"HostMesh({self._extent()}: {hostlist.fold(self.names)})"

    def spawn_procs(
        self,
        per_host: Mapping[str, int] | None = None,
        bootstrap: Callable[[], object] | None = None,
        *,
        env: Mapping[str, str] | None = None,
        name: str = "proc",
    ) -> ProcMesh:
        """Start processes, with `per_host` as further dimensions. Blocks until all have run
        `bootstrap`. Each is bound to its GPU's NUMA node, and its output is printed here.
        """
        per_host = dict(per_host or {})
        for dimension, length in per_host.items():
            if dimension in self._sizes or not isinstance(length, int) or not 1 <= length <= 1024:
                raise ConfigError(f"per_host needs new dimensions of 1 to 1024, not {per_host}")
        function = calls.dumps(bootstrap, "the bootstrap function") if bootstrap else None
        sizes, batch = self._sizes | per_host, secrets.token_hex(4)
        extra = {"PYTHONUNBUFFERED": "1", **{key: str(v) for key, v in (env or {}).items()}}
        command = system.python_module("meshctl.mesh.actor_process")

        def spec(rank: int) -> ProcSpec:
            key = f"{batch}.{rank}."
            return ProcSpec(key, command, f"proc.{key}log", str(Path.cwd()), extra, key, tied=True)

        counts = [math.prod(per_host.values())] * len(self._members)
        procs = future.start(start_procs(self, counts, spec)).get()
        mesh = ProcMesh(sizes, procs._members)
        for rank, proc in enumerate(mesh._members):
            label = " ".join([name, *(f"{d}={at}" for d, at in Point(rank, sizes).items())])
            folder = proc.host.folder
            logs.remote_output.watch(folder.path, proc.key, folder.logs / spec(rank).log, label)
        try:
            mesh._ask_each(lambda rank: calls.Bootstrap(rank, sizes, sys.path, function))
        except BaseException:
            mesh.stop().get()
            raise
        return mesh

    def start_lighthouse(
        self, *, min_replicas: int = 1, heartbeat_timeout: float = 1, join_timeout: float = 60
    ) -> Lighthouse:
        """Start torchft's lighthouse on the first host. Timeouts are in seconds."""
        settings = min_replicas, heartbeat_timeout, join_timeout
        key = f"lighthouse.{secrets.token_hex(4)}"
        return Lighthouse(future.start(start_lighthouse(self._members[0], key, *settings)).get())

    def to_monarch(self) -> Any:
        """Start Monarch's workers on these hosts, and return its HostMesh.

        Needs the `monarch` extra. Monarch's connections are not authenticated: anyone who can
        reach the hosts can run code as you.
        """
        from meshctl.mesh import monarch

        return monarch.attach(self._members)


async def start_procs(
    hosts: HostMesh, counts: Sequence[int], spec_for: Callable[[int], ProcSpec]
) -> ProcMesh:
    """Start `counts[i]` processes on host i, or none at all. `spec_for` is given each rank."""
    places = [
        (host, local) for host, n in zip(hosts._members, counts, strict=True) for local in range(n)
    ]
    specs = [spec_for(rank) for rank in range(len(places))]
    procs = [Proc(host, spec.key, local) for (host, local), spec in zip(places, specs, strict=True)]
    try:
        await all_of(proc.start(spec) for proc, spec in zip(procs, specs, strict=True))
    except MeshError:
        await stop_procs(procs, 0)
        raise
    return ProcMesh({"rank": len(procs)}, procs)


async def stop_procs(procs: Sequence[Proc], grace: float) -> None:
    keys: dict[Host, list[str]] = {}
    for proc in procs:
        keys.setdefault(proc.host, []).append(proc.key)
    await all_of(host.stop(prefixes, grace) for host, prefixes in keys.items())


async def start_lighthouse(
    host: Host,
    key: str,
    min_replicas: int,
    heartbeat: float,
    join: float,
    used_ids: int = 0,
    expected: int = 0,
) -> Proc:
    """`used_ids` are the quorum ids to skip, and `expected` the replicas to start together."""
    settings = map(str, (host.address.ip, min_replicas, heartbeat, join, used_ids, expected))
    command = system.python_module("meshctl.worker.lighthouse", *settings)
    log, quiet = f"lighthouse.{host.name}.log", {"RUST_LOG": "warn"}
    proc = Proc(host, key)
    await proc.start(ProcSpec(key, command, log, "/", quiet, tied=not host.epoch))
    state = await host.call(protocol.Wait(key, for_port=True), 120)
    if not state.port:
        await host.stop([key], 0)
        raise MeshError(f"the lighthouse could not start on {host.name}: {state.tail.strip()}")
    proc.port = state.port
    return proc
