"""Telling the policy what becomes of the workers and the lighthouse."""

import asyncio
import time
from collections.abc import Coroutine
from typing import Any

from msgspec.structs import replace

from meshctl import system
from meshctl.diagnosis.results import Diagnosis
from meshctl.errors import ConfigError
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import causes, failures, inquiry, news, updates
from meshctl.supervisor.workload.evidence import Evidence
from meshctl.supervisor.workload.hangs import Hangs
from meshctl.supervisor.workload.losses import Losses
from meshctl.supervisor.workload.progress import ProgressRecorder
from meshctl.supervisor.workload.python import WorkersPython
from meshctl.supervisor.workload.stragglers import Stragglers

_SETTLE_SECONDS = 0.03  # for the report of a first cause to overtake those of its consequences
_RETRY_SECONDS = 0.05
_UNDECIDED_SECONDS = 0.25


class Observer:
    def __init__(self, context: Context, heartbeats: Heartbeats, python: WorkersPython) -> None:
        self._context, self._heartbeats, self._python = context, heartbeats, python
        self._judging: set[int] = set()
        self._evidence = Evidence(context, heartbeats)
        self._hangs = Hangs(context, heartbeats, self._evidence, self._judge)
        self._stragglers, self._losses = Stragglers(context, self._evidence), Losses(context)
        self.progress = ProgressRecorder(context, heartbeats)

    def _workers(self, replica: Replica) -> dict[int, ProcState]:
        return news.workers(self._heartbeats, replica)

    async def why(self) -> Diagnosis:
        stall = await self._evidence.judge(may_interrupt=True)
        found, slowness = stall.diagnosis, self._stragglers.current
        if found.verdict == "healthy" and slowness:
            return Diagnosis("slow", slowness.summary, slowness.culprits, found.stacks)
        return causes.with_stalled_paths(found, self._context.state.hosts)

    def before_a_stop(self) -> None:
        """Record what the workers can no longer tell afterwards."""
        self.progress.record()
        self._hangs.save()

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
        state = self._context.state
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            self._observe_lighthouse(state.lighthouse.host)
        heard: dict[int, dict[int, ProcState]] = {}
        for replica in state.replicas:
            if replica.phase == "running" and replica.index not in self._judging:
                workers = self._workers(replica)
                self._observe(replica, workers)
                if not any(map(self._heartbeats.is_overdue, replica.hosts)):
                    heard[replica.index] = workers
        heard = {index: workers for index, workers in heard.items() if index not in self._judging}
        self._hangs.observe(heard, may_judge=not self._judging)
        self._stragglers.observe(heard)
        self.progress.record_if_due()

    def _observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        if any(worker.uses_torch for worker in workers.values()):
            self._python.saw_torch()
        for worker in workers.values():
            for warning in worker.warnings:
                self._context.notify(warning)
        if refusal := next((worker.refusal for worker in workers.values() if worker.refusal), ""):
            if self._context.state.updates.is_doubted(replica):
                summary = f"cannot run its command: {refusal}"
                self._context.record(ev.ReplicaFailed(replica.index, "exit", "", None, summary))
                return
            if not self._context.state.ending:
                self._context.record(ev.Ending("failed", ConfigError.exit_code, refusal))
        store = news.process(self._heartbeats, replica.hosts[0], keys.store_key(replica))
        if store and store.exit_code is not None:
            why = store.error or f"it {system.describe_exit(store.exit_code)}"
            self._context.notify(f"replica {replica.index} has lost its store: {why}")
        self.progress.observe(replica, workers)
        self._losses.observe(replica, workers)
        has_failed = any(worker.failed_for is not None for worker in workers.values())
        if has_failed or self._missing(replica, workers):
            self._judge(replica, self._blame(replica))
        elif [worker.exit_code for worker in workers.values()] == [0] * len(replica.workers):
            self._judge(replica, self._finish(replica))

    def _judge(self, replica: Replica, verdict: Coroutine[Any, Any, ev.Event | None]) -> None:
        async def judge(incarnation: int) -> None:
            event = await verdict
            if isinstance(event, ev.ReplicaFailed):
                event = await inquiry.explain(event, self._context.state, self._heartbeats)
            self._judging.discard(replica.index)
            if event and (replica.phase, replica.incarnation) == ("running", incarnation):
                self.progress.record()
                self._context.record(event)

        if replica.index in self._judging:  # it has failed while we looked into its hang
            return verdict.close()
        self._judging.add(replica.index)
        self._context.spawn(judge(replica.incarnation))
        return None

    async def _refresh(self, names: list[str], *, look: bool = False) -> bool:
        """Hear from these hosts now. False if one is lost, which explains more than any worker."""

        async def poll(name: str) -> None:
            await self._heartbeats.members[name].refresh(look=look)

        errors = await asyncio.gather(*map(poll, names), return_exceptions=True)
        return not any(errors)

    async def _blame(self, replica: Replica) -> ev.Event | None:
        if len(replica.workers) > 1:
            await asyncio.sleep(_SETTLE_SECONDS)
        has_news = await self._refresh(replica.hosts, look=True)
        if not has_news or failures.may_be_too_soon(self._workers(replica).values()):
            await asyncio.sleep(_RETRY_SECONDS)
            return None
        failed = {rank: w for rank, w in self._workers(replica).items() if w.failed_for is not None}
        if not failed:
            return self._vanished(replica)
        rank = failures.first_to_fail(failed)
        failure = failures.describe(failed[rank], replica.index, rank, replica.workers[rank].host)
        ago = failed[rank].failed_for or 0
        leavers = failures.early_leavers(self._workers(replica), ago)
        since = round(time.time() - ago, 3)
        failure = replace(failure, summary=failure.summary + leavers, since=since)
        return failure if leavers else self._hangs.explain(failure)

    def _missing(self, replica: Replica, workers: dict[int, ProcState]) -> list[ev.Worker]:
        """Those that their hosts, as last heard, do not have."""
        members = self._heartbeats.members
        absent = (worker for worker in replica.workers if worker.rank not in workers)
        return [w for w in absent if w.host in members and members[w.host].seen]

    def _vanished(self, replica: Replica) -> ev.Event | None:
        """An earlier supervisor may have stopped a worker, and died before anyone learnt of it."""
        missing = self._missing(replica, self._workers(replica))
        if not missing:
            return None
        return ev.ReplicaFailed(replica.index, "host", missing[0].host, missing[0].rank, "is gone")

    async def _finish(self, replica: Replica) -> ev.Event | None:
        # The policy is about to compare the others' steps with this one's.
        others = [
            name
            for r in self._context.state.replicas
            if r.phase == "running"
            for name in r.hosts[:1]
        ]
        if not self._context.state.finished:
            await self._refresh([name for name in others if not self._heartbeats.is_overdue(name)])
        state, seen = self._context.state, news.host(self._heartbeats, replica.hosts[0])
        workers = {r.index: self._workers(r).values() for r in state.replicas}
        end = updates.end_of(state, replica, workers, torchft=bool(seen and seen.relayed))
        if end is None:
            await asyncio.sleep(_UNDECIDED_SECONDS)
        return end
