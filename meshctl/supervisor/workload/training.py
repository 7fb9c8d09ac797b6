"""Carrying out the policy's decisions about workers and the lighthouse."""

import asyncio

from meshctl.errors import MeshError, SupervisionError
from meshctl.future import all_of
from meshctl.remote import lighthouse, protocol
from meshctl.store import events as ev
from meshctl.store.state import Replica
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.heartbeats import Roster
from meshctl.supervisor.workload import launch
from meshctl.supervisor.workload.observer import Observer
from meshctl.worker.lighthouse import Settings

_SPARE_QUORUM_IDS = 50  # for changes since the last report


class Training:
    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger, self._roster = ledger, roster
        self.launcher = launch.Launcher(ledger, roster)
        self.observer = Observer(ledger, roster, self.launcher)
        self._starting: dict[int, asyncio.Task[None]] = {}

    def start(self, index: int) -> None:
        self._starting[index] = self._ledger.run(self._start(self._ledger.state.replicas[index]))

    async def _start(self, replica: Replica) -> None:
        try:
            self._ledger.record(
                ev.ReplicaStarted(replica.index, await self.launcher.start(replica))
            )
        except (MeshError, OSError) as error:
            if isinstance(error, SupervisionError):  # let the heartbeats name the host, if they can
                await asyncio.sleep(self._ledger.config.recovery.host_timeout)
            if replica.phase == "starting":
                self._ledger.record(
                    ev.ReplicaFailed(replica.index, "exit", replica.hosts[0], None, str(error))
                )

    async def stop(self, index: int, grace: float) -> None:
        replica, links = self._ledger.state.replicas[index], self._roster.links
        if starting := self._starting.pop(index, None):
            starting.cancel()
            await asyncio.wait([starting])
        hosts = [links[name].host for name in replica.hosts if name in links]
        await all_of(self._stop_on(host.name, launch.prefix(replica), grace) for host in hosts)
        self._ledger.record(ev.ReplicaStopped(index))

    async def _stop_on(self, name: str, prefix: str, grace: float) -> None:
        """Returns only once the workers are gone or their host is, so none can have a twin."""
        while link := self._roster.links.get(name):
            try:
                return await link.host.call(
                    protocol.Stop([prefix], grace, self._ledger.epoch), None
                )
            except MeshError:
                await asyncio.sleep(0.05)
        return None

    async def start_lighthouse(self, name: str) -> None:
        state, config = self._ledger.state, self._ledger.config.lighthouse
        assert config
        settings = Settings(
            config.min_replicas,
            config.heartbeat_timeout,
            config.join_timeout,
            used_ids=self._used_quorum_ids(),
            expected=sum(map(state.is_whole, state.groups)),
        )
        try:
            host = self._roster.host(name)
            await host.stop(["lighthouse."], 0)
            proc = await lighthouse.start(host, launch.lighthouse_key(state), settings)
            event: ev.Event = ev.LighthouseStarted(name, proc.pid, proc.port)
        except MeshError as error:
            event = ev.LighthouseLost(str(error))
        if isinstance(state.lighthouse, ev.LighthouseStarting):
            self._ledger.record(event)
            if settings.used_ids:
                self._ledger.record(ev.Progress({}, settings.used_ids))

    def _used_quorum_ids(self) -> int:
        state = self._ledger.state
        if not (earlier := state.lighthouses - 1):
            return 0
        # Scripts without the shim report no ids, so then go by how many lighthouses there were.
        margin = _SPARE_QUORUM_IDS * (1 if state.quorum else 2 * earlier)
        return max(state.quorum, self.observer.quorum()) + margin
