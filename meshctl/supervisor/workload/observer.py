"""Telling the policy what becomes of the workers and the lighthouse, and killing hung workers."""

import asyncio
import contextlib
import math
import signal
import time
from collections.abc import Coroutine
from typing import Any

from meshctl import system
from meshctl.errors import MeshError
from meshctl.remote import protocol
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.state import Replica
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.heartbeats import Roster
from meshctl.supervisor.workload import failures, launch

_SETTLE_SECONDS = 0.03  # for the report of a first cause to overtake those of its consequences


class Observer:
    def __init__(self, ledger: Ledger, roster: Roster, launcher: launch.Launcher) -> None:
        self._ledger, self._roster, self._launcher = ledger, roster, launcher
        self._judging: set[int] = set()
        self._hang_killed_at = -math.inf
        self._progress_due = 0.0

    def _workers(self, replica: Replica) -> dict[int, ProcState]:
        """The latest news of each rank that there is news of."""
        found = {}
        for worker in replica.workers:
            link = self._roster.links.get(worker.host)
            if (
                link
                and link.seen
                and (proc := link.seen.procs.get(launch.worker_key(replica, worker.rank)))
            ):
                found[worker.rank] = proc
        return found

    def steps(self) -> dict[int, int]:
        running = (replica for replica in self._ledger.state.replicas if replica.phase == "running")
        seen = {
            r.index: [w.step for w in self._workers(r).values() if w.step is not None]
            for r in running
        }
        return {index: max(steps) for index, steps in seen.items() if steps}

    def quorum(self) -> int:
        replicas = self._ledger.state.replicas
        return max((w.quorum or 0 for r in replicas for w in self._workers(r).values()), default=0)

    def observe(self) -> None:
        ledger, state = self._ledger, self._ledger.state
        if isinstance(state.lighthouse, ev.LighthouseStarted):
            link = self._roster.links.get(state.lighthouse.host)
            proc = link.seen.procs.get(launch.lighthouse_key(state)) if link and link.seen else None
            if proc and proc.exit_code is not None:
                ledger.record(ev.LighthouseLost(f"it {system.describe_exit(proc.exit_code)}"))
            elif link and proc and proc.stopped_for > ledger.config.recovery.host_timeout:
                ledger.record(ev.LighthouseLost("it was stopped by a signal"))
                ledger.run(link.host.stop([launch.lighthouse_key(state)], 0))
        everyone: dict[tuple[int, int], ProcState] = {}
        for replica in state.replicas:
            if replica.phase == "running" and replica.index not in self._judging:
                workers = self._workers(replica)
                self._observe(replica, workers)
                if not any(map(self._roster.is_overdue, replica.hosts)):
                    everyone |= {(replica.index, rank): w for rank, w in workers.items()}
        calm = ledger.clock() - self._hang_killed_at
        if (hang := failures.stuck(everyone, ledger.config.recovery, calm)) and not self._judging:
            (index, rank), summary = hang
            self._judge(
                state.replicas[index], self._kill_hung(state.replicas[index], rank, summary)
            )
        if time.time() >= self._progress_due:
            self.record_progress()

    def _observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        if any(worker.uses_torch for worker in workers.values()):
            self._launcher.saw_torch()
        first = next((w for w in workers.values() if w.first_step is not None), None)
        if replica.step is None and first and first.first_step is not None:
            when = round(time.time() - first.first_step_ago, 3)
            self._ledger.record(ev.ReplicaJoined(replica.index, first.first_step, time=when))
        if any(worker.failed_for is not None for worker in workers.values()):
            self._judge(replica, self._blame(replica))
        elif [worker.exit_code for worker in workers.values()] == [0] * len(replica.workers):
            self._judge(replica, self._finish(replica))

    def _judge(self, replica: Replica, verdict: Coroutine[Any, Any, ev.Event | None]) -> None:
        async def judge(incarnation: int) -> None:
            event = await verdict
            self._judging.discard(replica.index)
            if event and (replica.phase, replica.incarnation) == ("running", incarnation):
                self.record_progress()
                self._ledger.record(event)

        self._judging.add(replica.index)
        self._ledger.run(judge(replica.incarnation))

    async def _refresh(self, names: list[str]) -> bool:
        """Hear from these hosts now. False if one is lost, which explains more than any worker."""

        async def poll(name: str) -> None:
            link = self._roster.links[name]
            self._roster.hear(link, await link.host.call(protocol.Poll(self._ledger.epoch), None))

        answers = await asyncio.gather(*map(poll, names), return_exceptions=True)
        return not any(answers)

    async def _blame(self, replica: Replica) -> ev.Event | None:
        if len(replica.workers) > 1:
            await asyncio.sleep(_SETTLE_SECONDS)
        if not await self._refresh(replica.hosts):
            await asyncio.sleep(0.05)
            return None
        failed = {rank: w for rank, w in self._workers(replica).items() if w.failed_for is not None}
        if not failed:
            return None
        # A peer can see a killed worker's sockets close before its own agent sees it end.
        rank = max(failed, key=lambda r: (failed[r].failed_for or 0) + (not failed[r].error))
        since = round(time.time() - (failed[rank].failed_for or 0), 3)
        kind, summary, detail = failures.describe(failed[rank])
        return ev.ReplicaFailed(
            replica.index, kind, replica.workers[rank].host, rank, summary, detail, since
        )

    async def _finish(self, replica: Replica) -> ev.Event:
        # The policy is about to compare the others' steps with this one's.
        others = [
            name
            for r in self._ledger.state.replicas
            if r.phase == "running"
            for name in r.hosts[:1]
        ]
        if not self._ledger.state.finished:
            await self._refresh([name for name in others if name in self._roster.links])
        link = self._roster.links.get(replica.hosts[0])
        return ev.ReplicaFinished(
            replica.index, torchft=bool(link and link.seen and link.seen.relayed)
        )

    async def _kill_hung(self, replica: Replica, rank: int, summary: str) -> ev.Event:
        key, name = launch.worker_key(replica, rank), replica.workers[rank].host
        worker, stacks = self._workers(replica)[rank], ""
        since = time.time() - (worker.stopped_for or worker.idle_for)
        with contextlib.suppress(MeshError):
            host = self._roster.host(name)
            if self._launcher.has_shim:
                stacks = await host.call(protocol.Stacks(key))
            await host.call(protocol.Signal(key, signal.SIGKILL))
        self._hang_killed_at = self._ledger.clock()
        return ev.ReplicaFailed(
            replica.index, "hang", name, rank, summary, stacks.strip(), round(since, 3)
        )

    def record_progress(self) -> None:
        """Often in a young run, once a minute in an old one, and before every verdict."""
        state, now = self._ledger.state, time.time()
        self._progress_due = now + min(60, max(2, (now - state.created_at) / 100))
        steps = {
            index: step
            for index, step in self.steps().items()
            if state.replicas[index].step not in (None, step)
        }
        if steps or self.quorum() > state.quorum:
            self._ledger.record(ev.Progress(steps, self.quorum()))
