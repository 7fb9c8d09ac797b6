"""Workers, one on each host of a replica, and torchft's quorum."""

import math
from dataclasses import dataclass, field

from meshctl.lighthouse.rule import Ask, Quorums
from tests.simulation.clock import TIMEOUT, TURN

HEARTBEAT_TIMEOUT = TURN
JOIN_TIMEOUT = TIMEOUT  # the least that a run may have


@dataclass(eq=False)
class Child:
    """A process that an agent has started, and that its keeper freezes without a lease."""

    agent: object
    alive: bool = True
    frozen: int = 0  # by a signal from outside
    frozen_at: float = 0

    @property
    def runs(self):
        agent = self.agent
        return self.alive and not (self.frozen or agent.host.frozen or agent.is_fenced())

    def stopped_for(self, now):
        return now - self.frozen_at if self.frozen else 0


@dataclass(eq=False)
class Trainer:
    """One incarnation of a replica, as it truly is."""

    index: int
    id: str
    size: int
    ready_at: float
    workers: list = field(default_factory=list)
    step: int = 0
    committed_in: int | None = None
    committed_at: float = -math.inf
    started: object = None  # the event that says so
    given_up: bool = False  # a supervisor has said so

    def progress(self):
        return self.step, self.committed_in, self.committed_at

    @property
    def is_whole(self):
        return len(self.workers) == self.size and all(worker.alive for worker in self.workers)


@dataclass(eq=False)
class Worker(Child):
    trainer: Trainer = None
    rank: int = 0


@dataclass(eq=False)
class Lighthouse(Child):
    """Around the real rule."""

    quorums: Quorums = None
    asking: dict = field(default_factory=dict)  # trainers, by id

    def ask(self, trainer, now):
        if trainer.id not in self.quorums.asks:
            self.asking[trainer.id] = trainer
            self.quorums.ask(Ask(trainer.id, trainer.step), now)

    def grant(self, now):
        """The next quorum's id and trainers, if there is one."""
        if grant := self.quorums.grant(now):
            return grant.quorum_id, [self.asking.pop(ask.id) for ask in grant.members]
        return None


class Training:
    def __init__(self, world):
        self._world = world
        self.trainers = []  # that have, or may yet get, a live worker

    def take_turn(self):
        now, asked = self._world.clock.now, {}
        self.trainers = [t for t in self.trainers if not t.workers or _has_a_worker(t)]
        for trainer in self.trainers:
            if not trainer.workers or now < trainer.ready_at:
                continue
            can_step = self._can_step(trainer)
            if not self._world.uses_torchft:
                if can_step:
                    self._commit([trainer], None)
            elif lighthouse := self._beat(trainer, now):
                present = asked.setdefault(lighthouse, [])
                if can_step:
                    lighthouse.ask(trainer, now)
                    present.append(trainer)
        for lighthouse, present in asked.items():
            if granted := lighthouse.grant(now):
                self._step_together(*granted, present)

    def _can_step(self, trainer):
        workers, network = trainer.workers, self._world.network
        if len(workers) < trainer.size or not all(worker.runs for worker in workers):
            return False
        first = workers[0].agent.name
        return not network.faults or all(network.is_up(first, w.agent.name) for w in workers)

    def _beat(self, trainer, now):
        """Rank 0 talks through its agent's relay. Returns the lighthouse that hears it."""
        manager = trainer.workers[0]
        agent, lighthouse = manager.agent, manager.agent.relay_target
        if not (manager.runs and agent.awake):
            return None
        agent.relayed = True
        if lighthouse is None or not self._world.network.is_up(agent.name, lighthouse.agent.name):
            return None
        agent.torchft_id = trainer.id
        if not lighthouse.runs:
            return None
        lighthouse.quorums.hear(trainer.id, now)
        return lighthouse

    def _step_together(self, quorum_id, quorum, present):
        if not all(trainer in present for trainer in quorum):
            return  # one has gone since it asked, so the step fails
        network = self._world.network
        if network.faults:
            ring = [trainer.workers[0].agent.name for trainer in quorum]
            if not all(network.is_up(ring[i - 1], ring[i]) for i in range(len(ring))):
                return
        self._commit(quorum, quorum_id)

    def _commit(self, quorum, quorum_id):
        """Those that are behind heal from the furthest."""
        step, now = 1 + max(trainer.step for trainer in quorum), self._world.clock.now
        self._world.invariants.committing(quorum, step)
        if any(trainer.committed_in != quorum_id for trainer in quorum):
            self._world.tell(f"step {step} by {[trainer.id for trainer in quorum]}")
        for trainer in quorum:
            trainer.step = step
            trainer.committed_in, trainer.committed_at = quorum_id, now


def _has_a_worker(trainer):
    return any(worker.alive for worker in trainer.workers)
