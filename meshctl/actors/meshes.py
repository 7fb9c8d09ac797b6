"""Meshes of hosts, and of the processes on them."""

import asyncio
import functools
import math
import os
import secrets
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

from meshctl import future, hostlist, wire
from meshctl.actors import crew, messages
from meshctl.actors.actor import Actor, ActorMesh
from meshctl.actors.history import Step, TorchGroup
from meshctl.actors.line import Call
from meshctl.actors.replies import Callee, Replies
from meshctl.actors.shape import Mesh
from meshctl.actors.slot import Slot
from meshctl.errors import ConfigError, MeshError, SupervisionError
from meshctl.future import Future, together
from meshctl.lighthouse.rule import Settings
from meshctl.remote import lighthouse
from meshctl.remote.host import RemoteHost
from meshctl.remote.lighthouse import Lighthouse

A = TypeVar("A", bound=Actor)
P = ParamSpec("P")


class ProcMesh(Mesh[Slot]):
    """Processes. They end with `stop`, with their run, or with the process that spawned them."""

    def __repr__(self) -> str:
        hosts = hostlist.fold(slot.proc.host.name for slot in self._members)
        return f"ProcMesh({self._extent()} on {hosts})"

    def spawn(self, name: str, actor: Callable[P, A], /, *args: P.args, **kwargs: P.kwargs) -> A:
        """Construct an actor in every process, and return the mesh of them. Blocks until then.

        If that fails anywhere, it is undone everywhere.
        """
        if not (isinstance(actor, type) and issubclass(actor, Actor)):
            raise ConfigError(f"{actor!r} is not a subclass of meshctl.Actor")
        recipe = messages.dumps((actor, args, kwargs), f"{actor.__name__} or one of its arguments")
        wire.codec.check_size(len(recipe))
        attempt, ranks = secrets.token_hex(4), range(len(self))
        requests = [messages.CreateActor(name, attempt, r, self._sizes, recipe) for r in ranks]
        self._refresh()
        self._set_up(requests, requests, undo=messages.DestroyActor(name, attempt))
        return cast(A, ActorMesh(self._sizes, self._ranked, name, actor))

    def setup_torch_env(self, env: Mapping[str, str] | None = None) -> None:
        """Make these processes one torch.distributed group, with torchrun's variables and `env`.

        Each call serves a fresh store. Blocks until the variables are set.
        """
        self._refresh()
        first = self._members[0]
        port = future.start(first.ask(messages.ListenForStore())).get()
        group = TorchGroup(self._members, dict(env or {}))
        requests = group.requests([slot.proc for slot in self._members], port)
        self._set_up(requests, [group] * len(self))

    def mend(self, timeout: float | None = None) -> list[int]:
        """Start the dead processes again, on a spare if their host is gone, with their actors.

        Those on a host that `replace` has given up move too. Blocks until then, and returns their
        ranks. After a TimeoutError the mending goes on.
        """
        if self._crew is None:
            raise ConfigError("a mesh is mended by the process that spawned it, until its stop")
        return future.start(self._crew.mend(self._members)).get(timeout)

    def stop(self) -> Future[None]:
        """End the processes and all their children: SIGTERM, then SIGKILL after 5 s."""
        first, ours = self._members[0], self._crew
        if first.mends_itself and not first.on_death:
            raise ConfigError("only the process that spawned it can stop a mesh with max_restarts")

        async def stop() -> None:
            if ours and (called_off := ours.dismiss(self._members)):
                await asyncio.wait(called_off)
            await together(slot.follow() for slot in self._members if not slot.on_death)
            await crew.stop([slot.proc for slot in self._members], crew.STOP_SECONDS)

        return future.start(stop())

    @property
    def _crew(self) -> crew.Crew | None:
        return crew.of(self._members[0])

    @property
    def _ranked(self) -> list[Callee]:
        return [Callee(slot, rank) for rank, slot in enumerate(self._members)]

    def _refresh(self) -> None:
        if (ours := self._crew) and ours.spoiled:
            future.start(ours.refresh(self._members)).get()

    def _set_up(
        self,
        requests: Sequence[wire.Request[None]],
        steps: Sequence[Step],
        undo: wire.Request[None] | None = None,
    ) -> None:
        """Send each process its request, and keep its step for a successor."""
        ours, members, is_wanted = self._crew, self._ranked, True
        replies = Replies(members, len)

        def hear(member: Callee, outcome: MeshError | None) -> None:
            if ours and is_wanted and outcome is None:
                ours.history.add(member.slot, steps[member.rank])
            replies.hear(member, outcome)

        def send() -> None:
            for member, request in zip(members, requests, strict=True):
                member.slot.send(Call(request, functools.partial(hear, member)))

        def take_back() -> None:
            for slot, step in zip(self._members, steps, strict=True):
                if ours:
                    ours.history.remove(slot, step)
                if undo:
                    slot.send(Call(undo, lambda _: None))

        try:
            future.soon(send)
            replies.get()
        except BaseException:
            is_wanted = False
            future.soon(take_back)
            if ours and undo:
                ours.spoiled.update(self._members)
            raise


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
        max_restarts: int = 0,
    ) -> ProcMesh:
        """Start processes, with `per_host` as further dimensions. Blocks until all have run
        `bootstrap`. Each is bound to its GPU's NUMA node, and its output is printed here.

        One that dies is mended unasked, up to `max_restarts` times.
        """
        per_host = dict(per_host or {})
        for dimension, length in per_host.items():
            if dimension in self._sizes or not isinstance(length, int) or not 1 <= length <= 1024:
                raise ConfigError(f"per_host needs new dimensions of 1 to 1024, not {per_host}")
        if not isinstance(max_restarts, int) or max_restarts < 0:
            raise ConfigError(f"max_restarts needs a whole number from 0 up, not {max_restarts!r}")
        function = messages.dumps(bootstrap, "the bootstrap function") if bootstrap else None
        sizes, path = self._sizes | per_host, [os.fsencode(entry) for entry in sys.path]
        ours = crew.Crew(name, sizes, env or {}, max_restarts)
        try:
            slots = future.start(ours.start(self._members, math.prod(per_host.values()))).get()
        except wire.UnreachableError as error:
            raise SupervisionError(
                f"{error}; `job.state()` has the hosts as they are now"
            ) from None
        mesh = ProcMesh(sizes, slots)
        requests = [messages.Bootstrap(slot.rank, sizes, path, function) for slot in slots]
        try:
            mesh._set_up(requests, requests)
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
