"""A supervisor's members, around the real `liveness`.

It mirrors meshctl/supervisor/heartbeats.py and member.py.
"""

import dataclasses
import math
from typing import NamedTuple

from meshctl.remote.witnesses import OVERDUE, POLL
from meshctl.store import events as ev
from meshctl.supervisor.policy import copies, liveness
from tests.simulation.clock import TIMEOUT, is_running


class Configure(NamedTuple):
    place: int
    lighthouse: object
    supervisor_host: str
    voters: list[str]
    lost: list[str]
    membership: tuple | None


class Member:
    def __init__(self, supervisor, name):
        self._supervisor, self._clock, self.name = supervisor, supervisor.clock, name
        self._network, self._own = supervisor.world.network, supervisor.host.name
        self.host = supervisor.world.hosts[name]
        longest_wait = supervisor.state.plan.config.recovery.replace_timeout
        self.view = liveness.MemberView(name, TIMEOUT, longest_wait, self._clock.now)
        self.seen, self.seen_at, self.answered_poll_at = None, -math.inf, -math.inf
        self.dropped = False
        self.clearing = None  # the duty that stops what the journal has no place for
        self.wanted = self.configured = None
        self.backed_up = 0
        self._polling = self._configuring = self._backing_up = None

    def call(self, request, *arguments, long_poll=False):
        """Returns whether the agent did it. Like TCP, this waits out a cut link or a freeze."""
        agent = self.host.agent
        if not self._is_clear() and not (yield from self._travel()):
            return False
        if not agent.admit(self._supervisor):
            self._supervisor.exit(f"{self.name} refuses it")
            yield
        request(*arguments)
        if long_poll:
            yield
        return self._is_clear() or (yield from self._travel())

    def _is_clear(self):
        is_slow = self._network.faults and self._network.delay(self._own, self.name)
        return self.host.agent.awake and not is_slow and not self.dropped

    def _travel(self):
        began, host = self._clock.now, self.host
        while not self.dropped:
            delay = self._network.delay(self._own, self.name)
            if host.powered and self._clock.now - began >= delay:
                if host.agent.awake:
                    return True
                self.view.refused |= not host.agent.alive
            yield
        return False

    def tend(self, wanted, is_voter, is_overdue):
        supervisor = self._supervisor
        if wanted != self.wanted:
            self.wanted = wanted
        if self._polling is None:
            self._polling = supervisor.spawn(self._keep_polling())
        elif self.configured is not self.wanted and not is_running(self._configuring):
            self._configuring = supervisor.spawn(self._configure())
        behind = is_voter and self.backed_up < len(supervisor.events)
        if behind and not is_running(self._backing_up):
            self._backing_up = supervisor.spawn(self._back_up())
        if is_overdue and self.host.powered and self._network.is_quick(self._own, self.name):
            self.view.kernel_at = self._clock.now

    def is_met(self):
        return self.seen is not None and not is_running(self.clearing)

    def known_voters(self):
        return self.configured.voters if self.configured else ()

    def refresh(self):
        if answered := (yield from self.call(lambda: None)):
            self._hear()
        return answered

    def _hear(self):
        is_first = self.seen is None
        self.seen, self.seen_at = self.host.agent.state(), self._clock.now
        if is_first:
            self.clearing = self._supervisor.workload.stop_strays(self)
        self.view.heard_at, self.view.fenced_at = self.seen_at, None

    def _configure(self):
        while self.configured is not self.wanted and not self.dropped:
            sent = self.wanted
            if (yield from self.call(self.host.agent.configure, sent)):
                self.configured = sent

    def _keep_polling(self):
        yield from self._configure()
        polled, next_poll = self.host.agent.polled, self._supervisor.heartbeats.next_poll
        if self.dropped:
            return
        long_poll = False  # the first is answered at once
        while True:
            sent_at = self._clock.now
            if not (yield from self.call(polled, *next_poll(self), long_poll=long_poll)):
                return
            self._hear()
            self.answered_poll_at, long_poll = sent_at, True

    def _back_up(self):
        events = list(self._supervisor.events)
        if (yield from self.call(self.host.agent.hold_backup, self._supervisor.epoch, events)):
            self.backed_up = len(events)


