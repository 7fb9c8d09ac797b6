"""The workers' Python: which it is, and the fork servers that make it quick to start."""

import asyncio
import importlib.util
import logging

from msgspec.structs import replace

from meshctl import future
from meshctl.config.spec import TrainerConfig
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
        self.usual = command.users_python(context.plan)  # empty for ours
        self.we_have_torch = importlib.util.find_spec("torch") is not None
        self.uses_torch = False

    @property
    def _trainer(self) -> TrainerConfig | None:
        """With the command of the latest update."""
        if not (trainer := self._context.config.trainer):
            return None
        updated = self._context.state.updates.target.command
        return replace(trainer, command=updated or trainer.command)

    @property
    def path(self) -> str:
        if not (trainer := self._trainer):
            return self.usual
        return command.interpreter(trainer, Command.parse(trainer.command, self.usual), self.usual)

    @property
    def is_warm(self) -> bool:
        if not (self.uses_torch and (trainer := self._trainer)):
            return False
        return command.can_start_warm(trainer, Command.parse(trainer.command, self.usual))

    def interpreter(self) -> Interpreter:
        workdir = self._context.plan.workdir
        return Interpreter(self.path, workdir, self._shared, self.warm_up, self.procs)

    def procs(self, host: RemoteHost) -> int:
        return self._context.config.mesh.procs_per_host or len(host.gpus) or 1

    async def read_script(self) -> None:
        """If its disk is stalled, the workers will tell whether it uses torch."""
        trainer = self._trainer
        assert trainer
        with tolerate(log, "read the script", TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                if await future.in_thread(command.mentions_torch, trainer):
                    self.saw_torch()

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
        # Nothing waits for the hosts of the next allocation.
        has_time = self._context.config.lighthouse or self._context.state.expiring_jobs
        at_once = len(modules) if has_time else 1
        request = protocol.Warm(
            self._shared(host),
            self._context.plan.workdir,
            modules[:at_once],
            modules[at_once:],
            self.path,
        )
        with tolerate(log, f"warm {host.name} up", MeshError):
            await host.call(request, IMPORT_SECONDS)
        return True

    def _shared(self, host: RemoteHost) -> dict[str, str]:
        return environment.of_a_host(self._context, self.procs(host))
