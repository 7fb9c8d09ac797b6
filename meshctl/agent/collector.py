"""Polling a section of a large run's agents on the supervisor's behalf."""

import asyncio
import time
from pathlib import Path

from meshctl import wire
from meshctl.agent.peers import Peers
from meshctl.remote.protocol import HostState, PollSection, RelayedPoll
from meshctl.remote.witnesses import OVERDUE


class Collector:
    def __init__(self, host: str, key: Path, timeout: float, own: wire.Handlers) -> None:
        self._peers, self._timeout = Peers(host, key, own), timeout
        self._asking: dict[str, asyncio.Task[tuple[HostState | None, float]]] = {}

    async def poll(self, request: PollSection) -> dict[str, tuple[HostState, float]]:
        """A host that is slow to answer is not asked again meanwhile, and its answer is dropped."""
        self._peers.addresses = {name: address for name, (address, _) in request.hosts.items()}
        self._peers.hang_up(but=request.hosts)
        self._asking = {name: task for name, task in self._asking.items() if not task.done()}
        asked = {
            name: asyncio.create_task(self._ask(name, RelayedPoll(request.epoch, in_touch_at)))
            for name, (_, in_touch_at) in request.hosts.items()
            if name not in self._asking
        }
        self._asking |= asked
        if asked:
            await asyncio.wait(asked.values(), timeout=request.patience)
        answers = {name: task.result() for name, task in asked.items() if task.done()}
        now = time.monotonic()
        return {name: (state, now - at) for name, (state, at) in answers.items() if state}

    async def _ask(self, name: str, poll: RelayedPoll) -> tuple[HostState | None, float]:
        return await self._peers.ask(name, poll, OVERDUE * self._timeout), time.monotonic()
