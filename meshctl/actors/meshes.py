"""Meshes of hosts, and of the processes on them."""

import asyncio
import math
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ParamSpec, TypeVar, cast

from meshctl import future, hostlist, wire
from meshctl.actors import calls, remote_output
from meshctl.actors.actor import Actor, ActorMesh
from meshctl.actors.shape import Mesh, Point
from meshctl.errors import ConfigError
from meshctl.future import Future, together
from meshctl.lighthouse.rule import Settings
from meshctl.remote import lighthouse, torch_env
from meshctl.remote.host import Proc, RemoteHost, start_procs, stop_procs
from meshctl.remote.lighthouse import Lighthouse
from meshctl.remote.protocol import ProcSpec

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")

_STOP_SECONDS = 5
_ACTOR_MODULE = "meshctl.actors.server"
# With this very meshctl, even where the agent's PYTHONPATH leads to that of an earlier release.
_COLD_START = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import meshctl; "
    f"del sys.path[0]; from {_ACTOR_MODULE} import main; main()"
)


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
        for own, proc in zip(ranks, self._members, strict=True):
            own["LOCAL_RANK"] = str(proc.local_rank)  # a slice keeps its own GPUs
        self._ask_each(lambda rank: calls.JoinGroup({**ranks[rank], **(env or {})}))

    def stop(self) -> Future[None]:
        """End the processes and all their children: SIGTERM, then SIGKILL after 5 s."""

        async def stop() -> None:
            await stop_procs(self._members, _STOP_SECONDS)
            for proc in self._members:
                await asyncio.to_thread(remote_output.finish, proc.host.folder.path, proc.key)

        return future.start(stop())

    def _ask_each(self, request: Callable[[int], wire.Request[None]]) -> None:
        sends = (calls.send(proc, request(rank)) for rank, proc in enumerate(self._members))
        future.start(together(sends)).get()


class HostMesh(Mesh[RemoteHost]):
    """Hosts that passed the check."""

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
        command, cwd = [sys.executable, "-Pc", _COLD_START], str(Path.cwd())
        forked = None if env else _ACTOR_MODULE  # some variables act only when Python starts

        folder = self._members[0].folder

        def spec(rank: int) -> ProcSpec:
            key = f"{batch}.{rank}."
            log = folder.actor_log(key).name
            return ProcSpec(
                key, command, log, cwd, extra, listener=key, fork_module=forked, tied=True
            )

        counts = [math.prod(per_host.values())] * len(self._members)
        procs = future.start(start_procs(self._members, counts, spec)).get()
        mesh = ProcMesh(sizes, procs)
        for rank, proc in enumerate(procs):
            label = " ".join([name, *(f"{d}={at}" for d, at in Point(rank, sizes).items())])
            remote_output.watch(folder.path, proc.key, folder.actor_log(proc.key), label)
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
        settings = Settings(min_replicas, heartbeat_timeout, join_timeout)
        key = f"lighthouse.{secrets.token_hex(4)}"
        return Lighthouse(future.start(lighthouse.start(self._members[0], key, settings)).get())

    def to_monarch(self) -> Any:
        """Start Monarch's workers on these hosts, and return its HostMesh.

        Needs the `monarch` extra. Monarch's connections are not authenticated: anyone who can
        reach the hosts can run code as you.
        """
        from meshctl.actors import monarch

        return monarch.attach(self._members)
