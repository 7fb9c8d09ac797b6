"""Recording how far the replicas have come, at a rate that depends on neither ranks nor steps."""

import asyncio
import heapq
import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from meshctl import future
from meshctl.diagnosis.records import INFERRED
from meshctl.process_log import tolerate
from meshctl.remote.protocol import ProcState
from meshctl.store import events as ev
from meshctl.store import paces
from meshctl.store.paces import RankPace
from meshctl.store.records import Replica
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import news, updates
from meshctl.worker.reports import MAX_NUMBERS

log = logging.getLogger(__name__)
# Progress is recorded after each hundredth of the run's age, within these bounds.
_SHARE, _MIN_SECONDS, _MAX_SECONDS = 0.01, 1, 60
_MAX_GAPS = 4  # of one replica in one event; the longest are kept
_PACE_WEIGHT = 0.1  # of the newest reading in a rank's mean


class ProgressRecorder:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats
        self._due = 0.0
        self._latest: dict[int, tuple[int, int, float]] = {}  # an incarnation, its step, and when
        self._gaps: dict[int, list[ev.Gap]] = defaultdict(list)
        self._pauses_seen: dict[int, tuple[int, int]] = {}  # an incarnation, and how many
        self._paces: dict[tuple[int, int], RankPace] = {}
        self._storing: asyncio.Task[None] | None = None

    def _live(self) -> Iterable[tuple[Replica, dict[int, ProcState]]]:
        for replica in self._context.state.replicas:
            if replica.live:
                yield replica, news.workers(self._heartbeats, replica)

    def observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        stepped = {rank: worker for rank, worker in workers.items() if worker.step is not None}
        if not (stepped and updates.steps_count(self._context.state, replica, workers.values())):
            return
        # Often rank 0 alone calls `progress`, whose numbers may differ from those we infer.
        stepped = {rank: w for rank, w in stepped.items() if w.source not in INFERRED} or stepped
        self._record_joining(replica, stepped)
        rank = max(stepped, key=lambda rank: stepped[rank].step or 0)
        step, known = stepped[rank].step or 0, self._latest.get(replica.index)
        if known is None or known[:2] != (replica.incarnation, step):
            ago = stepped[rank].step_ago
            when = self._time_of(replica, rank, stepped[rank].idle_for if ago is None else ago)
            self._latest[replica.index] = replica.incarnation, step, when
        self._note_gaps(replica, *next(iter(stepped.items())))

    def _time_of(self, replica: Replica, rank: int, ago: float) -> float:
        """On our own clock, from the time since then that its agent gave."""
        heard_at = self._heartbeats.members[replica.workers[rank].host].seen_at
        return round(time.time() - (time.monotonic() - heard_at) - ago, 3)

    def _record_joining(self, replica: Replica, stepped: dict[int, ProcState]) -> None:
        """Again if the script turns out to report steps, whose numbers may be others."""
        rank, worker = next(iter(stepped.items()))
        is_news = replica.step is None or (
            replica.source in INFERRED and worker.source not in INFERRED
        )
        if is_news and worker.first_step is not None and replica.phase == "running":
            when = self._time_of(replica, rank, worker.first_step_ago)
            seen = news.host(self._heartbeats, replica.hosts[0])
            name = seen.torchft_id if seen else None
            joined = ev.ReplicaJoined(
                replica.index, worker.first_step, worker.source, name, time=when
            )
            self._context.record(joined)
            if not self._context.state.quorum or self._context.state.updates.under_way:
                self._due = 0  # an update goes by the quorum, and by the steps that follow

    def _note_gaps(self, replica: Replica, rank: int, worker: ProcState) -> None:
        incarnation, seen = self._pauses_seen.get(replica.index, (-1, 0))
        for pause in worker.pauses:
            if incarnation != replica.incarnation or pause.number > seen:
                end = self._time_of(replica, rank, pause.ago)
                gap = ev.Gap(replica.index, round(end - pause.seconds, 3), end, pause.was_held)
                gaps = [*self._gaps[replica.index], gap]
                self._gaps[replica.index] = heapq.nlargest(
                    _MAX_GAPS, gaps, lambda g: g.end - g.start
                )
                self._pauses_seen[replica.index] = replica.incarnation, pause.number

    def quorum(self) -> int:
        replicas = self._context.state.replicas
        workers = (w for r in replicas for w in news.workers(self._heartbeats, r).values())
        return max((worker.quorum or 0 for worker in workers), default=0)

    def now(self) -> ev.Progress:
        """Of the replicas that have joined, with the gaps that are yet to be recorded."""
        workers: list[ProcState] = []
        for replica, own in self._live():
            self.observe(replica, own)
            workers += own.values()
        replicas = self._context.state.replicas
        latest = {
            index: (step, when)
            for index, (incarnation, step, when) in self._latest.items()
            if replicas[index].incarnation == incarnation and replicas[index].step is not None
        }
        step_times = [worker.pace.step for worker in workers if worker.pace]
        return ev.Progress(
            {index: step for index, (step, _) in latest.items()},
            self.quorum(),
            {index: when for index, (_, when) in latest.items()},
            round(statistics.median(step_times), 6) if step_times else None,
            [gap for gaps in self._gaps.values() for gap in gaps],
            _means(workers),
            time=round(time.time(), 3),
        )

    def record_if_due(self) -> None:
        if time.time() >= self._due:
            self.record()

    def record(self) -> None:
        """Often in a young run, once a minute in an old one, and before every verdict."""
        state, now = self._context.state, self.now()
        pause = max(_MIN_SECONDS, _SHARE * (now.time - state.created_at))
        self._due = now.time + min(pause, _MIN_SECONDS if state.updates.under_way else _MAX_SECONDS)
        steps = {
            index: step for index, step in now.steps.items() if state.replicas[index].step != step
        }
        if steps or now.gaps or now.quorum > state.quorum:
            self._gaps.clear()
            times = {index: now.times[index] for index in steps}
            self._context.record(replace(now, steps=steps, times=times))
            self._average_paces()
            if self._storing is None or self._storing.done():
                self._storing = self._context.spawn(self._store_paces())

    def paces(self) -> list[RankPace]:
        """As they are now."""
        return [
            RankPace(
                replica.index, rank, replica.workers[rank].host, pace.step, pace.busy, pace.loading
            )
            for replica, workers in self._live()
            for rank, worker in workers.items()
            if (pace := worker.pace)
        ]

    def _average_paces(self) -> None:
        for new in self.paces():
            old = self._paces.get((new.replica, new.rank))
            if old and old.host == new.host and old.busy is not None:
                busy = old.busy if new.busy is None else _blend(old.busy, new.busy)
                step, loading = _blend(old.step, new.step), _blend(old.loading, new.loading)
                new = replace(new, step=step, busy=busy, loading=loading)
            self._paces[new.replica, new.rank] = new

    async def _store_paces(self) -> None:
        with tolerate(log, "store the ranks' step times", OSError):
            await future.in_thread(paces.write, self._context.folder, list(self._paces.values()))


def _blend(old: float, new: float) -> float:
    return round(old + _PACE_WEIGHT * (new - old), 6)


def _means(workers: Iterable[ProcState]) -> dict[str, float | None]:
    values: dict[str, list[float | None]] = defaultdict(list)
    for worker in workers:
        for name, value in worker.numbers.items():
            values[name].append(value)
    return {name: _mean(each) for name, each in list(values.items())[:MAX_NUMBERS]}


def _mean(values: list[float | None]) -> float | None:
    """To six digits. None stands for a number that is not finite, in the result too."""
    if None in values:
        return None
    mean = sum((value or 0) / len(values) for value in values)  # a plain sum could overflow
    return float(f"{mean:.6g}")
