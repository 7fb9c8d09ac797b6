"""Gathering what `diagnosis` judges: the ranks' records, and looks into their processes."""

import asyncio
import logging
import time
from collections.abc import Collection, Iterable, Mapping

from msgspec.structs import replace

from meshctl import future
from meshctl.diagnosis import stalls
from meshctl.diagnosis.records import Rank, Sight
from meshctl.diagnosis.stalls import Stall
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.protocol import ProcState
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.workload import news

log = logging.getLogger(__name__)
_LOOK_SECONDS = 8  # for a host to answer


class Evidence:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats

    def running(self, only: Collection[int] | None = None) -> list[Replica]:
        replicas = (r for r in self._context.state.replicas if only is None or r.index in only)
        return [replica for replica in replicas if replica.phase == "running"]

    def ranks(self, replica: Replica, sights: Mapping[str, Sight] | None = None) -> list[Rank]:
        found = []
        for rank, worker in news.workers(self._heartbeats, replica).items():
            host = replica.workers[rank].host
            sight = sights.get(keys.worker_key(replica, rank)) if sights else None
            if sight and sight.place not in (None, (rank, len(replica.workers))):
                sight = _without_members(sight)
            found.append(_record(replica, rank, worker, self._silence_of(host), sight))
        return found

    def _silence_of(self, host: str) -> float:
        if not self._heartbeats.is_overdue(host):
            return 0
        return time.monotonic() - self._heartbeats.members[host].seen_at

    async def judge(self, *, may_interrupt: bool, only: Collection[int] | None = None) -> Stall:
        """Look into every running worker.

        Without `may_interrupt` no signal is sent, at the price of some stacks.
        """
        before = [rank for replica in self.running(only) for rank in self.ranks(replica)]
        patience, sights = stalls.patience(stalls.usual_step(before)), {}
        hosts = {name: replica for replica in self.running(only) for name in replica.hosts}

        async def look(name: str, replica: Replica) -> None:
            with tolerate(log, f"look into the workers on {name}", MeshError, TimeoutError):
                async with asyncio.timeout(_LOOK_SECONDS):
                    sights.update(await self._look(name, replica, patience, may_interrupt))

        heard = (name for name in hosts if not self._heartbeats.is_overdue(name))
        await future.together(look(name, hosts[name]) for name in heard)
        ranks = [rank for replica in self.running(only) for rank in self.ranks(replica, sights)]
        with_replicas = len(self._context.state.replicas) > 1
        return await future.in_thread(lambda: stalls.judge(ranks, with_replicas=with_replicas))

    async def _look(
        self, name: str, replica: Replica, patience: float, may_interrupt: bool
    ) -> dict[str, Sight]:
        member = self._heartbeats.members.get(name)
        if member is None:
            return {}
        await member.refresh()
        prefix, procs = keys.workers_prefix(replica), member.seen.procs if member.seen else {}
        live = {k: p for k, p in procs.items() if k.startswith(prefix) and p.exit_code is None}
        stalled = [key for key, proc in live.items() if proc.still_for >= patience / 2]
        return await member.host.call(protocol.Look(list(live), stalled, may_interrupt), None)


def _record(
    replica: Replica, rank: int, worker: ProcState, silence: float, sight: Sight | None
) -> Rank:
    since_commit = (worker.step_ago or 0) if worker.source == "torchft" else 0
    return Rank(
        replica.index,
        rank,
        replica.workers[rank].host,
        still_for=worker.still_for + silence,
        discarding_for=since_commit if worker.idle_for < since_commit else 0,
        has_stepped=worker.step is not None,
        has_left=worker.exit_code is not None,
        is_over=worker.over_for is not None,
        is_stopped=worker.stopped_for > 0,
        phase=None if worker.phase_ago else worker.phase,
        pace=worker.pace,
        sight=sight,
    )


def _without_members(sight: Sight) -> Sight:
    """The worker has made a world of its own, whose ranks are not the replica's."""
    return replace(sight, groups=tuple(replace(group, size=0) for group in sight.groups))


def replicas_of(ranks: Iterable[Rank]) -> list[int]:
    return sorted({rank.replica for rank in ranks})
