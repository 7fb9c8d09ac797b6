"""An agent's part in the election: it gathers what `election` decides on, and acts on that.

The voters, the disk and the scheduler are each asked in a loop of their own, so that one that
hangs holds up no other.
"""

import asyncio
import logging
import os
import signal
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from meshctl import entry, future, system, wire
from meshctl.agent import election
from meshctl.agent.children import Children
from meshctl.agent.election import Claim, ElectionView, OwnSupervisor
from meshctl.agent.output import OutputPipe
from meshctl.agent.peers import Peers
from meshctl.config.spec import Plan
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.arguments import Handover, SupervisorArgs
from meshctl.remote.witnesses import FRESH, POLL, Witnesses
from meshctl.store import epochs
from meshctl.store.epochs import EpochFile
from meshctl.store.runfolder import DeletionWatch, RunFolder

log = logging.getLogger(__name__)

_SUPERVISOR = "meshctl.supervisor"
_TICK_SECONDS = 0.1  # between two decisions, while there is no supervisor
_BACKUP_SECONDS = 10  # to fetch the journal from a voter


class _SupervisorProcess(NamedTuple):
    pid: int
    exit: asyncio.Future[int]
    output: OutputPipe


class Candidate:
    """`on_lease` is called when the lease may have changed, and `shut_down` with a reason."""

    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        host: str,
        children: Children,
        on_lease: Callable[[], None],
        shut_down: Callable[[str], None],
    ) -> None:
        self._folder, self._plan, self._host, self._children = folder, plan, host, children
        self._on_lease, self._shut_down = on_lease, shut_down
        self._timeout = timeout = plan.config.recovery.host_timeout
        self._key = folder.key.read_bytes()
        wire.tls.preload(folder.key, self._key)
        self.view = ElectionView(host, timeout, Witnesses(timeout), awake_since=time.monotonic())
        self._voters = Peers(host, folder.key, self.handlers())
        self._supervisor_address: wire.Address | None = None
        self._ping: list[str] = []
        self._claiming = False
        self._backup_epoch = 0
        self._backup: list[bytes] = []
        self._connection: wire.Connection | None = None
        self._own: _SupervisorProcess | None = None
        self._news = asyncio.Event()
        self._deaf = asyncio.Event()
        self._disk_wanted = asyncio.Event()
        self._deletion = DeletionWatch(folder)

    # What the supervisor and other agents ask

    def handlers(self) -> wire.Handlers:
        return {
            protocol.Canvass: self._standing,
            protocol.Vote: self._vote,
            protocol.HearsSupervisor: lambda _: election.hears(self.view, time.monotonic()),
            protocol.FindSupervisor: lambda _: self._supervisor_address,
            protocol.Backup: self._hold_backup,
            protocol.FetchBackup: lambda _: self._backup,
        }

    def admit(self, epoch: int, host: str = "") -> None:
        """Note a request from a supervisor, or refuse it if that one has been replaced."""
        if not epoch:
            return
        if not self.view.admit(epoch, time.monotonic(), host):
            raise SupervisionError(f"supervisor {epoch} has been replaced by {self.view.epoch}")
        caller = wire.Connection.caller()
        if caller is not self._connection:
            log.info("supervisor %d has connected", epoch)
            self._connection = caller
            caller.closed.add_done_callback(lambda _: self._disconnected(caller))

    def admit_relayed(self, epoch: int) -> None:
        """Note a heartbeat that a collector passes on, if its supervisor is connected to us."""
        if not self.view.admit_relayed(epoch, time.monotonic()):
            raise SupervisionError(f"supervisor {epoch} is not connected to {self._host}")

    def configure(self, request: protocol.Configure) -> None:
        self.view.place, self.view.lost = request.place, request.lost
        self.view.some_are_missing = request.some_are_missing
        self._supervisor_address, self._ping = request.supervisor, request.ping
        self._set_voters(request.voters)
        if request.supervisor_host:  # a supervisor of release 0.1.0 names none, and grants no lease
            self.view.require_lease()

    def polled(self, in_touch_at: float | None, *, show_on_disk: bool = False) -> None:
        if in_touch_at is not None:
            self.view.granted(in_touch_at)
        self._on_lease()
        if show_on_disk:
            self._disk_wanted.set()

    def vouches(self) -> dict[str, float]:
        """How long ago this agent last renewed other hosts' leases, where that still matters."""
        now = time.monotonic()
        recent = {host: at for host, at in self.view.vouched_at.items() if now - at < self._timeout}
        self.view.vouched_at = recent
        return {host: now - at for host, at in recent.items()}

    def _standing(self, request: protocol.Canvass) -> protocol.Standing:
        standing = election.standing(self.view, request.host, time.monotonic())
        backup = self._backup_epoch, len(self._backup)
        starting = standing.starting or self._claiming
        return msgspec.structs.replace(standing, backup=backup, starting=starting)

    def _vote(self, request: protocol.Vote) -> bool:
        granted = election.vote(self.view, request.epoch, time.monotonic())
        if granted:  # the winner gets time to say that it is starting one
            self.view.awake_since, self.view.answers = time.monotonic(), {}
        return granted

    def _hold_backup(self, request: protocol.Backup) -> int:
        self.admit(request.epoch)
        if request.start == 0:
            self._backup_epoch, self._backup = request.epoch, request.lines
        elif request.epoch != self._backup_epoch:
            return 0
        elif request.start <= len(self._backup):
            self._backup[request.start :] = request.lines
        return len(self._backup)

    def _set_voters(self, voters: dict[str, wire.Address]) -> None:
        self._voters.addresses, self.view.voters = voters, list(voters)

    def _disconnected(self, connection: wire.Connection) -> None:
        if connection is self._connection:
            log.info("the connection from supervisor %d has closed", self.view.heard_epoch)
            self.view.connected = False
            self._news.set()

    # While there is no supervisor

    def duties(self) -> list[Callable[[], Awaitable[None]]]:
        """Each is to be called again and again."""
        return [self._decide, self._canvass, self._use_disk, self._ping_scheduler]

    async def _decide(self) -> None:
        view, began = self.view, time.monotonic()
        self._news.clear()
        if election.hears(view, began):
            view.answers = {}
            self._deaf.clear()
            self._voters.hang_up()
            seconds = POLL * self._timeout
        else:
            self._deaf.set()
            self._disk_wanted.set()
            await self._act(election.decide(view, began))
            seconds = POLL * self._timeout if election.is_newcomer(view) else _TICK_SECONDS
        began = time.monotonic()
        await future.pause(seconds, unless=self._news)
        if time.monotonic() - began > seconds + POLL * self._timeout:
            view.awake_since = time.monotonic()  # we were frozen, so the silence says nothing

    async def _act(self, action: election.Action) -> None:
        match action:
            case Claim():
                self._claiming = action.by == "votes"  # a claim by the disk may wait long for it
                try:
                    if await self._win(action):
                        await self._start_supervisor(action)
                finally:
                    self._claiming = False
            case "kill-own":
                self._kill_own()
            case "shut-down" if self.view.run_ended:
                self._shut_down("the run has ended")
            case "shut-down":
                self._shut_down(f"{self.view.crashes} supervisors in a row have crashed here")

    async def _canvass(self) -> None:
        await self._deaf.wait()
        view, began = self.view, time.monotonic()
        if election.may_canvass(view, began):
            answers = await self._voters.ask_all(protocol.Canvass(self._host), self._patience)
            view.canvassed(began, answers, time.monotonic())
            self._on_lease()
            self._news.set()
        await self._rest(began, share=POLL / 2 if self._host in view.voters else POLL)

    async def _use_disk(self) -> None:
        await self._disk_wanted.wait()
        self._disk_wanted.clear()
        view, began = self.view, time.monotonic()
        with tolerate(log, f"use {self._folder.path}", OSError):
            if await future.in_thread(self._is_over):
                view.run_ended = True
            else:
                epoch, file = await future.in_thread(epochs.read_newest, self._folder)
                view.read_disk(began, epoch, file, time.monotonic())
                if file and election.goes_by_the_file(view):
                    self._ping = file.ping
                    self._set_voters(file.witnesses)
                self._news.set()
                watched = election.watched_on_disk(view)
                beats = await future.in_thread(self._exchange_heartbeats, watched)
                view.witnesses.disk_answered(began, time.monotonic(), beats)
        self._news.set()
        await self._rest(began, share=POLL)

    def _is_over(self) -> bool:
        return self._deletion.is_certain() or self._folder.ended.exists()

    def _exchange_heartbeats(self, watched: set[str]) -> dict[str, bytes]:
        epochs.beat(self._folder, self._host)
        return epochs.read_beats(self._folder, watched)

    async def _ping_scheduler(self) -> None:
        await self._deaf.wait()
        view, began = self.view, time.monotonic()
        if election.needs_scheduler(view):
            if await self._scheduler_answers():
                view.witnesses.scheduler_answered(began)
            else:
                view.witnesses.scheduler_failed(time.monotonic())
        await self._rest(began, share=POLL)

    async def _scheduler_answers(self) -> bool:
        if not self._ping:
            return True
        with tolerate(log, "ask the scheduler", MeshError), Path(os.devnull).open("wb") as nowhere:
            output = nowhere.fileno()
            pid, ended = await self._children.start(
                self._ping, cwd="/", stdout=output, stderr=output
            )
            await asyncio.wait([ended], timeout=FRESH * self._timeout)
            if ended.done():
                return ended.result() == 0
            system.signal_group(pid, signal.SIGKILL)
        return False

    @property
    def _patience(self) -> float:
        return POLL * self._timeout

    async def _rest(self, began: float, share: float) -> None:
        await asyncio.sleep(began + share * self._timeout - time.monotonic())

    # Starting one

    async def _win(self, claim: Claim) -> bool:
        view = self.view
        # Even where the disk decides, those that answer must refuse the old supervisor from now on.
        votes = await self._voters.ask_all(protocol.Vote(claim.epoch), self._patience)
        has_most = sum(votes.values()) > len(view.voters) / 2
        has_enough = has_most if claim.by == "votes" else all(votes.values())
        if not has_enough:
            log.info("too few voted for supervisor %d on this host", claim.epoch)
            view.awake_since = time.monotonic()  # which gives the others their turns
            return False
        if claim.by == "votes":
            view.epoch = max(view.epoch, claim.epoch)
            if not view.witnesses.has_disk(time.monotonic()):
                return True
        first = EpochFile(self._host, witnesses=dict(self._voters.addresses), ping=self._ping)
        creating = future.in_thread(epochs.claim, self._folder, claim.epoch, first)
        try:
            # On a slow disk, a claim that rests on it alone must wait for its answer.
            async with asyncio.timeout(self._patience if claim.by == "votes" else None):
                won = await creating
        except OSError as error:
            log.warning("could not create the file of a new epoch: %s", str(error) or "timed out")
            return claim.by == "votes"
        # Whoever won this epoch, we must read the disk again before we claim the next.
        view.read_disk(time.monotonic(), claim.epoch, None, time.monotonic())
        return won

    async def _start_supervisor(self, claim: Claim) -> None:
        view = self.view
        if view.heard_epoch:
            silence = time.monotonic() - view.heard_at
            log.warning("supervisor %d has not been heard for %.1fs", view.heard_epoch, silence)
        view.epoch = max(view.epoch, claim.epoch)
        view.own = OwnSupervisor(claim.epoch, time.monotonic())
        arguments = SupervisorArgs(claim.epoch, claim.silent_host, claim.silence)
        try:
            handover = Handover(self._plan, self._key, list(view.voters), await self._best_backup())
            with (
                os.fdopen(system.memory_file("handover"), "w+b") as stdin,
                OutputPipe(self._folder.log("supervisor", self._host)) as output,
            ):
                stdin.write(msgspec.msgpack.encode(handover))
                stdin.seek(0)
                pid, ended = await self._children.start(
                    entry.command(_SUPERVISOR, arguments),
                    stdin=stdin.fileno(),
                    stdout=output.fd,
                    stderr=output.fd,
                )
        except BaseException:
            view.own_exited(time.monotonic())
            raise
        log.info("started supervisor %d as process %d, elected by %s", claim.epoch, pid, claim.by)
        self._own = _SupervisorProcess(pid, ended, output)
        ended.add_done_callback(self._own_exited)

    async def _best_backup(self) -> list[bytes]:
        held = {name: answer.backup for name, answer in self.view.answers.items()}
        best = max(held, key=held.__getitem__, default=None)
        if best is None or held[best] <= (self._backup_epoch, len(self._backup)):
            return self._backup
        return await self._voters.ask(best, protocol.FetchBackup(), _BACKUP_SECONDS) or []

    def _kill_own(self) -> None:
        if self._own and not self._own.exit.done():
            log.warning("killing this host's supervisor, which is frozen or has been replaced")
            system.signal_group(self._own.pid, signal.SIGKILL)

    def _own_exited(self, ended: asyncio.Future[int]) -> None:
        level = logging.WARNING if ended.result() else logging.INFO
        log.log(level, "this host's supervisor %s", system.describe_exit(ended.result()))
        self.view.own_exited(time.monotonic())
        self._news.set()

    async def wait_for_own(self, seconds: float) -> None:
        """Give a supervisor on this host time to finish what it is doing."""
        if self._own and not system.is_stopped(self._own.pid):  # a frozen one never will
            await asyncio.wait([self._own.exit], timeout=seconds)
            await self._own.output.drain()
