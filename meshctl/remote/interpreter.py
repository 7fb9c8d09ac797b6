"""Running our small programs on a host as its workers would run: same Python, same settings."""

import logging
import re
import secrets
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import TypeVar

import msgspec

from meshctl import entry, system
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost
from meshctl.worker import result

log = logging.getLogger(__name__)
T = TypeVar("T")

IMPORT_SECONDS = 900  # torch, from a slow file system, on a busy host
_STOP_SECONDS = 5
_EXCEPTION = re.compile(r"[\w.]+(Error|Exception): ")
_MAX_GIST = 300


class ProgramError(MeshError):
    """It did not start, or ended with no result. The message is the end of its output."""


@dataclass(frozen=True)
class Interpreter:
    python: str  # empty for ours
    cwd: str
    env: Callable[[RemoteHost], dict[str, str]]
    warm_up: Callable[[RemoteHost], Coroutine[None, None, bool]]  # true if it may fork workers
    procs: Callable[[RemoteHost], int] = lambda host: len(host.gpus) or 1  # how many workers

    def cold(self) -> "Interpreter":
        async def stay_cold(_: RemoteHost) -> bool:
            return False

        return replace(self, warm_up=stay_cold)

    @staticmethod
    def name(host: RemoteHost, module: str, local_rank: int = 0) -> Proc:
        """A process that can be dismissed, however far its start has come."""
        program = module.rpartition(".")[2].replace("_", "-")
        return Proc(host, f"{program}.{secrets.token_hex(4)}", local_rank)

    async def start(
        self,
        proc: Proc,
        module: str,
        arguments: Iterable[object] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        """Start a module of `meshctl.worker`. Its output goes to a log of its name."""
        host, words = proc.host, [str(word) for word in arguments]
        spec = protocol.ProcSpec(
            proc.key,
            entry.command(module, words, self.python),
            host.folder.log(proc.key.partition(".")[0], host.name).name,
            self.cwd,
            {**(env or {}), **self.env(host)},
            warm_args=["-m", module, *words] if await self.warm_up(host) else None,
            tied=True,
            is_users=True,
        )
        try:
            await proc.start(spec)
        except SupervisionError:
            raise
        except MeshError as error:
            raise ProgramError(str(error)) from None

    async def run(
        self,
        host: RemoteHost,
        module: str,
        kind: type[T],
        timeout: float,
        arguments: Iterable[object] = (),
        local_rank: int = 0,
    ) -> T:
        """Raises ProgramError, or SupervisionError if no answer has come within `timeout`."""
        proc = self.name(host, module, local_rank)
        try:
            await self.start(proc, module, arguments)
            return result_of(await host.call(protocol.Wait(proc.key), timeout), kind)
        finally:
            await dismiss(proc)


def result_of(ended: protocol.ProcState, kind: type[T]) -> T:
    _, found, rest = ended.tail.rpartition(result.PREFIX)
    if not found:
        said = ended.error.strip() or ended.tail.strip()
        raise ProgramError(said or f"it {system.describe_exit(ended.exit_code or 0)}")
    return msgspec.json.decode(rest.partition("\n")[0], type=kind)


def gist(error: MeshError) -> str:
    """One line of a program's last words: its exception if it raised one, and else the last."""
    lines = str(error).strip().splitlines() or [""]
    raised = [line for line in lines if _EXCEPTION.match(line)]
    return (raised or lines)[-1].strip()[:_MAX_GIST]


async def dismiss(proc: Proc) -> None:
    """Without waiting for long, as a process that is stuck in a driver cannot be killed."""
    with tolerate(log, f"stop {proc.key} on {proc.host.name}", MeshError):
        await proc.host.call(protocol.Stop([proc.key], 0, proc.host.epoch), _STOP_SECONDS)
