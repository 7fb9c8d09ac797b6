"""Seeing to it that the run has a supervisor.

Each supervisor owns an epoch, claimed by creating `epochs/N`, and keeps rewriting that file. An
agent that stops hearing from it claims the next epoch if the file has stopped changing, or if most
other agents have stopped hearing too. An agent that is itself cut off finds neither, and waits.
"""

import asyncio
import contextlib
import math
import signal
from collections.abc import Callable
from typing import Protocol

import msgspec

from meshctl import entry, files, system, wire
from meshctl.agent.children import Children
from meshctl.errors import MeshError, SupervisionError
from meshctl.remote.protocol import HearsSupervisor, Pulse
from meshctl.store.runfolder import RunFolder

_STARTUP_SECONDS = 60  # for a new supervisor's first pulse
_MAX_CRASHES = 3
_FRONT_RANKS = 4  # only these look at the run folder often


class Duties(Protocol):
    """What the agent does when it finds itself without a supervisor."""

    def isolate(self) -> None: ...
    async def stand_down(self) -> None: ...
    def shut_down(self) -> None: ...


class Succession:
    def __init__(
        self,
        folder: RunFolder,
        host: str,
        timeout: float,
        clock: Callable[[], float],
        children: Children,
    ) -> None:
        self._folder, self._host, self._timeout = folder, host, timeout
        self._clock, self._children = clock, children
        self.epoch = 0
        self.rank = 2 * _FRONT_RANKS
        self._heard_at = -math.inf
        self._connection: wire.Connection | None = None
        self._wake = asyncio.Event()
        self._own: tuple[int, int, asyncio.Future[int]] | None = None  # epoch, pid, exit
        self._crashes = 0
        self._seen: tuple[int, Pulse | None] = (0, None)
        self._seen_at = 0.0

    def admit(self, epoch: int) -> None:
        """Refuse a request from a supervisor that has been replaced."""
        if 0 < epoch < self.epoch:
            raise SupervisionError(f"supervisor {epoch} has been replaced by {self.epoch}")
        if epoch:
            self.epoch, self._heard_at = epoch, self._clock()
            if (caller := wire.Connection.caller()) is not self._connection:
                self._connection = caller
                caller.closed.add_done_callback(lambda _: self._wake.set())

    def hears(self, within: float = 0.3) -> bool:
        connected = self._connection is not None and not self._connection.closed.done()
        return connected and self._clock() - self._heard_at < within * self._timeout

    async def outlive_own(self, seconds: float) -> None:
        """Give a supervisor on this host time to finish what it is doing."""
        if self._own and system.process_state(self._own[1]) != "T":  # a frozen one never will
            await asyncio.wait([self._own[2]], timeout=seconds)

    async def run(self, agent: Duties) -> None:
        """Keep watch, until cancelled."""
        looked_at = -math.inf
        while True:
            now = self._clock()
            if self.hears():
                self._seen = (0, None)
            elif self._wake.is_set() or self.rank < _FRONT_RANKS or now - looked_at > 2:
                looked_at = now
                self._wake.clear()
                await self._look(agent)
            self._wake.clear()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), 0.5 if self.hears() else 0.1)

    async def _look(self, agent: Duties) -> None:
        silence = self._clock() - self._heard_at
        if silence > self._timeout:
            agent.isolate()
        ended, epoch, pulse = await asyncio.to_thread(self._read)
        if ended or self._crashes >= _MAX_CRASHES:
            return agent.shut_down()
        if (epoch, pulse) != self._seen:
            self._seen, self._seen_at = (epoch, pulse), self._clock()
        if epoch == 0:
            return await self._claim(1)
        if self._own and self._own[0] == self.epoch < epoch:  # the others have lost this host
            agent.isolate()
        if pulse is None:  # NFS has yet to show it
            return None
        if self._host in pulse.lost:
            await agent.stand_down()
        stale = self._clock() - self._seen_at
        patience = self._timeout / 2 if pulse.count else _STARTUP_SECONDS
        turn = 0.5 * math.log2(1 + self.rank)
        if self._own and self._own[0] == epoch:
            if pulse.resigned:  # which it does only when this host is going
                return None
            if self._own[2].done():
                await self._claim(epoch + 1)
            elif stale > 2 * patience:
                system.signal_group(self._own[1], signal.SIGKILL)
        elif stale > (0 if pulse.resigned else patience) + turn:
            await self._claim(epoch + 1, pulse.host, stale)
        elif (
            epoch == self.epoch
            and self._host not in pulse.lost
            and not self.hears(0.5)
            and silence > self._timeout / 10 + turn
            and await self._others_agree(pulse)
        ):
            await self._claim(epoch + 1, pulse.host, self._clock() - self._heard_at)
        return None

    def _read(self) -> tuple[bool, int, Pulse | None]:
        ended = self._folder.ended.exists() or not self._folder.path.exists()
        epoch = self._folder.newest_epoch()
        found = files.read_text(self._folder.epochs / str(epoch))
        return ended, epoch, msgspec.json.decode(found, type=Pulse) if found else None

    async def _others_agree(self, pulse: Pulse) -> bool:
        async def also_deaf(name: str, address: wire.Address) -> bool:
            try:
                peer = await wire.connect(address, self._folder.key, name, self._timeout / 10)
                with contextlib.closing(peer):
                    return not await peer.call(HearsSupervisor(), self._timeout / 10)
            except MeshError:
                return False

        others = {name: at for name, at in pulse.witnesses.items() if name != self._host}
        votes = await asyncio.gather(*(also_deaf(*witness) for witness in others.items()))
        return any(votes) and 2 * (1 + sum(votes)) > 1 + len(votes)

    async def _claim(self, epoch: int, silent_host: str = "", silence: float = 0) -> None:
        path, first = self._folder.epochs / str(epoch), msgspec.json.encode(Pulse(self._host))
        try:
            if not await asyncio.to_thread(files.create, path, first):
                return
        except OSError:  # the disk is full; try again at the next look
            return
        if self._own and not self._own[2].done():
            system.signal_group(self._own[1], signal.SIGKILL)
        arguments = str(epoch), silent_host, str(silence)
        pid, ended = self._children.start(entry.command("meshctl.supervisor.main", [*arguments]))
        self._own = epoch, pid, ended
        ended.add_done_callback(self._own_ended)

    def _own_ended(self, ended: asyncio.Future[int]) -> None:
        self._crashes = self._crashes + 1 if ended.result() > 0 else 0
        if self._crashes >= _MAX_CRASHES:  # a bug, which every successor would meet too
            with contextlib.suppress(OSError):
                self._folder.ended.touch()
        self._wake.set()
