"""Carrying out the policy's decisions about workers and the lighthouse."""

import asyncio
import logging
import math
import time
from pathlib import Path

from meshctl import future
from meshctl.code import tree
from meshctl.errors import MeshError, SupervisionError
from meshctl.future import together
from meshctl.lighthouse.rule import Settings
from meshctl.process_log import tolerate
from meshctl.remote import lighthouse, protocol
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import environment, launch
from meshctl.supervisor.workload.observer import Observer
from meshctl.supervisor.workload.python import WorkersPython
from meshctl.supervisor.workload.quorum import Quorum

log = logging.getLogger(__name__)
_QUORUM_IDS_PER_LIGHTHOUSE = 1_000_000
_RETRY_SECONDS = 0.05
_NAMED_FILES = 5


class Training:
    def __init__(self, context: Context, heartbeats: Heartbeats, python: WorkersPython) -> None:
        self._context, self._heartbeats = context, heartbeats
        self.launcher = launch.Launcher(context, heartbeats, python)
        self.observer = Observer(context, heartbeats, python)
        self.quorum = Quorum(context, heartbeats)
        self._starting: dict[int, asyncio.Task[None]] = {}
        self._looking: asyncio.Task[None] | None = None  # at the code

    def start(self, index: int) -> None:
        self._starting[index] = self._context.spawn(
            self._start(self._context.state.replicas[index])
        )

    async def _start(self, replica: Replica) -> None:
        await self._heartbeats.stored()  # or a successor could start it a second time
        bell, roster = self._context.bell, self._heartbeats.roster
        await bell.until(lambda: roster.has_met_everyone(time.monotonic()))
        if replica.incarnation:
            await together(map(self._await_free_gpus, replica.hosts))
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
        is_looking = self._looking and not self._looking.done()
        if replica.incarnation and not is_looking:
            self._looking = self._context.spawn(self._warn_of_changed_code())

    async def _await_free_gpus(self, name: str) -> None:
        """New workers need the GPU memory of the old. If it is never freed, they try anyway."""
        member = self._heartbeats.members.get(name)
        if member and member.host.gpus:
            with tolerate(log, f"wait for the GPUs of {name}", MeshError):
                if held := await member.host.call(protocol.AwaitFreeGpus(), None):
                    self._context.notify(f"workers restart on {name} although, {held}")

    async def stop(self, index: int, grace: float) -> None:
        replica = self._context.state.replicas[index]
        if starting := self._starting.pop(index, None):
            starting.cancel()
            await asyncio.wait([starting])
        if replica.leaves_between_steps:  # the others have the model, so there is nothing to save
            await self.quorum.see_off(replica, grace)
            grace = 0
        self.observer.before_a_stop()
        workers = keys.workers_prefix(replica)
        await together(self._stop_on(name, workers, grace) for name in replica.hosts)
        # The store goes last, as workers on any host may need it to save.
        for name in replica.hosts[:1]:
            store_gone = self._context.spawn(self._stop_on(name, keys.prefix(replica), 0))
            if environment.own_port(self._context, replica):  # which the next store needs
                await store_gone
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
            expected=max(1, sum(map(state.is_whole, state.groups))),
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

    async def signal_workers(self, number: int) -> None:
        async def send(replica: Replica, worker: ev.Worker) -> None:
            request = protocol.Signal(keys.worker_key(replica, worker.rank), number, to_script=True)
            with tolerate(log, f"signal {request.key}", MeshError):
                await self._heartbeats.host(worker.host).call(request)

        running = (r for r in self._context.state.replicas if r.phase == "running")
        await together(send(replica, worker) for replica in running for worker in replica.workers)

    async def _warn_of_changed_code(self) -> None:
        context, root = self._context, self._context.plan.code_root
        kinds, advice = [".py", ".sh"], "trainer.snapshot would freeze it"
        if context.plan.has_snapshot:
            if not any(".sh" in word for word in context.state.updates.target.frozen_command):
                return
            kinds, advice = [".sh"], "the snapshot covers only the command's own shell script"

        def look(root: Path) -> list[str]:
            submitted_at = context.folder.plan_file.stat().st_mtime  # by the file server's clock
            since = max(submitted_at, context.state.updates.code_taken_at)
            return tree.changed_since(root, since, kinds, [context.folder.home])

        with tolerate(log, "see whether the code has changed", OSError):
            if root and (changed := await future.in_thread(look, Path(root))):
                unnamed = len(changed) - _NAMED_FILES
                more = f" and {unnamed} more" if unnamed > 0 else ""
                context.notify(
                    f"workers restart on code that has changed since the run was submitted: "
                    f"{', '.join(changed[:_NAMED_FILES])}{more}; {advice}"
                )

    def _used_quorum_ids(self) -> int:
        """torchft finds peers under the id, so a repeated one would lead to dead workers."""
        state = self._context.state
        seen = max(state.quorum, self.observer.progress.quorum())
        earlier = max(state.lighthouses - 1, math.ceil(seen / _QUORUM_IDS_PER_LIGHTHOUSE))
        return earlier * _QUORUM_IDS_PER_LIGHTHOUSE
