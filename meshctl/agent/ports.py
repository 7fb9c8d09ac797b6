"""An agent's watch on the RDMA ports that its workers use."""

import asyncio
from collections import deque
from collections.abc import Callable

from meshctl import future
from meshctl.rdma.host.watch import PortWatch

_WATCH_SECONDS = 5  # between two looks
_MAX_CHANGES = 32


class Ports:
    def __init__(self, clock: Callable[[], float], changed: Callable[[], None]) -> None:
        self._clock, self._changed = clock, changed
        self._watched: list[str] = []
        self._ports, self._is_due = PortWatch(), asyncio.Event()
        self.changes: deque[tuple[int, str, str]] = deque(maxlen=_MAX_CHANGES)

    def choose(self, ports: list[str]) -> None:
        if ports != self._watched:
            self._watched = ports
            self.look_soon()

    def look_soon(self) -> None:
        self._is_due.set()

    async def watch(self) -> None:
        await future.pause(_WATCH_SECONDS, unless=self._is_due)
        if self._watched:
            changes = self._ports.changes(self._watched, self._clock())
            for device, message in await asyncio.to_thread(list, changes):
                number = self.changes[-1][0] + 1 if self.changes else 1
                self.changes.append((number, device, message))
                self._changed()
        self._is_due.clear()
