"""Loading the workers' torch on each host, once in a check, to learn what it can do there."""

import asyncio
import math
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

from meshctl import text
from meshctl.check import backend
from meshctl.check.backend import Capabilities
from meshctl.errors import MeshError
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import IMPORT_SECONDS, Interpreter, gist


class TorchAnswers(NamedTuple):
    able: dict[str, Capabilities]
    unable: dict[str, str]  # with the reason
    seconds: float  # that the slowest took to load it


class Torches:
    """`warm` are the hosts that an earlier check has had load it."""

    def __init__(self, warm: Collection[str] = ()) -> None:
        self._warm = warm
        self._answers: dict[str, Capabilities | str] = {}
        self._seconds = 0.0

    async def of(
        self, hosts: Sequence[RemoteHost], interpreter: Interpreter, grace: float
    ) -> TorchAnswers:
        await self._ask([h for h in hosts if h.name not in self._answers], interpreter, grace)
        answers = {host.name: self._answers[host.name] for host in hosts}
        return TorchAnswers(
            {name: each for name, each in answers.items() if not isinstance(each, str)},
            {name: each for name, each in answers.items() if isinstance(each, str)},
            self._seconds,
        )

    async def _ask(self, hosts: list[RemoteHost], interpreter: Interpreter, grace: float) -> None:
        """Loading takes minutes on a slow disk, so at first there is no deadline.

        Once half the hosts have loaded it, the rest get twice the time that took, plus `grace`.
        Warm hosts set no pace for cold ones.
        """
        began, deadline = time.monotonic(), math.inf
        loaded: set[asyncio.Task[Capabilities]] = set()
        asking = {asyncio.create_task(backend.ask(host, interpreter)): host.name for host in hosts}
        waiting = set(asking)
        pacers = {task for task, name in asking.items() if name not in self._warm} or set(asking)
        try:
            while waiting and (left := deadline - time.monotonic()) > 0:
                done, waiting = await asyncio.wait(
                    waiting, timeout=min(left, IMPORT_SECONDS), return_when=asyncio.FIRST_COMPLETED
                )
                for task in done:
                    try:
                        self._answers[asking[task]] = task.result()
                    except MeshError as error:
                        self._answers[asking[task]] = f"torch does not load: {gist(error)}"
                    else:
                        loaded.add(task)
                        self._seconds = max(self._seconds, time.monotonic() - began)
                ahead, behind = len(loaded & pacers), len(waiting & pacers)
                if deadline == math.inf and ahead and ahead >= behind:
                    deadline = time.monotonic() + 2 * self._seconds + grace
        finally:
            for task in waiting:
                task.cancel()
            await asyncio.gather(*waiting, return_exceptions=True)
        waited = text.duration(time.monotonic() - began)
        for task in waiting:
            self._answers[asking[task]] = f"torch did not load within {waited}, as it did on others"
