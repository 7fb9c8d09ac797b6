"""Warning of a run that stands still, and ending a hang with the evidence saved."""

import asyncio
import logging
import math
import signal
import time
from collections.abc import Callable, Coroutine
from typing import Any

from msgspec.structs import replace

from meshctl.diagnosis import stalls
from meshctl.diagnosis.results import Diagnosis
from meshctl.diagnosis.stalls import Stall
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import causes, failures, news, timeouts
from meshctl.supervisor.workload.evidence import Evidence, replicas_of

log = logging.getLogger(__name__)
_FIRST_LOOK_SECONDS = 3  # of standing still
# The pause between two looks is this share of the stall, within bounds.
_LOOK_SHARE, _MIN_LOOK_SECONDS, _MAX_LOOK_SECONDS = 0.15, 1, 60

Judge = Callable[[Replica, Coroutine[Any, Any, ev.Event | None]], None]


class Hangs:
    """`judge` records the event that a coroutine returns, if the replica still runs by then."""

    def __init__(
        self, context: Context, heartbeats: Heartbeats, evidence: Evidence, judge: Judge
    ) -> None:
        self._context, self._heartbeats = context, heartbeats
        self._evidence, self._judge = evidence, judge
        self._excused_at = -math.inf
        self._look_due = 0.0
        self._examining: asyncio.Task[None] | None = None
        self._stall: Stall | None = None  # by the last look, until the run moves
        self._stall_began = 0.0

    def observe(self, replicas: dict[int, dict[int, ProcState]], *, may_judge: bool) -> None:
        """`replicas` has the workers of those that run, and whose hosts are all heard."""
        context = self._context
        hosts = (name for r in context.state.replicas if r.active for name in r.hosts)
        if any(map(self._heartbeats.is_overdue, hosts)):
            self._excused_at = context.clock()  # whoever waits for that host is not hung
        still = {index for index, workers in replicas.items() if _stands_still(workers)}
        moving = [i for i in replicas.keys() - still if context.state.replicas[i].stall]
        if moving:
            context.record(ev.Unstalled(sorted(moving)))
        if replicas and not still:
            self._stall, self._look_due = None, 0
        if not may_judge or (self._examining and not self._examining.done()):
            return
        is_due = still and self._calm() > _FIRST_LOOK_SECONDS and context.clock() >= self._look_due
        if stuck := timeouts.stuck(replicas, context.plan, self._calm()):
            self._examining = context.spawn(self._end_a_timeout(stuck[0]))
        elif is_due:
            self._examining = context.spawn(self._examine())

    def _calm(self) -> float:
        """Seconds since workers last had an excuse to stand still: a silent host, or a kill."""
        return self._context.clock() - self._excused_at

    def _stuck(self) -> tuple[int, int, str] | None:
        running = self._evidence.running()
        heard = (r for r in running if not any(map(self._heartbeats.is_overdue, r.hosts)))
        replicas = {r.index: news.workers(self._heartbeats, r) for r in heard}
        return timeouts.stuck(replicas, self._context.plan, self._calm())

    async def _end_a_timeout(self, index: int) -> None:
        """Only the replicas that train with this one can be what it waits for."""
        team = {index}
        if self._context.state.replicas[index].source == "torchft":
            team |= {each.index for each in self._evidence.running() if each.step is not None}
        stall = await self._evidence.judge(may_interrupt=True, only=team)
        stuck = self._stuck()
        if stuck and stuck[0] in team:  # and it has not gone on meanwhile
            self._end(stall, *stuck)

    async def _examine(self) -> None:
        context, earlier = self._context, self._stall
        stall = await self._evidence.judge(may_interrupt=False)
        symptom = timeouts.beyond_doubt(stall, earlier, context.plan)
        pause = min(max(_LOOK_SHARE * stall.seconds, _MIN_LOOK_SECONDS), _MAX_LOOK_SECONDS)
        self._look_due = context.clock() + pause
        self._stall, self._stall_began = stall, time.time() - stall.seconds
        if not (symptom or (stall.is_alarming and self._untold(stall))):
            return
        lasted, stall = stall.seconds, await self._evidence.judge(may_interrupt=True)
        if stall.holdup is None or stall.seconds < lasted or self._calm() < _FIRST_LOOK_SECONDS:
            return
        if symptom:
            first = (stall.holdup.suspects or stall.holdup.waiters)[0]
            self._end(stall, first.replica, first.rank, symptom)
        elif stall.is_alarming:
            self._warn(stall)

    def _untold(self, stall: Stall) -> list[int]:
        involved = (*stall.holdup.suspects, *stall.holdup.waiters) if stall.holdup else ()
        return [i for i in replicas_of(involved) if not self._context.state.replicas[i].stall]

    def _warn(self, stall: Stall) -> None:
        if replicas := self._untold(stall):
            found = causes.with_stalled_paths(stall.diagnosis, self._context.state.hosts)
            self._context.record(ev.Stalled(replicas, round(self._stall_began, 3), found))

    def save(self) -> None:
        """The workers are about to be stopped, so keep what the last look found."""
        failed = (replica.last_failure for replica in self._context.state.replicas)
        is_explained = any(each and each.time > self._stall_began for each in failed)
        if self._stall and self._stall.diagnosis.verdict == "hung" and not is_explained:
            self._warn(self._stall)
        self._stall = None

    def explain(self, failure: ev.ReplicaFailed) -> ev.ReplicaFailed:
        """When a collective times out, the first rank to fail is one that was kept waiting."""
        stall, told = self._stall, self._context.state.replicas[failure.replica].stall
        waiters = stall.holdup.waiters if stall and stall.holdup else []
        has_waited = any((r.replica, r.rank) == (failure.replica, failure.rank) for r in waiters)
        if not (stall and has_waited and failures.is_a_timeout(failure)):
            return failure
        self._stall = None
        summary = f"hung, until rank {failure.rank} {failure.summary}"
        hang = replace(failure, kind="hang", summary=summary, since=round(self._stall_began, 3))
        return _blamed(hang, told.diagnosis if told else stall.diagnosis)

    def _end(self, stall: Stall, index: int, rank: int, symptom: str) -> None:
        """The timer that ran out first may be that of a rank that only waits."""
        holdup = stall.holdup
        suspects = [(each.replica, each.rank) for each in holdup.suspects] if holdup else []
        if suspects and (index, rank) not in suspects:
            index, rank = suspects[0]
        replica = self._context.state.replicas[index]
        self._stall, self._excused_at = None, self._context.clock()
        if replica.phase == "running" and rank in news.workers(self._heartbeats, replica):
            self._judge(replica, self._kill(replica, rank, symptom, stall))

    async def _kill(self, replica: Replica, rank: int, symptom: str, stall: Stall) -> ev.Event:
        key, name = keys.worker_key(replica, rank), replica.workers[rank].host
        workers = news.workers(self._heartbeats, replica)
        worker, threads = workers[rank], ""
        since = time.time() - (worker.still_for if worker.step_ago is None else worker.step_ago)
        with tolerate(log, f"kill the hung {key}", MeshError):
            host = self._heartbeats.host(name)
            if worker.has_script:
                threads = await host.call(protocol.Stacks(key))
            await host.call(protocol.Signal(key, signal.SIGKILL))
        self._excused_at = self._context.clock()
        summary = symptom + failures.early_leavers(workers, 0)
        hang = ev.ReplicaFailed(
            replica.index, "hang", name, rank, summary, threads.strip(), round(since, 3)
        )
        has_seen = stall.holdup and any(
            r.sight for r in (*stall.holdup.suspects, *stall.holdup.waiters)
        )
        return _blamed(hang, stall.diagnosis) if has_seen else hang


def _stands_still(workers: dict[int, ProcState]) -> bool:
    """Nothing can be learnt of a worker without a watcher, unless another waits for it."""
    for worker in workers.values():
        if worker.is_watched and worker.exit_code is None:
            patience = stalls.patience(worker.pace.step if worker.pace else None)
            if worker.still_for > max(_FIRST_LOOK_SECONDS, patience):
                return True
    return False


def _blamed(hang: ev.ReplicaFailed, diagnosis: Diagnosis) -> ev.ReplicaFailed:
    """With the culprit's rank and host, or with none."""
    hang = replace(hang, diagnosis=replace(diagnosis, verdict="hung"))
    culprits = [culprit for culprit in diagnosis.culprits if culprit.replica == hang.replica]
    if len(culprits) != 1:
        return replace(hang, host="", rank=None, summary=f"{hang.summary}; {diagnosis.summary}")
    (culprit,) = culprits
    summary = hang.summary + (f"; it was in {culprit.where}" if culprit.where else "")
    return replace(hang, host=culprit.host, rank=culprit.rank, summary=summary)
