"""Finding the agents that announce themselves in the run folder, and an address for each."""

import asyncio
import logging
import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import msgspec

from meshctl import future, text, wire
from meshctl.errors import MeshError, SupervisionError
from meshctl.process_log import tolerate
from meshctl.rdma.host.addresses import Interface
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.turnstile import NARROW, Turnstile
from meshctl.store import events as ev
from meshctl.store import logs
from meshctl.store.records import Host
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.policy import liveness
from meshctl.supervisor.start_clock import StartClock

log = logging.getLogger(__name__)

_DIAL_SECONDS = 3  # for each of a host's addresses
_RETRY_SECONDS = 1
_TELL_AFTER_SECONDS = 5  # of failing to reach a new host
_MAX_TOLD = 3  # hosts; a firewall hits them all alike
_HOSTS_PER_TURN = 256  # of the event loop, which the heartbeats need too
_IDLE_PAUSE = 0.25
# While agents are starting, look for them often at first, and less so as the wait grows.
_FIRST_PAUSE, _PAUSE_PER_SECOND_WAITED, _LONGEST_PAUSE = 0.02, 0.02, 1.0


@dataclass
class _Trouble:
    """With reaching one announced agent."""

    began_at: float
    retry_at: float = 0
    problem: str = ""


class Discovery:
    """`on_early_agent` is called when one comes from a job that is not yet known to run."""

    def __init__(
        self, context: Context, heartbeats: Heartbeats, on_early_agent: Callable[[], None]
    ) -> None:
        self._context, self._heartbeats, self._on_early_agent = context, heartbeats, on_early_agent
        self._timeout = context.config.recovery.host_timeout
        self._start_clock = StartClock(context)
        self._joining: set[str] = set()
        self._turnstile = Turnstile(self._timeout, NARROW)  # a handshake takes 3 ms in OpenSSL 3.0
        self._troubles: dict[str, _Trouble] = {}
        self._told: set[str] = set()
        self._own_ip: str | None = None  # from which we reach the other hosts
        self._some_are_starting = asyncio.Event()

    def review(self) -> None:
        if any(host.health == "starting" for host in self._context.state.hosts.values()):
            self._some_are_starting.set()
        else:
            self._some_are_starting.clear()

    async def watch(self) -> None:
        context = self._context
        waiting_since = context.clock()
        while True:
            with tolerate(log, f"list {context.folder.hosts}", OSError):
                await self._look()
            if self._some_are_starting.is_set():
                waited = context.clock() - waiting_since
                pause = _FIRST_PAUSE + _PAUSE_PER_SECOND_WAITED * waited
                await asyncio.sleep(min(pause, _LONGEST_PAUSE))
            else:
                await future.pause(_IDLE_PAUSE, unless=self._some_are_starting)
                waiting_since = context.clock()

    async def _look(self) -> None:
        state = self._context.state
        queued = {job.id for job in state.jobs.values() if job.is_queued}
        if not queued and not any(map(self._is_awaited, state.hosts.values())):
            return
        announced = set(await future.in_thread(os.listdir, self._context.folder.hosts))
        if any(name.partition(".")[0] in queued for name in announced):
            self._on_early_agent()
        for count, record in enumerate(list(filter(self._is_awaited, state.hosts.values())), 1):
            await self._look_for(record, announced)
            if count % _HOSTS_PER_TURN == 0:
                await asyncio.sleep(0)

    def _is_awaited(self, record: Host) -> bool:
        may_return = record.health == "lost" and self._context.state.jobs[record.job].live
        return record.health == "starting" or may_return

    async def _look_for(self, record: Host, files: set[str]) -> None:
        context, name = self._context, record.name
        if name in self._joining or name in self._heartbeats.members:
            return
        announcement = context.folder.agent_file(record.job, name)
        trouble = self._troubles.get(name)
        if record.health == "starting":
            failed = announcement.with_suffix(".exit").name in files
            output = context.folder.log("agent", name)
            view = liveness.NewcomerView(
                name,
                context.config.recovery.start_timeout,
                max(self._start_clock.since(record, files), self._disk_back_at()),
                announced=announcement.name in files,
                failed_with=await future.in_thread(logs.tail, output) if failed else None,
                problem=trouble.problem if trouble else "",
            )
            lost = liveness.decide_on_newcomer(view, time.time())
            if lost and record.health == "starting" and self._heartbeats.roster.mandate.may_act:
                context.record(lost)
        if announcement.name in files and (not trouble or context.clock() >= trouble.retry_at):
            self._joining.add(name)
            context.spawn(self._turnstile.call(self._try_to_join, record))

    def _disk_back_at(self) -> float:
        """No agent can start or announce itself without the disk, so that time does not count."""
        since = self._context.witnesses.disk_since
        return time.time() - (time.monotonic() - since) if since < math.inf else 0

    async def _try_to_join(self, record: Host) -> None:
        context, began_at = self._context, self._context.clock()
        try:
            await self._join(record)
            self._troubles.pop(record.name, None)
        except (MeshError, OSError, msgspec.DecodeError) as error:
            log.warning("%s has not joined: %s", record.name, error)
            trouble = self._troubles.setdefault(record.name, _Trouble(began_at))
            trouble.problem, trouble.retry_at = str(error), context.clock() + _RETRY_SECONDS
            overdue = context.clock() - trouble.began_at > _TELL_AFTER_SECONDS
            if record.health == "starting" and overdue:
                self._tell(record.name, trouble.problem)
        finally:
            self._joining.discard(record.name)

    def _tell(self, name: str, problem: str) -> None:
        """Spare the user a wait of `start_timeout` for the reason."""
        if name not in self._told and len(self._told) < _MAX_TOLD:
            self._told.add(name)
            self._context.notify(
                f"{name} has an agent, but {self._context.host} cannot connect to it: {problem}. "
                "The hosts must reach each other on any TCP port"
            )

    async def _join(self, record: Host) -> None:
        context, name = self._context, record.name
        announcement = await future.in_thread(
            context.folder.agent_file(record.job, name).read_bytes
        )
        info = msgspec.json.decode(announcement, type=protocol.AgentInfo)
        interface = await self._choose_interface(info)
        if interface is None:
            return
        address = wire.Address(interface.ip, info.port)
        host = RemoteHost(name, address, context.folder, self._timeout, epoch=context.epoch)
        try:
            await self._shake_hands(host, record)
        except MeshError:
            host.abandon("it did not join")
            raise
        state = context.state
        still_wanted = state.hosts.get(name) is record and state.jobs[record.job].live
        if not still_wanted or state.has_workers(name):
            host.abandon("it did not join")
            return
        context.record(
            ev.HostJoined(name, interface.ip, info.port, interface.name, info.pid, info.gpus)
        )
        host.interface, host.gpus = interface.name, info.gpus
        self._heartbeats.add(record, host)

    async def _shake_hands(self, host: RemoteHost, record: Host) -> None:
        hello = await host.call(protocol.Hello())
        if hello.host != host.name:
            raise SupervisionError(f"{host.address} leads to {hello.host}, not to {host.name}")
        if hello.draining:
            raise SupervisionError("its agent is shutting down")
        if host.name != self._context.host:
            self._own_ip = self._own_ip or (await host.connection()).local_address
        if record.health == "lost":  # whatever it still runs has been replaced
            if not self._heartbeats.roster.mandate.may_act:
                raise SupervisionError("this supervisor may be cut off")
            try:
                await host.call(protocol.Stop([""], 0, self._context.epoch))
            except wire.UnreachableError:
                raise
            except SupervisionError as error:  # it has voted for a later epoch, which must now come
                self._context.quit(f"{host.name} refuses us: {error}")

    async def _choose_interface(self, info: protocol.AgentInfo) -> Interface | None:
        """The host's best address that answers, or None if it is too early to tell."""
        if len(info.interfaces) == 1:
            return info.interfaces[0]
        if info.host == self._context.host:
            return self._choose_own(info.interfaces)
        problems = []
        for choice in info.interfaces:
            try:
                async with asyncio.timeout(_DIAL_SECONDS):
                    _, writer = await asyncio.open_connection(choice.ip, info.port)
            except OSError as error:
                silence = f"no answer within {text.duration(_DIAL_SECONDS)}"
                why = os.strerror(error.errno).lower() if error.errno else silence
                problems.append(f"{wire.Address(choice.ip, info.port)} on {choice.name}: {why}")
            else:
                writer.transport.abort()
                return choice
        raise SupervisionError("; ".join(problems) or "it has no address")

    def _choose_own(self, choices: list[Interface]) -> Interface | None:
        """Every address of our own answers us. The right one is that which reaches the others."""
        hosts = self._context.state.hosts.values()
        others_coming = any(h.health == "starting" and h.name != self._context.host for h in hosts)
        if others_coming and not self._own_ip:
            return None
        return next((choice for choice in choices if choice.ip == self._own_ip), choices[0])
