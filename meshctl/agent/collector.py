"""Polling a section of a large run's agents on the supervisor's behalf."""

import asyncio
import time
from pathlib import Path

from msgspec.structs import replace

from meshctl import wire
from meshctl.agent.peers import Peers
from meshctl.remote.protocol import Collected, HostState, PollSection, RelayedPoll
from meshctl.remote.witnesses import OVERDUE


class Collector:
    def __init__(self, host: str, key: Path, timeout: float, own: wire.Handlers) -> None:
        self._peers, self._timeout = Peers(host, key, own), timeout
        self._asking: dict[str, asyncio.Task[tuple[HostState | None, float]]] = {}
        self._told: dict[str, tuple[int, HostState]] = {}  # to which supervisor, and what

    async def poll(self, request: PollSection) -> dict[str, Collected]:
        """A host that is slow to answer is not asked again meanwhile, and its answer is dropped."""
        known = request.hosts.keys() - request.new
        kept = {name: address for name, address in self._peers.addresses.items() if name in known}
        self._peers.addresses = kept | request.new
        self._told = {name: told for name, told in self._told.items() if name in known}
        self._peers.hang_up(but=request.hosts)
        self._asking = {name: task for name, task in self._asking.items() if not task.done()}
        asked = {
            name: asyncio.create_task(self._ask(name, RelayedPoll(request.epoch, in_touch_at)))
            for name, in_touch_at in request.hosts.items()
            if name not in self._asking
        }
        self._asking |= asked
        if asked:
            await asyncio.wait(asked.values(), timeout=request.patience)
        answers = {name: task.result() for name, task in asked.items() if task.done()}
        now = time.monotonic()
        return {
            name: Collected(state.clock, now - at, self._if_changed(request.epoch, name, state))
            for name, (state, at) in answers.items()
            if state
        }

    async def _ask(self, name: str, poll: RelayedPoll) -> tuple[HostState | None, float]:
        return await self._peers.ask(name, poll, OVERDUE * self._timeout), time.monotonic()

    def _if_changed(self, epoch: int, name: str, state: HostState) -> HostState | None:
        last = self._told.get(name)
        self._told[name] = epoch, replace(state, clock=None)
        return state if self._told[name] != last else None
