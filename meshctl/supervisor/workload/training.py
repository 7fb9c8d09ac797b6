"""Carrying out the policy's decisions about workers and the lighthouse."""

import asyncio
import logging
import time

from meshctl.errors import MeshError, SupervisionError
from meshctl.future import together
from meshctl.remote import lighthouse, protocol
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import launch
from meshctl.supervisor.workload.observer import Observer
from meshctl.supervisor.workload.quorum import Quorum
from meshctl.worker.lighthouse import Settings

log = logging.getLogger(__name__)
_SPARE_QUORUM_IDS = 50  # for changes since the last report
_QUORUM_IDS_PER_LIGHTHOUSE = 100
_RETRY_SECONDS = 0.05


class Training:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats
        self.launcher = launch.Launcher(context, heartbeats)
        self.observer = Observer(context, heartbeats, self.launcher)
        self.quorum = Quorum(context, heartbeats)
        self._starting: dict[int, asyncio.Task[None]] = {}

    def start(self, index: int) -> None:
        self._starting[index] = self._context.spawn(
            self._start(self._context.state.replicas[index])
        )

    async def _start(self, replica: Replica) -> None:
        await self._heartbeats.stored()  # or a successor could start it a second time
        bell, roster = self._context.bell, self._heartbeats.roster
        await bell.until(lambda: roster.has_met_everyone(time.monotonic()))
        try:
            self._context.record(
                ev.ReplicaStarted(replica.index, await self.launcher.start(replica))
            )
        except (MeshError, OSError) as error:
            log.warning("could not start replica %d: %s", replica.index, error)
            if isinstance(error, SupervisionError):  # let the heartbeats name the host, if they can
                await asyncio.sleep(self._context.config.recovery.host_timeout)
                await bell.until(lambda: roster.overdue.isdisjoint(replica.hosts))
            if replica.phase == "starting":
                why, host = str(error), replica.hosts[0]
                self._context.record(
                    ev.ReplicaFailed(replica.index, "exit", host, None, why, error=why)
                )

    async def stop(self, index: int, grace: float) -> None:
        replica, members = self._context.state.replicas[index], self._heartbeats.members
        if starting := self._starting.pop(index, None):
            starting.cancel()
            await asyncio.wait([starting])
        hosts = [members[name].host for name in replica.hosts if name in members]
        await together(self._stop_on(host.name, keys.prefix(replica), grace) for host in hosts)
        self._context.record(ev.ReplicaStopped(index))

    async def _stop_on(self, name: str, prefix: str, grace: float) -> None:
        """Returns only once the workers are gone or their host is, so none can have a twin."""
        while member := self._heartbeats.members.get(name):
            try:
                return await member.host.call(
                    protocol.Stop([prefix], grace, self._context.epoch), None
                )
            except MeshError as error:
                log.warning("could not stop %s on %s yet: %s", prefix, name, error)
                await asyncio.sleep(_RETRY_SECONDS)
        return None

    async def start_lighthouse(self, name: str) -> None:
        state, config = self._context.state, self._context.config.lighthouse
        assert config
        settings = Settings(
            config.min_replicas,
            config.heartbeat_timeout,
            state.plan.join_timeout,
            used_ids=self._used_quorum_ids(),
            expected=sum(map(state.is_whole, state.groups)),
        )
        try:
            host = self._heartbeats.host(name)
            await host.stop(["lighthouse."], 0)
            proc = await lighthouse.start(host, keys.lighthouse_key(state), settings)
            event: ev.Event = ev.LighthouseStarted(name, proc.pid, proc.port)
        except MeshError as error:
            event = ev.LighthouseLost(str(error))
        if isinstance(state.lighthouse, ev.LighthouseStarting):
            self._context.record(event)
            if settings.used_ids:
                self._context.record(ev.Progress({}, settings.used_ids))

    def _used_quorum_ids(self) -> int:
        state = self._context.state
        earlier = state.lighthouses - 1
        if not earlier:
            return 0
        # Scripts without the shim report no ids, so then go by how many lighthouses there were.
        margin = _SPARE_QUORUM_IDS if state.quorum else earlier * _QUORUM_IDS_PER_LIGHTHOUSE
        return max(state.quorum, self.observer.quorum()) + margin
