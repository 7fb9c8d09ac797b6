"""A supervisor's connections to its members, around the real `Roster`.

It mirrors meshctl/supervisor/heartbeats.py and member.py.
"""

import math
from typing import NamedTuple

from meshctl.store import events as ev
from meshctl.supervisor.policy.roster import Dismissal, Roster
from tests.simulation.clock import is_running


class Configure(NamedTuple):
    place: int
    lighthouse: object
    voters: list[str]
    lost: list[str]
    membership: tuple | None
    some_are_missing: bool


class Member:
    def __init__(self, supervisor, view):
        self._supervisor, self._clock, self.name = supervisor, supervisor.clock, view.host
        self._network, self._own = supervisor.world.network, supervisor.host.name
        self.host = supervisor.world.hosts[self.name]
        self.view, self.seen, self.seen_at = view, None, -math.inf
        self.dropped = False
        self.wanted = None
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
            self.wanted, self.view.is_configured = wanted, False
        if self._polling is None:
            self._polling = supervisor.spawn(self._keep_polling())
        elif not self.view.is_configured and not is_running(self._configuring):
            self._configuring = supervisor.spawn(self._configure())
        behind = is_voter and self.backed_up < len(supervisor.events)
        if behind and not is_running(self._backing_up):
            self._backing_up = supervisor.spawn(self._back_up())
        if is_overdue and self.host.powered and self._network.is_quick(self._own, self.name):
            self.view.kernel_at = self._clock.now

    def refresh(self):
        if answered := (yield from self.call(lambda: None)):
            self._hear()
        return answered

    def _hear(self):
        is_first = self.seen is None
        self.seen, self.seen_at = self.host.agent.state(), self._clock.now
        if is_first:
            self._supervisor.workload.stop_strays(self)
        self.view.vouches = {host: self.seen_at - age for host, age in self.seen.vouched.items()}
        self.view.heard_at, self.view.fenced_at = self.seen_at, None

    def _configure(self):
        while not self.view.is_configured and not self.dropped:
            sent = self.wanted
            if (yield from self.call(self.host.agent.configure, sent)):
                self.view.is_configured, self.view.known_voters = sent is self.wanted, sent.voters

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
            self.view.answered_poll_at, long_poll = sent_at, True

    def _back_up(self):
        events = list(self._supervisor.events)
        if (yield from self.call(self.host.agent.hold_backup, self._supervisor.epoch, events)):
            self.backed_up = len(events)


class Heartbeats:
    def __init__(self, supervisor):
        self._supervisor, self._clock = supervisor, supervisor.clock
        self.roster = Roster(supervisor.state, supervisor.witnesses, supervisor.host.name)
        self.members = {}
        self._last_loss = self._needed_on_disk = 0  # in events

    def resume(self, voters, silent_host, silence):
        self.roster.resume(voters, silent_host, silence, self._clock.now)
        self.members |= {n: Member(self._supervisor, v) for n, v in self.roster.members.items()}

    def add(self, name):
        self.members[name] = Member(self._supervisor, self.roster.add(name, self._clock.now))

    def next_poll(self, member):
        roster = self.roster
        grants = member.view.is_met and member.name not in roster.to_fence
        in_touch_at = min(roster.mandate.in_touch_at, member.seen_at)
        granted = in_touch_at if grants and in_touch_at > -math.inf else None
        return granted, roster.must_show_on_disk(member.name, self._clock.now)

    def review(self, replicas, gone):
        supervisor = self._supervisor
        for outcome in self.roster.review(replicas, gone, self._clock.now):
            if isinstance(outcome, Dismissal):
                member = self.members.pop(outcome.host)
                member.dropped = True
                supervisor.hang_up(member.host.agent)
                continue
            supervisor.record(outcome)
            if isinstance(outcome, ev.HostLost) and outcome.kind == "silent":
                self.note_loss()
                if not self.roster.mandate.has_majority:
                    self._needed_on_disk = len(supervisor.events)

    def note_loss(self):
        self._last_loss = len(self._supervisor.events)

    def has_unstored_loss(self):
        supervisor = self._supervisor
        return not (
            supervisor.is_on_disk(self._needed_on_disk) and supervisor.is_stored(self._last_loss)
        )

    def configure(self, lighthouse, membership):
        roster = self.roster
        voters, lost, places = roster.voters.names, roster.given_up(), roster.places()
        for name, member in self.members.items():
            is_voter = name in voters
            told = membership if lighthouse and name == lighthouse.agent.name else None
            wanted = Configure(
                places[name],
                lighthouse,
                voters,
                lost if is_voter else [],
                told,
                is_voter and roster.some_are_missing,
            )
            member.tend(wanted, is_voter, name in roster.overdue)
