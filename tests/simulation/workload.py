"""A supervisor's workers and lighthouse, around the real `copies`.

It mirrors meshctl/supervisor/workload/observer.py and training.py.
"""

import dataclasses
import math

from msgspec.structs import replace

from meshctl.lighthouse.rule import Quorums, Settings
from meshctl.store import events as ev
from meshctl.supervisor.policy import copies, evictions
from tests.simulation.clock import TIMEOUT, TURN, is_running
from tests.simulation.training import HEARTBEAT_TIMEOUT, JOIN_TIMEOUT, Lighthouse, Trainer, Worker


def _key(replica):
    return "worker", replica.index, replica.incarnation


class Workload:
    def __init__(self, supervisor):
        self._supervisor, self._world = supervisor, supervisor.world
        self._state, self._heartbeats = supervisor.state, supervisor.heartbeats
        self._members = supervisor.heartbeats.members
        self._starting, self._judging = {}, {}
        self._frontier = copies.Frontier()
        self._makeweights = copies.Makeweights(JOIN_TIMEOUT)
        self._evictions = evictions.Evictions(self._heartbeats.roster, 1)
        self._trying = None
        self._ids = {}

    # Observing

    def _seen(self, name):
        member = self._members.get(name)
        return member and member.seen

    def _reports(self, replica):
        """By host, of those that there is news of. None for a worker that its host lacks."""
        key = _key(replica)
        return {name: seen.procs.get(key) for name in replica.hosts if (seen := self._seen(name))}

    def replicas(self):
        """Those that may be running, and have lost no worker."""
        views = []
        for replica in self._state.replicas:
            if replica.active:
                reports = [report for report in self._reports(replica).values() if report]
                if not any(report.ended for report in reports):
                    views.append((replica, self._view(replica, reports)))
        latest = max((view.committed_in or 0 for _, view in views), default=0)
        return [
            dataclasses.replace(view, committed_in=latest)
            if view.committed_in is None and replica.step is not None and replica.behind_at is None
            else view
            for replica, view in views
        ]

    def _view(self, replica, reports):
        seen = self._seen(replica.hosts[0])
        seen = seen if seen and _key(replica) in seen.procs else None
        quorums = [report.committed_in for report in reports if report.committed_in is not None]
        return copies.ReplicaView(
            replica.hosts,
            uses_torchft=bool(seen and seen.relayed),
            torchft_id=seen.torchft_id if seen and not seen.torchft_quiet else None,
            committed_in=max(quorums, default=None) if replica.behind_at is None else None,
            joined_at=math.inf if replica.step is None else replica.joined_at,
            stepped_at=max((r.committed_at for r in reports if r.step), default=math.inf),
            is_waiting=True,
        )

    def lighthouse(self):
        """The process to which the relays are to lead, and what it is to be told."""
        started, heartbeats = self._state.lighthouse, self._heartbeats
        if not isinstance(started, ev.LighthouseStarted):
            return None, None
        evicted = self._evictions.out
        everyone = [view for view in self.replicas() if view.torchft_id not in evicted]
        replicas = [view for view in everyone if not self._cannot_be_counted(view)]
        loss_is_untold = self._state.model_in_memory and not self._frontier.is_held(replicas)
        loss_is_untold |= heartbeats.has_unstored_loss()
        in_touch = heartbeats.roster.mandate.in_touch and not loss_is_untold
        wanted = copies.membership(replicas, heartbeats.roster.overdue, in_touch=in_touch)
        wanted.ids.extend(self._makeweights.ids(everyone, self._world.clock.now))
        lost = [name for key, name in self._ids.items() if self._is_lost(*key)]
        whole = sum(self._state.is_whole(replica.group) for replica in self._state.replicas)
        starting = 0 if self._state.model_in_memory else whole
        wanted = replace(wanted, out=[*lost, *evicted], starting=starting)
        return self._world.lighthouses[started.pid], (self._lighthouse_key(), wanted)

    def _is_lost(self, index, incarnation):
        replica = self._state.replicas[index]
        if incarnation != replica.incarnation or not replica.live:
            return True
        has_ended = any(report and report.ended for report in self._reports(replica).values())
        return has_ended or not all(name in self._members for name in replica.hosts)

    def _cannot_be_counted(self, view):
        seen = self._seen(view.hosts[0])
        return bool(seen and seen.torchft_id is None)

    def _lighthouse_key(self):
        return "lighthouse", self._state.lighthouses

    def observe(self):
        if isinstance(self._state.lighthouse, ev.LighthouseStarted):
            self._observe_lighthouse(self._state.lighthouse.host)
        for replica in self._state.replicas:
            if replica.phase == "running" and not is_running(self._judging.get(replica.index)):
                self._observe(replica)
        self._observe_quorum()

    def _observe_quorum(self):
        seen = (member.seen for member in self._members.values() if member.seen)
        quorums = (report.committed_in for host in seen for report in host.procs.values())
        self._frontier.note(quorums, self._world.clock.now)
        self._evict()
        views = self.replicas()
        for view in views:
            member, replica = self._members.get(view.hosts[0]), self._replica_of(view)
            if view.torchft_id:
                self._ids[replica.index, replica.incarnation] = view.torchft_id
            if member and self._frontier.leaves_behind(view, member.view.answered_poll_at, views):
                self._leave_behind(replica)

    def _replica_of(self, view):
        return next(replica for replica in self._state.replicas if replica.hosts is view.hosts)

    def _leave_behind(self, replica):
        step = max(report.step for report in self._reports(replica).values() if report)
        self._supervisor.record(ev.ReplicaBehind(replica.index, step))

    def _evict(self):
        now = self._world.clock.now
        late = evictions.suspects(self._heartbeats.roster, now)
        if late and self._state.model_in_memory and not is_running(self._trying):
            self._trying = self._supervisor.spawn(self._try(late))
        if late or self._evictions.out:
            views = {self._replica_of(view).index: view for view in self.replicas()}
            for index in self._evictions.review(views, now):
                self._world.tell(f"{views[index].torchft_id} is evicted")
                self._leave_behind(self._state.replicas[index])
                self._heartbeats.note_loss()

    def _try(self, names):
        world, own, began = self._world, self._supervisor.host.name, self._world.clock.now
        voters = self._heartbeats.roster.voters.names
        hosts = [world.hosts[name] for name in voters if name not in names]
        asked = [h.name for h in hosts if h.agent.awake and world.network.is_quick(own, h.name)]
        failed = []
        for name in names:
            reached = [world.hosts[name].powered and world.network.is_quick(v, name) for v in asked]
            failed += [name] * evictions.is_unreachable(reached, len(voters))
        yield
        for name in self._members.keys() & names:
            self._members[name].view.unreached_at = began if name in failed else -math.inf

    def _observe_lighthouse(self, name):
        seen, key = self._seen(name), self._lighthouse_key()
        report = seen and seen.procs.get(key)
        # One that we started ourselves may be missing only because its host has yet to tell.
        is_known = report or (seen and self._state.lighthouse.epoch != self._supervisor.epoch)
        if is_known and _has_failed(report):
            self._supervisor.record(ev.LighthouseLost("it has ended, is stopped or is gone"))
            self._supervisor.spawn(self._stop_on(name, [key]))

    def _observe(self, replica):
        reports = self._reports(replica).values()
        step = max((report.step for report in reports if report), default=0)
        committed_in = [report.committed_in for report in reports if report]
        is_back = committed_in and self._frontier.takes_back(replica, step, committed_in)
        if is_back or (step and replica.step is None):
            self._supervisor.record(ev.ReplicaJoined(replica.index, step))
        if any(map(_has_failed, reports)):
            self._judging[replica.index] = self._supervisor.spawn(self._blame(replica))

    def _blame(self, replica):
        incarnation = replica.incarnation
        for name in replica.hosts:
            if name not in self._members or not (yield from self._members[name].refresh()):
                return
        failed = [name for name, report in self._reports(replica).items() if _has_failed(report)]
        if failed and (replica.phase, replica.incarnation) == ("running", incarnation):
            failure = ev.ReplicaFailed(replica.index, "signal", failed[0], 0, "", exit_code=-9)
            self._supervisor.record(failure)

    # Acting

    def start(self, index):
        self._starting[index] = self._supervisor.spawn(self._start(self._state.replicas[index]))

    def _start(self, replica):
        decided = len(self._supervisor.events)
        world, roster = self._world, self._heartbeats.roster
        while not (
            roster.has_met_everyone(world.clock.now) and self._supervisor.is_stored(decided)
        ):
            yield
        name = f"replica {replica.index}.{replica.incarnation} of epoch {self._supervisor.epoch}"
        ready_at = world.clock.now + world.dice.uniform(0, 3 * TURN)
        trainer = Trainer(replica.index, name, len(replica.hosts), ready_at)
        world.training.trainers.append(trainer)
        for rank, name in enumerate(replica.hosts):
            agent, member = world.hosts[name].agent, self._members.get(name)
            worker = Worker(agent, trainer=trainer, rank=rank)
            if not member or not (yield from member.call(agent.start, _key(replica), worker)):
                return  # its host is lost, which fails the replica
        workers = [ev.Worker(rank, name, 0) for rank, name in enumerate(replica.hosts)]
        self._supervisor.record(ev.ReplicaStarted(replica.index, workers))
        trainer.started = self._supervisor.events[-1]

    def stop_strays(self, member):
        """An earlier supervisor may have started them, and died before anyone learnt of it."""
        strays = [key for key in member.seen.procs if self._is_stray(key, member.name)]

        def stopping():
            yield from self._stop_on(member.name, strays)
            member.view.is_met = True

        if strays:
            self._supervisor.spawn(stopping())
        else:
            member.view.is_met = True

    def _is_stray(self, key, name):
        state = self._state
        if key[0] == "lighthouse":
            started = state.lighthouse
            return not (started and started.host == name and key == self._lighthouse_key())
        replica = state.replicas[key[1]]
        return not (replica.live and key == _key(replica) and name in replica.hosts)

    def stop(self, index):
        replica = self._state.replicas[index]
        if starting := self._starting.pop(index, None):
            starting.close()
        key = _key(replica)
        for stopping in [self._supervisor.spawn(self._stop_on(n, [key])) for n in replica.hosts]:
            while is_running(stopping):
                yield
        self._supervisor.record(ev.ReplicaStopped(index))

    def _stop_on(self, name, keys):
        """Returns only once the processes are gone, or their host is."""
        if member := self._members.get(name):
            yield from member.call(member.host.agent.stop, keys)

    def start_lighthouse(self, name):
        world, member, key = self._world, self._members.get(name), self._lighthouse_key()
        agent = world.hosts[name].agent
        whole = max(1, sum(map(self._state.is_whole, self._state.groups)))
        settings = Settings(
            1, HEARTBEAT_TIMEOUT, JOIN_TIMEOUT, 10**6 * len(world.lighthouses), whole
        )
        lighthouse = Lighthouse(agent, quorums=Quorums(settings))

        def start():
            agent.stop([old for old in agent.procs if old[0] == "lighthouse"])
            agent.start(key, lighthouse)

        event = ev.LighthouseLost("its host is lost")
        if member and (yield from member.call(start)):
            event = ev.LighthouseStarted(name, len(world.lighthouses), 0)
            world.lighthouses.append(lighthouse)
        if isinstance(self._state.lighthouse, ev.LighthouseStarting):
            self._supervisor.record(event)


def _has_failed(report):
    return report is None or report.ended or report.stopped_for > TIMEOUT
