"""One agent's heartbeat, from the supervisor's end."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable

from msgspec.structs import replace

from meshctl import wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.turnstile import SingleFile
from meshctl.remote.witnesses import POLL
from meshctl.store import events as ev
from meshctl.supervisor import alarms, keys
from meshctl.supervisor.context import MAX_BACKUP_BYTES, Context
from meshctl.supervisor.policy.liveness import MemberView

log = logging.getLogger(__name__)

_REDIAL_SECONDS = 0.05


class Member:
    """`next_poll` makes each heartbeat, and so grants the lease. All members share `dialling`."""

    def __init__(
        self,
        context: Context,
        host: RemoteHost,
        view: MemberView,
        next_poll: Callable[["Member"], protocol.Poll],
        dialling: SingleFile,
    ) -> None:
        self._context, self.host, self.view, self._next_poll = context, host, view, next_poll
        self._timeout, self._dialling = view.timeout, dialling
        self.seen: protocol.HostState | None = None
        self.seen_at = -math.inf
        self.direct_at = -math.inf  # of its last answer on our connection, while that lasts
        self.in_section = False
        self.overdue_at = -math.inf
        self.relay_port = 0
        self._wanted: protocol.Configure | None = None
        self._port_changes = 0  # how many have been recorded
        self.backed_up = 0  # lines
        self._duties: dict[str, asyncio.Task[None]] = {}
        self.is_voter = False
        self.tasks: list[asyncio.Task[None]] = []  # others' work that ends with its membership

    def tend(self, wanted: protocol.Configure, now: float, *, is_voter: bool) -> None:
        """Start whatever is due: its heartbeat, a new configuration or backup, a look into it."""
        self.is_voter = is_voter
        if wanted != self._wanted:
            self._wanted, self.view.is_configured = wanted, False
        if not self.view.refused and self._is_idle("poll"):
            self._duties["poll"] = self._context.spawn(self._keep_polling())
        elif self.seen and not self.view.is_configured and self._is_idle("configure"):
            self._duties["configure"] = self._context.spawn(self._reconfigure())
        if is_voter and self._lacks_backup() and self._is_idle("backup"):
            self._duties["backup"] = self._context.spawn(self._back_up())
        if self.view.is_overdue(now):
            self.overdue_at = now
            if self._is_idle("knock"):
                self._duties["knock"] = self._context.spawn(self._knock())

    def nudge(self) -> None:
        """Send it a heartbeat of our own, beside the one that waits for news."""
        if self.direct_at > -math.inf and self._is_idle("nudge"):
            self._duties["nudge"] = self._context.spawn(self._nudge())

    def hear(self, seen: protocol.HostState, sent_at: float, age: float = 0) -> None:
        """Take the answer to a heartbeat, which a collector may have held for `age` seconds."""
        self._hear(seen, age)
        self.view.answered_poll_at = max(sent_at, self.view.answered_poll_at)

    def drop(self, reason: str) -> None:
        self.host.abandon(reason)
        for task in (*self._duties.values(), *self.tasks):
            task.cancel()

    async def refresh(self, *, look: bool = False) -> protocol.HostState:
        """Hear from it now. This lasts as long as its membership does."""
        seen = await self.host.call(protocol.Poll(self._context.epoch, look=look), None)
        self._hear(seen)
        return seen

    def _is_idle(self, duty: str) -> bool:
        return duty not in self._duties or self._duties[duty].done()

    async def _configure(self) -> None:
        while self._wanted and not self.view.is_configured:
            sent, known = self._wanted, self.view.known_voters
            self.relay_port = await self.host.call(sent, None)
            self.view.is_configured, self.view.known_voters = sent is self._wanted, sent.voters
            if len(sent.voters) > len(known) and self.host.name in sent.voters:
                self._context.changed.set()  # the next voter can be added

    async def _reconfigure(self) -> None:
        # The heartbeat repeats this when it reconnects, and says why it had to.
        with tolerate(log, f"configure {self.host.name}", MeshError, level=logging.DEBUG):
            await self._configure()

    async def _keep_polling(self) -> None:
        while not self.view.refused:
            try:
                self.view.is_configured = False
                if not self.is_voter:  # a new supervisor has thousands of handshakes to make
                    await self._dialling.wait()
                await self._configure()
                if not self.view.is_met:
                    await self._stop_strays()
                while True:
                    await self._poll(self._next_poll(self))
            except MeshError as error:
                self._note(error)
                await asyncio.sleep(_REDIAL_SECONDS)

    async def _poll(self, poll: protocol.Poll) -> None:
        sent_at = time.monotonic()
        self.hear(await self.host.call(poll, None), sent_at)
        self.direct_at = time.monotonic()

    async def _nudge(self) -> None:
        # The other heartbeat meets the same error, and deals with it.
        with tolerate(log, f"poll {self.host.name}", MeshError, level=logging.DEBUG):
            await self._poll(replace(self._next_poll(self), wait=0))

    async def _stop_strays(self) -> None:
        """An earlier supervisor may have started processes, and died before anyone learnt of it."""
        context = self._context
        await self._poll(protocol.Poll(context.epoch))
        running = self.seen.procs if self.seen else ()
        if strays := [key for key in running if keys.is_stray(key, self.host.name, context.state)]:
            log.warning("stopping %s on %s, which the journal lacks", strays, self.host.name)
            await self.host.call(protocol.Stop(strays, 0, context.epoch), None)
        self.view.is_met = True
        context.changed.set()

    def _note(self, error: MeshError) -> None:
        log.warning("no heartbeat from %s: %s", self.host.name, error)
        self.view.problem, self.direct_at = str(error), -math.inf
        if isinstance(error, wire.RefusedError):
            self.view.refused = True
            self._context.changed.set()
        elif not isinstance(error, SupervisionError):  # a bug in an agent that is alive
            self.view.heard_at = time.monotonic()
        elif not isinstance(error, wire.UnreachableError):
            self._context.quit(f"{self.host.name} refuses us: {error}")

    def _hear(self, seen: protocol.HostState, age: float = 0) -> None:
        context, now = self._context, time.monotonic()
        was_overdue = self.view.is_overdue(now)
        self.view.heard_at, self.view.problem, self.view.fenced_at = now, "", None
        if self.seen and (seen.revision < self.seen.revision or now - age < self.seen_at):
            return
        for number, device, message in seen.port_changes:
            # Those in its first answer were an earlier supervisor's to record.
            if self.seen and number > self._port_changes:
                context.record(ev.PortChanged(self.host.name, device, message))
            self._port_changes = max(number, self._port_changes)
        if seen.alarms:
            self._record_alarms(seen)
        if self.seen is None or seen.revision != self.seen.revision or was_overdue:
            context.changed.set()
        self.seen, self.seen_at, self.view.draining = seen, now - age, seen.draining
        self.view.vouches = {host: now - ago for host, ago in seen.vouched.items()}

    def _record_alarms(self, seen: protocol.HostState) -> None:
        """The journal knows which ones an earlier supervisor has recorded."""
        context = self._context
        record = context.state.hosts.get(self.host.name)
        if record and record.job == self.view.job and not context.state.ended:
            for raised in seen.alarms:
                if raised.number > record.alarms_told:
                    context.record(alarms.as_event(record.name, raised))

    def _lacks_backup(self) -> bool:
        context = self._context
        return self.backed_up < len(context.backup) and context.backup_bytes <= MAX_BACKUP_BYTES

    async def _back_up(self) -> None:
        context = self._context
        while self._lacks_backup():
            lines = context.backup[self.backed_up :]
            try:
                request = protocol.Backup(context.epoch, self.backed_up, lines)
                self.backed_up = await self.host.call(request, None)
                context.bell.ring()
                context.changed.set()
            except MeshError as error:
                log.warning("could not copy the journal to %s: %s", self.host.name, error)
                await asyncio.sleep(POLL * self._timeout)

    async def _knock(self) -> None:
        """While it is silent, see whether its host accepts connections, as a live kernel does."""
        address, patience, was_cut = self.host.address, POLL * self._timeout, False
        silent_since = time.monotonic()
        while self.view.is_overdue(time.monotonic()):
            began = time.monotonic()
            try:
                async with asyncio.timeout(patience):
                    _, writer = await asyncio.open_connection(address.ip, address.port)
            except ConnectionRefusedError:
                self._reconnect()
            except OSError as error:
                why = os.strerror(error.errno).lower() if error.errno else "no answer"
                self.view.problem, was_cut = f"{address}: {why}", True
            else:
                writer.transport.abort()
                self.view.kernel_at = time.monotonic()
                self.view.problem = "the host answers, but its agent does not"
                if was_cut:  # TCP may wait minutes before it retransmits on the old connection
                    was_cut = False
                    self._reconnect()
            await asyncio.sleep(began + patience - time.monotonic())
        if was_cut and self.in_section and self.direct_at < silent_since:
            self._reconnect()  # its collector has reached it first, on a new connection

    def _reconnect(self) -> None:
        if polling := self._duties.pop("poll", None):
            polling.cancel()
        self.view.is_configured, self.direct_at = False, -math.inf
        self.host.disconnect()
        self._context.changed.set()
