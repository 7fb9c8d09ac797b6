"""Virtual time, and the processes that run on it.

A process is a set of duties. A duty is a generator, written like the coroutine that it stands for,
in which `yield` waits for the process's next turn. A frozen process misses its turns.
"""

import heapq
import itertools

from meshctl.remote.witnesses import POLL

TIMEOUT = 10.0  # host_timeout
TURN = POLL * TIMEOUT


class Clock:
    def __init__(self):
        self.now = 1000.0
        self._due, self._order = [], itertools.count()

    def after(self, seconds, action):
        heapq.heappush(self._due, (self.now + seconds, next(self._order), action))

    def advance(self, seconds):
        until, due = self.now + seconds, self._due
        while due and due[0][0] <= until:
            self.now, _, action = heapq.heappop(due)
            action()
        self.now = until


class Process:
    def __init__(self, world, host):
        self.world, self.clock, self.host = world, world.clock, host
        self.alive, self.frozen = True, 0  # `frozen` counts the troubles that freeze it
        self._duties = []

    @property
    def awake(self):
        return self.alive and not self.frozen and not self.host.frozen

    def begin(self, *duties):
        self._duties += duties
        self.clock.after(self.world.dice.random() * TURN, self._take_turn)

    def spawn(self, duty):
        """It runs later in this turn. To cancel it, call its `close`."""
        self._duties.append(duty)
        return duty

    def hiccup(self):
        """Now and then, lose a turn between two steps, so that others can come between them."""
        if self.world.dice.random() < self.world.hiccups:
            yield

    def after_duties(self):
        """What it does in each turn, once it has the answers that its duties were waiting for."""

    def _resume(self):
        """Returns the duties that have not finished."""
        return [duty for duty in self._duties if self.alive and next(duty, True) is None]

    def _take_turn(self):
        if self.awake:
            unfinished, self._duties = self._resume(), []
            if self.alive:
                self.after_duties()
            self._duties = unfinished + self._resume() if self._duties else unfinished
        if self.alive:
            self.clock.after(TURN * (0.95 + 0.1 * self.world.dice.random()), self._take_turn)


def is_running(duty):
    return duty is not None and duty.gi_frame is not None
