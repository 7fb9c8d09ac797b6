"""Following torchft's quorum: it gathers what `copies` decides on, and records the outcome."""

import dataclasses
import math
import time
from collections import deque

from meshctl.remote.protocol import ProcState, QuorumMembership
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor import keys
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.policy import copies
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.workload import news

_REMEMBERED = 64  # lost replicas; one matters only until the next quorum


class Quorum:
    def __init__(self, context: Context, heartbeats: Heartbeats) -> None:
        self._context, self._heartbeats = context, heartbeats
        self._frontier = copies.Frontier()
        self._makeweights = copies.Makeweights(context.plan.join_timeout)
        self._ids: dict[tuple[int, int], str] = {}  # torchft's, by replica and incarnation
        self._lost: deque[str] = deque(maxlen=_REMEMBERED)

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
        views = self.replicas()
        others = list(views.values())
        for index, view in views.items():
            replica, member = context.state.replicas[index], members.get(view.hosts[0])
            if view.torchft_id:
                self._ids[index, replica.incarnation] = view.torchft_id
            step = max((worker.step or 0 for worker in workers[index].values()), default=0)
            if replica.behind_at is not None:
                if step > replica.behind_at:
                    context.record(ev.ReplicaJoined(index, step))
                continue
            if member is None or self._is_uncounted(view):
                continue
            if self._frontier.leaves_behind(view, member.view.answered_poll_at, others):
                context.record(ev.ReplicaBehind(index, step))

    def membership(self) -> tuple[str, QuorumMembership] | None:
        """The lighthouse's key, and what it is to be told."""
        state, heartbeats = self._context.state, self._heartbeats
        if not isinstance(state.lighthouse, ev.LighthouseStarted):
            return None
        everyone = list(self.replicas().values())
        counted = [view for view in everyone if not self._is_uncounted(view)]
        may_be_held = self._frontier.is_held(counted) or any(
            view.committed_in is not None and self._is_uncounted(view) for view in everyone
        )
        loss_is_untold = (
            state.model_in_memory and not may_be_held
        ) or heartbeats.has_unstored_loss()
        in_touch = heartbeats.roster.mandate.in_touch and not loss_is_untold
        wanted = copies.membership(counted, heartbeats.roster.overdue, in_touch=in_touch)
        ids = [*wanted.ids, *self._makeweights.ids(everyone, time.monotonic())]
        return keys.lighthouse_key(state), QuorumMembership(ids, wanted.hold)

    def lost(self) -> list[str]:
        """The ids of replicas that can take part in no further collective."""
        for index, incarnation in list(self._ids):
            replica = self._context.state.replicas[index]
            if incarnation != replica.incarnation or self._is_beyond_stepping(replica):
                self._lost.append(self._ids.pop((index, incarnation)))
        return list(self._lost)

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
        return ReplicaView(
            replica.hosts,
            uses_torchft=bool(seen and seen.relayed),
            torchft_id=seen.torchft_id if seen and not seen.torchft_quiet else None,
            committed_in=max(quorums, default=None) if replica.behind_at is None else None,
            stepped_at=self._stepped_at(replica, workers),
        )

    def _stepped_at(self, replica: Replica, workers: dict[int, ProcState]) -> float:
        member = self._heartbeats.members.get(replica.hosts[0])
        is_seen = member and 0 in workers and workers[0].step is not None
        return member.seen_at - workers[0].idle_for if member and is_seen else math.inf

    def _is_uncounted(self, view: ReplicaView) -> bool:
        """It uses no torchft, or its agent is of a release that does not learn its id."""
        seen = news.host(self._heartbeats, view.hosts[0])
        return seen is not None and seen.torchft_id is None
