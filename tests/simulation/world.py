"""One history: a run comes up, has its troubles, and must return to full strength.

All chance comes from the seed. To read a history's story: python -m tests.simulation.world SEED
"""

import functools
import random
import sys

from meshctl.config.load import load
from meshctl.remote.witnesses import FRESH
from meshctl.store import events as ev
from tests.simulation.agent import Agent
from tests.simulation.clock import TIMEOUT, TURN, Clock
from tests.simulation.cluster import Disk, Network, Scheduler
from tests.simulation.invariants import Invariants, ViolationError
from tests.simulation.training import JOIN_TIMEOUT, Training
from tests.simulation.troubles import Troubles

RECOVERY_SECONDS = 30 * TIMEOUT
CALM_TURNS = 3  # at full strength, for a history to end
# Replicas, and hosts in each. Small runs have the most ties, and cost the least.
SHAPES = [(1, 1), (1, 2), (1, 3), (2, 2), (3, 2), (2, 3), (4, 1), (5, 1), (7, 1)]
SHAPES += 3 * [(2, 1), (3, 1)]


@functools.cache
def _plan(replicas, hosts_per_replica, spares, jobs, uses_torchft):
    config = {
        "allocator": "slurm",
        "slurm": {"jobs": jobs},
        "mesh": {"replicas": replicas, "hosts_per_replica": hosts_per_replica, "spares": spares},
        "trainer": {"command": "true"},
        "recovery": {"host_timeout": TIMEOUT, "start_timeout": 6 * TIMEOUT},
    }
    return load(config | ({"lighthouse": {"join_timeout": JOIN_TIMEOUT}} if uses_torchft else {}))


class World:
    def __init__(self, seed):
        self.seed, self.dice, self.clock = seed, random.Random(seed), Clock()
        dice, self._story = self.dice, []
        shape, spares = dice.choice(SHAPES), dice.choice([0, 0, 1, 1, 2])
        jobs, self.uses_torchft = dice.choice(["single", "per-replica"]), dice.random() < 0.8
        self.plan = _plan(*shape, spares, jobs, self.uses_torchft)
        self.tell(f"{shape[0]} x {shape[1]} + {spares}, jobs: {jobs}, torchft: {self.uses_torchft}")
        self.hiccups = 0  # the chance of each
        self.hosts, self.supervisors, self.lighthouses = {}, [], []
        self.network, self.disk = Network(), Disk()
        self.scheduler = Scheduler(self, patience=dice.uniform(3, 12) * TIMEOUT)
        self.training, self.invariants = Training(self), Invariants(self)
        self.troubles = Troubles(self)

    def tell(self, what):
        self._story.append((self.clock.now, what))

    def story(self):
        def line(what):
            return f"[{what.epoch}] {ev.in_brief(what)}" if isinstance(what, ev.Event) else what

        return "\n".join(f"{when:8.2f}  {line(what)}" for when, what in self._story)

    def boot(self, host):
        self.hosts[host.name] = host
        host.agent = Agent(self, host)

    def ping_scheduler(self, name, witnesses):
        """A duty's call, which hangs for a while if there is no answer."""
        began = self.clock.now
        while not self.scheduler.answers(name):
            if self.clock.now - began > FRESH * TIMEOUT:
                return witnesses.scheduler_failed(self.clock.now)
            yield
        return witnesses.scheduler_answered(began)

    def run(self):
        """Raises ViolationError, with the story as a note."""
        try:
            for size in self.plan.job_sizes:
                self.disk.journal.append(ev.JobSubmitted(self.scheduler.submit(size, 0).id, size))
            self.disk.journal.append(ev.Queued())
            self._reach_full_strength(calm_turns=1)
            self.hiccups = 0.2
            self.troubles.schedule()
            while self.troubles.unfinished:
                self._take_turn()
            self._reach_full_strength(CALM_TURNS)
        except Exception as error:
            error.add_note(f"The story of seed {self.seed}:\n{self.story()}")
            raise
        return self

    def _take_turn(self):
        self.clock.advance(TURN)
        self.scheduler.take_turn()
        self.troubles.avoid_the_undecidable_split()
        self.invariants.check_ranks()
        self.training.take_turn()

    def _reach_full_strength(self, calm_turns):
        deadline, calm = self.clock.now + RECOVERY_SECONDS, 0
        while calm < calm_turns:
            self._take_turn()
            if not self.scheduler.live_jobs() and self.supervisors:
                return self.tell("no job is left, so it is up to the run's owner")
            weakness = self.invariants.weakness()
            calm = 0 if weakness else calm + 1
            if weakness and self.clock.now > deadline:
                raise ViolationError(*weakness)
        return self.tell("full strength")


if __name__ == "__main__":
    print(World(int(sys.argv[1])).run().story())
