"""Telling the policy what becomes of the workers and the lighthouse, and killing hung workers."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Coroutine
from typing import Any

from msgspec.structs import replace

from meshctl import system
from meshctl.errors import ConfigError, MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import failures, launch, news

log = logging.getLogger(__name__)
_SETTLE_SECONDS = 0.03  # for the report of a first cause to overtake those of its consequences
_RETRY_SECONDS = 0.05
# Progress is recorded after each hundredth of the run's age, within these bounds.
_PROGRESS_SHARE, _MIN_PROGRESS_SECONDS, _MAX_PROGRESS_SECONDS = 0.01, 2, 60


class Observer:
    def __init__(self, context: Context, heartbeats: Heartbeats, launcher: launch.Launcher) -> None:
        self._context, self._heartbeats, self._launcher = context, heartbeats, launcher
        self._judging: set[int] = set()
        self._excused_at = -math.inf
        self._progress_due = 0.0

    def _workers(self, replica: Replica) -> dict[int, ProcState]:
        return news.workers(self._heartbeats, replica)

    def steps(self) -> dict[int, int]:
        running = (
            replica for replica in self._context.state.replicas if replica.phase == "running"
        )
        seen = {
            r.index: [w.step for w in self._workers(r).values() if w.step is not None]
            for r in running
        }
        return {index: max(steps) for index, steps in seen.items() if steps}

    def quorum(self) -> int:
        replicas = self._context.state.replicas
        return max((w.quorum or 0 for r in replicas for w in self._workers(r).values()), default=0)

    def _observe_lighthouse(self, host: str) -> None:
        context, key = self._context, keys.lighthouse_key(self._context.state)
        proc = news.process(self._heartbeats, host, key)
        if proc is None:
            member, started = self._heartbeats.members.get(host), context.state.lighthouse
            # One that we started ourselves may be missing only because its host has yet to tell.
            if member and member.seen and started and started.epoch != context.epoch:
                context.record(ev.LighthouseLost("it is gone"))
            return
        for warning in proc.warnings:
            context.notify(warning)
        if proc.exit_code is not None:
            context.record(ev.LighthouseLost(f"it {system.describe_exit(proc.exit_code)}"))
        elif proc.stopped_for > context.config.recovery.host_timeout:
            context.record(ev.LighthouseLost("it was stopped by a signal"))
            context.spawn(self._heartbeats.host(host).stop([key], 0))

    def observe(self) -> None:
        context, state = self._context, self._context.state
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            self._observe_lighthouse(state.lighthouse.host)
        everyone: dict[tuple[int, int], ProcState] = {}
        for replica in state.replicas:
            if replica.phase == "running" and replica.index not in self._judging:
                workers = self._workers(replica)
                self._observe(replica, workers)
                if not any(map(self._heartbeats.is_overdue, replica.hosts)):
                    everyone |= {(replica.index, rank): w for rank, w in workers.items()}
        hosts = (name for replica in state.replicas if replica.active for name in replica.hosts)
        if any(map(self._heartbeats.is_overdue, hosts)):
            self._excused_at = context.clock()  # whoever waits for that host is not hung
        calm = context.clock() - self._excused_at
        hang = failures.stuck(everyone, context.config.recovery, calm)
        if hang and not self._judging:
            (index, rank), summary = hang
            self._judge(
                state.replicas[index], self._kill_hung(state.replicas[index], rank, summary)
            )
        if time.time() >= self._progress_due:
            self.record_progress()

    def _observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        if any(worker.uses_torch for worker in workers.values()):
            self._launcher.saw_torch()
        for worker in workers.values():
            for warning in worker.warnings:
                self._context.notify(warning)
            if worker.refusal and not self._context.state.ending:
                self._context.record(ev.Ending("failed", ConfigError.exit_code, worker.refusal))
        store = news.process(self._heartbeats, replica.hosts[0], keys.store_key(replica))
        if store and store.exit_code is not None:
            why = store.error or f"it {system.describe_exit(store.exit_code)}"
            self._context.notify(f"replica {replica.index} has lost its store: {why}")
        first = next((w for w in workers.values() if w.first_step is not None), None)
        if replica.step is None and first and first.first_step is not None:
            when = round(time.time() - first.first_step_ago, 3)
            self._context.record(ev.ReplicaJoined(replica.index, first.first_step, time=when))
        if self._missing(replica, workers) or any(
            w.failed_for is not None for w in workers.values()
        ):
            self._judge(replica, self._blame(replica))
        elif [worker.exit_code for worker in workers.values()] == [0] * len(replica.workers):
            self._judge(replica, self._finish(replica))

    def _judge(self, replica: Replica, verdict: Coroutine[Any, Any, ev.Event | None]) -> None:
        async def judge(incarnation: int) -> None:
            event = await verdict
            self._judging.discard(replica.index)
            if event and (replica.phase, replica.incarnation) == ("running", incarnation):
                self.record_progress()
                self._context.record(event)

        self._judging.add(replica.index)
        self._context.spawn(judge(replica.incarnation))

    async def _refresh(self, names: list[str]) -> bool:
        """Hear from these hosts now. False if one is lost, which explains more than any worker."""

        async def poll(name: str) -> None:
            await self._heartbeats.members[name].refresh()

        answers = await asyncio.gather(*map(poll, names), return_exceptions=True)
        return not any(answers)

    async def _blame(self, replica: Replica) -> ev.Event | None:
        if len(replica.workers) > 1:
            await asyncio.sleep(_SETTLE_SECONDS)
        has_news = await self._refresh(replica.hosts)
        if not has_news or failures.may_be_too_soon(self._workers(replica).values()):
            await asyncio.sleep(_RETRY_SECONDS)
            return None
        failed = {rank: w for rank, w in self._workers(replica).items() if w.failed_for is not None}
        if not failed:
            return self._vanished(replica)
        rank = failures.first_to_fail(failed)
        failure = failures.describe(failed[rank], replica.index, rank, replica.workers[rank].host)
        ago = failed[rank].failed_for or 0
        summary = failure.summary + failures.early_leavers(self._workers(replica), ago)
        return replace(failure, summary=summary, since=round(time.time() - ago, 3))

    def _missing(self, replica: Replica, workers: dict[int, ProcState]) -> list[ev.Worker]:
        """Those that their hosts, as last heard, do not have."""
        members = self._heartbeats.members
        absent = (worker for worker in replica.workers if worker.rank not in workers)
        return [w for w in absent if w.host in members and members[w.host].seen]

    def _vanished(self, replica: Replica) -> ev.Event | None:
        """An earlier supervisor may have stopped a worker, and died before anyone learnt of it."""
        for worker in self._missing(replica, self._workers(replica)):
            return ev.ReplicaFailed(replica.index, "host", worker.host, worker.rank, "is gone")
        return None

    async def _finish(self, replica: Replica) -> ev.Event:
        # The policy is about to compare the others' steps with this one's.
        others = [
            name
            for r in self._context.state.replicas
            if r.phase == "running"
            for name in r.hosts[:1]
        ]
        if not self._context.state.finished:
            await self._refresh([name for name in others if not self._heartbeats.is_overdue(name)])
        member = self._heartbeats.members.get(replica.hosts[0])
        return ev.ReplicaFinished(
            replica.index, torchft=bool(member and member.seen and member.seen.relayed)
        )

    async def _kill_hung(self, replica: Replica, rank: int, summary: str) -> ev.Event:
        key, name = keys.worker_key(replica, rank), replica.workers[rank].host
        worker, stacks = self._workers(replica)[rank], ""
        since = time.time() - (worker.stopped_for or worker.idle_for)
        with tolerate(log, f"kill the hung {key}", MeshError):
            host = self._heartbeats.host(name)
            if worker.has_script:
                stacks = await host.call(protocol.Stacks(key))
            await host.call(protocol.Signal(key, signal.SIGKILL))
        self._excused_at = self._context.clock()
        summary += failures.early_leavers(self._workers(replica), 0)
        return ev.ReplicaFailed(
            replica.index, "hang", name, rank, summary, stacks.strip(), round(since, 3)
        )

    def record_progress(self) -> None:
        """Often in a young run, once a minute in an old one, and before every verdict."""
        state, now = self._context.state, time.time()
        pause = max(_MIN_PROGRESS_SECONDS, _PROGRESS_SHARE * (now - state.created_at))
        self._progress_due = now + min(pause, _MAX_PROGRESS_SECONDS)
        steps = {
            index: step
            for index, step in self.steps().items()
            if state.replicas[index].step not in (None, step)
        }
        quorum = self.quorum()
        if steps or quorum > state.quorum:
            self._context.record(ev.Progress(steps, quorum))
