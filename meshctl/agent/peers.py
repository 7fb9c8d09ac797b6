"""An agent's connections to some others: the voters, or the section that it collects for."""

import asyncio
import logging
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TypeVar

from meshctl import wire
from meshctl.errors import MeshError

log = logging.getLogger(__name__)

R = TypeVar("R")


class Peers:
    """`own` are this agent's handlers, since it may be one of them."""

    def __init__(self, host: str, key: Path, own: wire.Handlers) -> None:
        self._host, self._key, self._own = host, key, own
        self.addresses: Mapping[str, wire.Address] = {}
        self._connections: dict[str, wire.Connection] = {}

    async def ask_all(self, request: wire.Request[R], timeout: float) -> dict[str, R]:
        """The answers of those that give one in time."""
        names = list(self.addresses)
        answers = await asyncio.gather(*(self.ask(name, request, timeout) for name in names))
        return {name: said for name, said in zip(names, answers, strict=True) if said is not None}

    async def ask(self, name: str, request: wire.Request[R], timeout: float) -> R | None:
        connection = self._connections.pop(name, None)
        try:
            if name == self._host:
                answer: R = self._own[type(request)](request)
                return answer
            async with asyncio.timeout(timeout):
                if connection is None or connection.closed.done():
                    connection = await wire.connect(self.addresses[name], self._key, name, timeout)
                answer = await connection.send(request)
        except (MeshError, TimeoutError, KeyError) as error:
            log.warning("%s gave no answer: %s", name, str(error) or "timed out")
            if connection:  # after an outage, a new one is quicker than TCP's retransmissions
                connection.close()
            return None
        if self._connections.setdefault(name, connection) is not connection:
            connection.close()
        return answer

    def hang_up(self, but: Collection[str] = ()) -> None:
        for name in self._connections.keys() - but:
            self._connections.pop(name).close()
