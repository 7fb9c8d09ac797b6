"""Accepting connections, so that those without the run's key are few, cheap and short-lived."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import Any, NamedTuple

from meshctl import forks
from meshctl.errors import MeshError
from meshctl.process_log import tolerate

log = logging.getLogger(__name__)

_MAX_UNPROVEN = 256
_FIRST_BYTES = 32  # a member sends at least so many unasked
_SILENT_SECONDS, _PROOF_SECONDS = 10, 20
# When all places are taken, the oldest makes way for a newcomer once it has had this long.
_SILENT_GRACE, _PROOF_GRACE = 0.1, 1
_PAUSE_SECONDS = 0.02

Prove = Callable[[socket.socket], Coroutine[Any, Any, object]]
"""Owns the socket from its call on, and raises OSError or MeshError for a stranger."""


class _Silent(NamedTuple):
    since: float
    deadline: asyncio.TimerHandle


class Doorway:
    """Until a connection has spoken, it costs only its descriptor."""

    def __init__(self, listener: socket.socket, prove: Prove) -> None:
        self._listener, self._prove = forks.withhold(listener), prove
        self._silent: dict[socket.socket, _Silent] = {}
        self._proving: dict[asyncio.Task[None], float] = {}  # since when

    async def keep(self) -> None:
        """Until it is cancelled, which closes the listener."""
        self._loop = asyncio.get_running_loop()
        self._listener.setblocking(False)
        try:
            while True:
                await self._admit_one()
        finally:
            self._loop.remove_reader(self._listener)
            self._listener.close()
            for sock in list(self._silent):
                self._turn_away(sock)

    async def _admit_one(self) -> None:
        if len(self._silent) + len(self._proving) >= _MAX_UNPROVEN:
            await self._make_room()
            return
        try:
            sock, _ = await self._loop.sock_accept(self._listener)
        except OSError as error:  # such as having no descriptor left
            log.debug("could not accept a connection: %s", error)
            await self._make_room()
            return
        forks.withhold(sock).setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _FIRST_BYTES)
        deadline = self._loop.call_later(_SILENT_SECONDS, self._turn_away, sock)
        self._silent[sock] = _Silent(self._loop.time(), deadline)
        self._loop.add_reader(sock, self._hear, sock)

    async def _make_room(self) -> None:
        await asyncio.sleep(0)  # for those that have spoken meanwhile
        now = self._loop.time()
        sock, task = next(iter(self._silent), None), next(iter(self._proving), None)
        if sock and now - self._silent[sock].since > _SILENT_GRACE:
            self._turn_away(sock)
        elif task and now - self._proving[task] > _PROOF_GRACE:
            del self._proving[task]
            task.cancel()
        else:
            await asyncio.sleep(_PAUSE_SECONDS)

    def _stop_watching(self, sock: socket.socket) -> None:
        self._silent.pop(sock).deadline.cancel()
        self._loop.remove_reader(sock)

    def _turn_away(self, sock: socket.socket) -> None:
        self._stop_watching(sock)
        sock.close()

    def _hear(self, sock: socket.socket) -> None:
        self._stop_watching(sock)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)
        task = self._loop.create_task(self._await_proof(sock))
        self._proving[task] = self._loop.time()
        task.add_done_callback(lambda _: self._proving.pop(task, None))

    async def _await_proof(self, sock: socket.socket) -> None:
        with tolerate(log, "admit a connection", OSError, MeshError, level=logging.DEBUG):
            async with asyncio.timeout(_PROOF_SECONDS):
                await self._prove(sock)
