"""The workers' Python: which it is, and the fork servers that make it quick to start."""

import asyncio
import importlib.util
import logging
import os
from pathlib import Path

from meshctl import future
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import IMPORT_SECONDS, Interpreter
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.member import Member
from meshctl.supervisor.workload import command, environment
from meshctl.supervisor.workload.command import Command

log = logging.getLogger(__name__)
_READ_SECONDS = 0.5


class WorkersPython:
    """A run with no trainer has one too, for its checks."""

    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats
        self.usual = self.path = command.users_python(context.plan)  # empty for ours
        self.we_have_torch = importlib.util.find_spec("torch") is not None
        self.uses_torch = False
        self._can_warm = False
        if trainer := context.config.trainer:
            parsed = Command.parse(trainer.command, self.usual)
            self.path = parsed.python if parsed.script else self.usual
            if os.sep in self.path:  # our helpers start in other folders too
                self.path = str(Path(trainer.workdir, self.path))
            self._can_warm = command.can_start_warm(trainer, parsed)

    @property
    def is_warm(self) -> bool:
        return self._can_warm and self.uses_torch

    def interpreter(self) -> Interpreter:
        workdir = self._context.plan.workdir
        return Interpreter(self.path, workdir, self._shared, self.warm_up, self.procs)

    def procs(self, host: RemoteHost) -> int:
        return self._context.config.mesh.procs_per_host or len(host.gpus) or 1

    async def read_script(self) -> None:
        """If its disk is stalled, the workers will tell whether it uses torch."""
        trainer = self._context.config.trainer
        assert trainer
        with tolerate(log, "read the script", TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                self.uses_torch = await future.in_thread(command.mentions_torch, trainer)

    def saw_torch(self) -> None:
        """The script uses torch after all, so make its restarts fast."""
        if not self.uses_torch:
            self.uses_torch = True
            for member in self._heartbeats.members.values():
                self.warm_up_soon(member)

    def warm_up_soon(self, member: Member) -> None:
        async def warm_up() -> None:
            await self.warm_up(member.host)

        if self.is_warm:
            member.tasks.append(self._context.spawn(warm_up()))

    async def warm_up(self, host: RemoteHost) -> bool:
        """Whether to ask for warm starts. A host whose fork server fails starts them cold."""
        if not self.is_warm:
            return False
        modules = ["torch", "torchft", "torch._dynamo"]
        # Without replicas, the first start should not wait for what only a restart gains from.
        now = len(modules) if self._context.config.lighthouse else 1
        request = protocol.Warm(
            self._shared(host), self._context.plan.workdir, modules[:now], modules[now:], self.path
        )
        with tolerate(log, f"warm {host.name} up", MeshError):
            await host.call(request, IMPORT_SECONDS)
        return True

    def _shared(self, host: RemoteHost) -> dict[str, str]:
        return environment.of_a_host(self._context, self.procs(host))
