"""An agent's part in the election: it gathers what `election` decides on, and acts on that."""

import asyncio
import contextlib
import logging
import math
import signal
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

from meshctl import entry, future, system, wire
from meshctl.agent import election
from meshctl.agent.children import Children
from meshctl.agent.election import Claim, ElectionView, OwnSupervisor
from meshctl.agent.output import OutputPipe
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote.arguments import SupervisorArgs
from meshctl.remote.protocol import HearsSupervisor
from meshctl.store import epochs
from meshctl.store.epochs import EpochFile
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_SUPERVISOR = "meshctl.supervisor"
_FRONT_PLACES = 4  # only these read the run folder at every tick
_TICK_SECONDS = 0.1
_BACK_TICK_SECONDS = 2  # for all other places
_CALM_TICK_SECONDS = 0.5  # while there is a supervisor
_WITNESS_SHARE = 0.1  # of host_timeout, for a witness to answer


class Fences(Protocol):
    """What the agent can be told to do when it has no supervisor."""

    def isolate(self) -> None: ...
    async def stop_workers(self) -> None: ...
    def shut_down(self, why: str) -> None: ...


@dataclass
class _Started:
    epoch: int
    pid: int
    exit: asyncio.Future[int]
    output: OutputPipe


class Candidate:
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
        self.place = 2 * _FRONT_PLACES  # until a supervisor assigns one
        self._epoch = 0
        self._heard_at = -math.inf
        self._connection: wire.Connection | None = None
        self._wake = asyncio.Event()
        self._own: _Started | None = None
        self._crashes = 0
        self._last_read: tuple[int, EpochFile | None] | None = None
        self._changed_at = 0.0

    def admit(self, epoch: int) -> None:
        """Note a request from a supervisor, or refuse it if that one has been replaced."""
        if not epoch:
            return
        if epoch < self._epoch:
            raise SupervisionError(f"supervisor {epoch} has been replaced by {self._epoch}")
        self._epoch, self._heard_at = epoch, self._clock()
        caller = wire.Connection.caller()
        if caller is not self._connection:
            log.info("supervisor %d has connected", epoch)
            self._connection = caller
            caller.closed.add_done_callback(lambda _: self._wake.set())

    def hears_supervisor(self) -> bool:
        silence = self._clock() - self._heard_at
        return self._is_connected() and silence < election.HEARING * self._timeout

    async def wait_for_own(self, seconds: float) -> None:
        """Give a supervisor on this host time to finish what it is doing."""
        if self._own and not system.is_stopped(self._own.pid):  # a frozen one never will
            await asyncio.wait([self._own.exit], timeout=seconds)
            await self._own.output.drain()

    async def run(self, agent: Fences) -> None:
        """Keep watch, until cancelled."""
        while True:
            self._wake.clear()
            if self.hears_supervisor():
                self._last_read, pause = None, _CALM_TICK_SECONDS
            else:
                # An error from the run folder tells nothing, so nothing is decided on it.
                with tolerate(log, f"see to a supervisor in {self._folder.epochs}", OSError):
                    await self._act(await self._view(), agent)
                pause = _TICK_SECONDS if self.place < _FRONT_PLACES else _BACK_TICK_SECONDS
            await future.pause(pause, unless=self._wake)

    def _is_connected(self) -> bool:
        return self._connection is not None and not self._connection.closed.done()

    async def _view(self) -> ElectionView:
        ended, epoch, file = await asyncio.to_thread(self._read)
        if (epoch, file) != self._last_read:
            self._last_read, self._changed_at = (epoch, file), self._clock()
        return ElectionView(
            host=self._host,
            timeout=self._timeout,
            place=self.place,
            heard_epoch=self._epoch,
            heard_at=self._heard_at,
            connected=self._is_connected(),
            run_ended=ended,
            epoch=epoch,
            file=file,
            file_changed_at=self._changed_at,
            own=OwnSupervisor(self._own.epoch, self._own.exit.done()) if self._own else None,
            crashes=self._crashes,
        )

    def _read(self) -> tuple[bool, int, EpochFile | None]:
        if self._folder.ended.exists() or not self._folder.path.exists():
            return True, 0, None
        epoch = epochs.newest(self._folder)
        return False, epoch, epochs.read(self._folder, epoch)

    async def _act(self, view: ElectionView, agent: Fences) -> None:
        fence = election.fence(view, self._clock())
        if fence != "none":
            agent.isolate()
        if fence == "stop":
            await agent.stop_workers()
        action = election.decide(view, self._clock())
        if action == "ask-witnesses" and view.file:
            agree = await self._ask_witnesses(view.file)
            action = election.decide(replace(view, witnesses_agree=agree), self._clock())
        match action:
            case Claim():
                await self._claim(action)
            case "kill-own":
                self._kill_own()
            case "shut-down":
                agent.shut_down("the run has ended")

    async def _ask_witnesses(self, file: EpochFile) -> bool:
        timeout = self._timeout * _WITNESS_SHARE

        async def is_deaf(name: str, address: wire.Address) -> bool:
            with tolerate(log, "ask a witness", MeshError):
                peer = await wire.connect(address, self._folder.key, name, timeout)
                with contextlib.closing(peer):
                    return not await peer.call(HearsSupervisor(), timeout)
            return False

        others = {name: at for name, at in file.witnesses.items() if name != self._host}
        votes = await asyncio.gather(*(is_deaf(name, at) for name, at in others.items()))
        return election.witnesses_agree(sum(votes), len(votes))

    async def _claim(self, claim: Claim) -> None:
        if not await asyncio.to_thread(epochs.claim, self._folder, claim.epoch, self._host):
            return
        self._kill_own()
        arguments = SupervisorArgs(claim.epoch, claim.silent_host, claim.silence)
        with OutputPipe(self._folder.log("supervisor", self._host)) as output:
            command = entry.command(_SUPERVISOR, arguments)
            pid, ended = await self._children.start(command, stdout=output.fd, stderr=output.fd)
        log.info("started supervisor %d as process %d", claim.epoch, pid)
        self._own = _Started(claim.epoch, pid, ended, output)
        ended.add_done_callback(self._own_exited)

    def _kill_own(self) -> None:
        if self._own and not self._own.exit.done():
            log.warning("killing supervisor %d", self._own.epoch)
            system.signal_group(self._own.pid, signal.SIGKILL)

    def _own_exited(self, ended: asyncio.Future[int]) -> None:
        log.info("this host's supervisor %s", system.describe_exit(ended.result()))
        self._crashes = self._crashes + 1 if ended.result() > 0 else 0
        if self._crashes >= election.MAX_CRASHES:
            log.error("it has crashed %d times in a row, so the run ends", self._crashes)
            with tolerate(log, "mark the run as ended", OSError):
                self._folder.ended.touch()
        self._wake.set()
