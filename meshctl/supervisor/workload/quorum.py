"""Following torchft's quorum: it gathers what `copies` decides on, and records the outcome."""

import asyncio
import dataclasses
import logging
import math
import time
from collections import deque

from msgspec.structs import replace

from meshctl import hostlist
from meshctl.diagnosis import stalls
from meshctl.remote.protocol import ProcState, QuorumMembership
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.policy import copies, evictions, lost_answers
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.workload import news, reaching
from meshctl.worker.watcher import BEAT_SECONDS

log = logging.getLogger(__name__)
_REMEMBERED = 64  # lost replicas; one matters only until the next quorum
_RETRY_SECONDS = 0.2


class Quorum:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats
        self._frontier = copies.Frontier()
        self._makeweights = copies.Makeweights(context.plan.join_timeout)
        self._ids: dict[tuple[int, int], str] = {}  # torchft's, by replica and incarnation
        self._lost: deque[str] = deque(maxlen=_REMEMBERED)
        self._evictions = evictions.Evictions(heartbeats.roster, context.plan.min_groups)
        self._trying: asyncio.Task[None] | None = None  # to reach the suspects
        self._broken: list[str] = []  # as in `_lost`, but only until a later quorum commits
        self._broken_in = 0

    def replicas(self) -> dict[int, ReplicaView]:
        """Those that may be running, and have lost no worker."""
        views = {}
        for replica in self._context.state.replicas:
            if replica.active:
                workers = news.workers(self._heartbeats, replica)
                if all(w.exit_code is None and w.failed_for is None for w in workers.values()):
                    views[replica.index] = self._view(replica, workers)
        # After a take-over, only the journal tells of a silent host. Its replica may be the latest.
        latest = max((view.committed_in or 0 for view in views.values()), default=0)
        for index, view in views.items():
            replica = self._context.state.replicas[index]
            if view.committed_in is None and replica.step is not None and replica.behind_at is None:
                views[index] = dataclasses.replace(view, committed_in=latest)
        return views

    def observe(self) -> None:
        """Record the replicas that the quorum has left behind, and those that have caught up."""
        context, members = self._context, self._heartbeats.members
        if not context.config.lighthouse:
            return
        live = (replica for replica in context.state.replicas if replica.live)
        workers = {replica.index: news.workers(self._heartbeats, replica) for replica in live}
        quorums = (w.committed_in for ranks in workers.values() for w in ranks.values())
        self._frontier.note(quorums, time.monotonic())
        self._note_the_dead()
        self._evict(workers)
        views = self.replicas()
        others = list(views.values())
        self._free_from_a_lost_answer(others, workers)
        for index, view in views.items():
            replica, member = context.state.replicas[index], members.get(view.hosts[0])
            if view.torchft_id:
                self._ids[index, replica.incarnation] = view.torchft_id
            step = news.furthest_step(workers[index].values())
            committed_in = [worker.committed_in for worker in workers[index].values()]
            if committed_in and self._frontier.takes_back(replica, step, committed_in):
                context.record(ev.ReplicaJoined(index, step, replica.source))
                continue
            if replica.behind_at is not None or member is None or self._is_uncounted(view):
                continue
            if self._frontier.leaves_behind(view, member.view.answered_poll_at, others):
                context.record(ev.ReplicaBehind(index, step))

    def _evict(self, workers: dict[int, dict[int, ProcState]]) -> None:
        context, now = self._context, time.monotonic()
        late = evictions.suspects(self._heartbeats.roster, now)
        if late and context.state.model_in_memory and (not self._trying or self._trying.done()):
            self._trying = context.spawn(self._try(late))
        views = self.replicas()
        for index, hosts in self._evictions.review(views, now).items():
            why = f"most voters cannot reach {hostlist.fold(hosts)}"
            context.record(ev.Notice(f"the quorum goes on without replica {index}, as {why}"))
            context.record(ev.ReplicaBehind(index, news.furthest_step(workers[index].values())))
            self._heartbeats.note_loss()
            self._lost.append(f"{views[index].torchft_id}\t{context.epoch}.{context.journal.seq}")

    def _free_from_a_lost_answer(
        self, replicas: list[ReplicaView], workers: dict[int, dict[int, ProcState]]
    ) -> None:
        state, members = self._context.state, self._heartbeats.members
        if self._frontier.quorum > self._broken_in:
            self._broken = []
        started = state.lighthouse
        if not (state.lighthouse_was_lost and isinstance(started, ev.LighthouseStarted)):
            return
        replaced_at = time.monotonic() - (time.time() - started.time)
        if self._broken or not (member := lost_answers.member_to_break(replicas, replaced_at)):
            return
        steps = (w.pace.step for own in workers.values() for w in own.values() if w.pace)
        due = replaced_at + stalls.patience(max(steps, default=None))
        if all(r.hosts[0] in members and members[r.hosts[0]].seen_at > due for r in replicas):
            log.info("the last lighthouse may have answered only some, so their group is broken")
            self._broken = [f"{member}\t{started.epoch}.{started.seq}"]
            self._broken_in = self._frontier.quorum

    async def _try(self, suspects: list[str]) -> None:
        timeout = self._context.config.recovery.host_timeout
        await reaching.try_suspects(self._heartbeats, suspects, timeout)
        self._context.changed.set()
        await asyncio.sleep(_RETRY_SECONDS)

    async def see_off(self, replica: Replica, patience: float) -> None:
        """Wait until the others have taken a step without a replica that is leaving."""
        state, last = self._context.state, self._frontier.quorum
        deadline = time.monotonic() + patience

        def is_over() -> bool:
            holders = sum(other.holds_the_model for other in state.replicas)
            if holders < state.plan.min_groups or self._is_beyond_stepping(replica):
                return True
            own = (w.committed_in or 0 for w in news.workers(self._heartbeats, replica).values())
            return self._frontier.quorum > max([last, *own]) or time.monotonic() > deadline

        await self._context.bell.until(is_over)

    def membership(self) -> tuple[str, QuorumMembership] | None:
        """The lighthouse's key, and what it is to be told."""
        state, heartbeats, evicted = self._context.state, self._heartbeats, self._evictions.out
        if not isinstance(state.lighthouse, ev.LighthouseStarted):
            return None
        everyone = [view for view in self.replicas().values() if view.torchft_id not in evicted]
        counted = [view for view in everyone if not self._is_uncounted(view)]
        may_be_held = self._frontier.is_held(counted) or any(
            view.committed_in is not None and self._is_uncounted(view) for view in everyone
        )
        model_is_lost = state.model_in_memory and not may_be_held  # and the journal has yet to say
        loss_is_untold = model_is_lost or heartbeats.has_unstored_loss()
        in_touch = heartbeats.roster.mandate.in_touch and not loss_is_untold
        wanted = copies.membership(counted, heartbeats.roster.overdue, in_touch=in_touch)
        ids = [*wanted.ids, *self._makeweights.ids(everyone, time.monotonic())]
        out = [*self._lost, *evicted]
        return keys.lighthouse_key(state), replace(
            wanted, ids=ids, out=out, leaving=self._leaving(), starting=self._starting()
        )

    def _starting(self) -> int:
        state = self._context.state
        if state.model_in_memory:
            return 0
        return sum(
            state.is_whole(r.group) and not state.updates.is_parked(r) for r in state.replicas
        )

    def _leaving(self) -> list[str]:
        replicas = self._context.state.replicas
        return [
            torchft_id
            for (index, _), torchft_id in self._ids.items()
            if replicas[index].phase == "stopping" and replicas[index].leaves_between_steps
        ]

    def lost(self) -> list[str]:
        """The replicas that no survivor is to wait for in a collective."""
        self._note_the_dead()
        return [*self._lost, *self._broken]

    def _note_the_dead(self) -> None:
        for replica in self._context.state.replicas:  # its host may have died with our predecessor
            if replica.live and replica.torchft_id and replica.torchft_id not in self._lost:
                self._ids.setdefault((replica.index, replica.incarnation), replica.torchft_id)
        for index, incarnation in list(self._ids):
            replica = self._context.state.replicas[index]
            if incarnation != replica.incarnation or self._is_beyond_stepping(replica):
                self._lost.append(self._ids.pop((index, incarnation)))

    def _is_beyond_stepping(self, replica: Replica) -> bool:
        """One that is being stopped may take a last step, and one that has finished has done so."""
        if not replica.live:
            return replica.phase == "idle"
        workers = news.workers(self._heartbeats, replica).values()
        has_its_hosts = all(name in self._heartbeats.members for name in replica.hosts)
        return not has_its_hosts or any(worker.failed_for is not None for worker in workers)

    def _view(self, replica: Replica, workers: dict[int, ProcState]) -> ReplicaView:
        seen = news.host(self._heartbeats, replica.hosts[0]) if 0 in workers else None
        quorums = [w.committed_in for w in workers.values() if w.committed_in is not None]
        joined_at, stepped_at = self._first_and_last_step(replica, workers)
        return ReplicaView(
            replica.hosts,
            uses_torchft=bool(seen and seen.relayed),
            torchft_id=seen.torchft_id if seen and not seen.torchft_quiet else None,
            committed_in=max(quorums, default=None) if replica.behind_at is None else None,
            joined_at=joined_at,
            stepped_at=stepped_at,
            is_waiting=any(
                w.busy_for < min(w.idle_for, 2 * BEAT_SECONDS) for w in workers.values()
            ),
        )

    def _first_and_last_step(
        self, replica: Replica, workers: dict[int, ProcState]
    ) -> tuple[float, float]:
        member = self._heartbeats.members.get(replica.hosts[0])
        if member is None or 0 not in workers or workers[0].step is None:
            return -math.inf, math.inf
        return member.seen_at - workers[0].first_step_ago, member.seen_at - workers[0].idle_for

    def _is_uncounted(self, view: ReplicaView) -> bool:
        """It uses no torchft, or its agent is of a release that does not learn its id."""
        seen = news.host(self._heartbeats, view.hosts[0])
        return seen is not None and seen.torchft_id is None