class Heartbeats:
    def __init__(self, supervisor):
        self._supervisor, self._clock = supervisor, supervisor.clock
        self._state, self._witnesses = supervisor.state, supervisor.witnesses
        self.members, self.voters = {}, []
        self.mandate = liveness.Mandate()
        self.overdue, self.to_fence, self._awaited = [], [], []
        self._some_are_missing, self._new_voter = False, None
        self.needed_on_disk = 0  # events, up to the last loss that no majority has witnessed
        self._resumed_at = -math.inf
        self._inherited = "", 0.0

    def resume(self, voters, silent_host, silence):
        for record in self._state.hosts.values():
            if record.agent and record.health != "lost":
                self._resumed_at = self._clock.now
                self.add(record.name)
        self.voters = [name for name in voters if name in self.members] or list(self.members)[:1]
        if silent_host in self.members:
            self._inherited = silent_host, min(silence, liveness.INHERITED_SILENCE * TIMEOUT)
            self.members[silent_host].view.heard_at -= self._inherited[1]

    def add(self, name):
        self.members[name] = Member(self._supervisor, name)

    def has_met_everyone(self):
        leases_are_over = self._clock.now - self._resumed_at > TIMEOUT
        return leases_are_over or all(member.is_met() for member in self.members.values())

    def should_yield(self):
        views = [member.view for member in self.members.values()] if self._awaited else []
        return bool(views) and liveness.should_yield(views, self.mandate, self._clock.now)

    def given_up(self):
        hosts = self._state.hosts.values()
        return [h.name for h in hosts if h.health == "lost" and h.name not in self.members]

    def fenced(self, names):
        for name in names:
            if name in self.to_fence and name in self.members:
                view = self.members[name].view
                view.fenced_at = view.fenced_at or self._clock.now

    def next_poll(self, member):
        grants = member.is_met() and member.name not in self.to_fence
        in_touch_at = min(self.mandate.in_touch_at, member.seen_at)
        granted = in_touch_at if grants and in_touch_at > -math.inf else None
        return granted, member.name in self.voters and (bool(self.overdue) or self._lacks_disk())

    def needs_scheduler(self):
        return bool(self.overdue) or (self._some_are_missing and self._lacks_disk())

    def _lacks_disk(self):
        return self._clock.now - self._witnesses.disk_at > 2 * POLL * TIMEOUT

    def review(self, replicas, dropped):
        now, members = self._clock.now, self.members
        self.overdue = [n for n, m in members.items() if now - m.view.heard_at > OVERDUE * TIMEOUT]
        self._some_are_missing = bool(self.overdue) or self._may_have_outsiders(dropped)
        self._renew_mandate(now)
        if self.overdue:
            last_copies = copies.last_copies(replicas, self.overdue)
            views = {name: members[name].view for name in self.overdue}
            for voter in map(members.get, self.voters):
                if voter.seen:
                    liveness.note_vouches(views, voter.seen.vouched, voter.seen_at)
            for name, view in views.items():
                view.on_disk_at = self._witnesses.changed_at.get(name, -math.inf)
                view.has_last_copy, view.dropped = name in last_copies, name in dropped
                view.dropped |= not self._is_current(name)
        busy = {name for replica in self._state.replicas if replica.live for name in replica.hosts}
        self._awaited, self.to_fence = [], []
        for name, member in list(members.items()):
            member.view.has_workers = name in busy
            if name in self.overdue or member.view.refused or not self._is_current(name):
                self._judge(member, now)
        self._choose_voters(now)

    def configure(self, lighthouse, membership):
        voters, lost, own = self.voters, self.given_up(), self._supervisor.host.name
        for index, (name, member) in enumerate(self.members.items()):
            is_voter = name in voters
            place = voters.index(name) if is_voter else len(voters) + 2 ** index.bit_length()
            told = membership if lighthouse and name == lighthouse.agent.name else None
            wanted = Configure(place, lighthouse, own, voters, lost if is_voter else [], told)
            member.tend(wanted, is_voter, name in self.overdue)

    def _may_have_outsiders(self, dropped):
        """Whether an agent that is no member may be running."""
        state = self._state
        for host in state.hosts.values():
            is_out = host.health == "starting" or (host.health, host.loss) == ("lost", "silent")
            if is_out and host.name not in dropped:  # which has the hosts of cancelled jobs too
                return True
        return any(job.live and job.phase == "pending" for job in state.jobs.values())

    def _renew_mandate(self, now):
        voters = [self.members[name] for name in self.voters]
        # Half of the old voters can miss most of the new, so a new one counts once all know of it.
        if self._new_voter and all(self._new_voter in v.known_voters() for v in voters):
            self._new_voter = None
        answered = [-math.inf if v.name == self._new_voter else v.answered_poll_at for v in voters]
        self.mandate = liveness.mandate(
            self.mandate, self._witnesses, answered, now, missing=self._some_are_missing
        )

    def _judge(self, member, now):
        name, view, is_current = member.name, member.view, self._is_current(member.name)
        verdict = liveness.decide(view, self._mandate_over(member), now)
        if isinstance(verdict, ev.HostLost):
            if is_current:
                self._supervisor.record(verdict)
                if verdict.kind == "silent" and self.mandate.majority_since == math.inf:
                    self.needed_on_disk = len(self._supervisor.events)
            self._drop(member)
        elif not (is_current or view.has_workers or name in self.overdue) and self.mandate.in_touch:
            self._drop(member)
        elif verdict != "keep":
            self._awaited.append(name)
            if verdict == "fence":
                self.to_fence.append(name)

    def _mandate_over(self, member):
        host, silence = self._inherited
        if member.name != host or member.seen or member.view.has_last_copy:
            return self.mandate
        since = self.mandate.majority_since
        return dataclasses.replace(self.mandate, majority_since=since - silence)

    def _choose_voters(self, now):
        def is_fresh(member):
            return self._witnesses.is_fresh(member.answered_poll_at, now)

        usable = [
            name
            for name, member in self.members.items()
            if name in self.voters or (self._is_current(name) and is_fresh(member))
        ]
        if sorted(usable) == sorted(self.voters):
            return
        voters = map(self.members.get, self.voters)
        settled = all(v.configured is v.wanted and is_fresh(v) for v in voters)
        old = self.voters
        self.voters = liveness.choose_voters(old, usable, may_add=settled and not self._new_voter)
        if old and self.voters[-1] not in old:
            self._new_voter = self.voters[-1]
        self._renew_mandate(now)

    def _is_current(self, name):
        return self._state.hosts[name].health != "lost"

    def _drop(self, member):
        del self.members[member.name]
        self.voters = [name for name in self.voters if name != member.name]
        self.overdue = [name for name in self.overdue if name != member.name]
        if self._new_voter == member.name:
            self._new_voter = None
        member.dropped = True
        self._supervisor.hang_up(member.host.agent)
