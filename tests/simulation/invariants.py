"""What must hold in every history. These checks see the truth, which no supervisor does."""

from meshctl.remote.witnesses import STALE
from meshctl.store import events as ev
from tests.simulation.clock import TIMEOUT


class ViolationError(AssertionError):
    def __init__(self, invariant, detail):
        super().__init__(f"{invariant}: {detail}")
        self.invariant = invariant


class Invariants:
    def __init__(self, world):
        self._world = world
        # By model. With torchft there is one, and without it each replica trains its own.
        self._committed = {}  # the last step since its loss was announced
        self._heard_of = False  # a step since then, by the latest supervisor
        self._steps_in_doubt = False  # a supervisor has said that steps may be lost
        self._abandoned = []  # trainers whose steps have since been taken again
        self._latest_actor = None

    def _model(self, index):
        return "shared" if self._world.uses_torchft else index

    # One history

    def committing(self, quorum, step):
        """Each commit makes new weights, so no step may come twice."""
        model = self._model(quorum[0].index)
        names = [trainer.id for trainer in quorum]
        if any(trainer in self._abandoned for trainer in quorum):
            raise ViolationError("one history", f"{names} bring back steps that were lost")
        is_repeat = step <= self._committed.get(model, 0)
        if is_repeat and not (self._is_announced_loss(step) or self._vanished_unheard(model)):
            detail = f"{names} commit step {step} again, after step {self._committed[model]}"
            raise ViolationError("one history", detail)
        self._committed[model], self._steps_in_doubt = step, False

    def _is_announced_loss(self, step):
        """Every replica that has that step was given up. None may ever commit again."""
        ahead = [trainer for trainer in self._world.training.trainers if trainer.step >= step]
        self._abandoned += ahead
        return self._steps_in_doubt and all(t.given_up or not t.is_whole for t in ahead)

    def _vanished_unheard(self, model):
        """A known limit: a model's first steps, and every copy gone before the supervisor heard.

        Nothing tells that from replicas that died before their first step.
        """
        trainers = self._world.training.trainers
        return model == "shared" and not self._heard_of and not any(map(self._is_copy, trainers))

    def recording(self, supervisor, event):
        match event:
            case ev.StateLost():
                self._committed.pop("shared", None)
                self._heard_of = False
            case ev.SupervisorStarted():
                self._heard_of &= supervisor.state.model_in_memory
            case ev.StepsInDoubt():
                self._steps_in_doubt = True
            case ev.ReplicaJoined():
                self._heard_of = True
            case ev.ReplicaStarting():  # which without torchft says that it starts afresh
                self._committed.pop(event.replica, None)
            case ev.HostLost(kind="silent"):
                self._giving_up(supervisor, self._world.hosts[event.host])
            case ev.Ending():
                raise ViolationError("full strength", f"the run ends: {event.cause}")

    # One acting supervisor

    def acting(self, supervisor):
        latest = self._latest_actor
        if latest and latest.alive and latest.number > supervisor.number:
            raise ViolationError("one supervisor", f"{supervisor.name} acts after {latest.name}")
        self._latest_actor = supervisor

    # No rank twice

    def check_ranks(self):
        trainers = self._world.training.trainers
        if len({trainer.index for trainer in trainers}) == len(trainers):
            return
        running = {}
        for trainer in trainers:
            for worker in trainer.workers:
                rank = trainer.index, worker.rank
                if worker.runs and running.setdefault(rank, trainer) is not trainer:
                    detail = f"rank {worker.rank} runs in {running[rank].id} and in {trainer.id}"
                    raise ViolationError("no rank twice", detail)

    # The last copy is never killed

    def _is_copy(self, trainer):
        """Whether it has its model's latest step, and is not known to be doomed."""
        now, latest = self._world.clock.now, self._committed.get(self._model(trainer.index))
        dropped = self._latest_actor.dropped if self._latest_actor else ()
        doomed = any(
            w.agent.name in dropped or w.stopped_for(now) > TIMEOUT for w in trainer.workers
        )
        return trainer.step == latest and trainer.is_whole and not (doomed or trainer.given_up)

    def _is_last_copy(self, trainer, supervisor):
        model, trainers = self._model(trainer.index), self._world.training.trainers
        copies = [t for t in trainers if self._model(t.index) == model and self._is_copy(t)]
        return copies == [trainer] and self._is_known(trainer, supervisor)

    def _is_known(self, trainer, supervisor):
        """A known limit: a model whose very beginning has not reached the supervisor."""
        if self._world.uses_torchft:
            return self._heard_of
        return trainer.started in supervisor.events

    def _giving_up(self, supervisor, host):
        for trainer in self._world.training.trainers:
            if any(worker.agent is host.agent for worker in trainer.workers):
                if self._is_last_copy(trainer, supervisor) and self._shows_life(host, supervisor):
                    raise ViolationError("last copy", f"{host.name} lives, and has {trainer.id}")
                trainer.given_up = True

    def _shows_life(self, host, supervisor):
        """Whether it has done so for long enough to be noticed."""
        world = self._world
        since = world.clock.now - STALE * TIMEOUT
        if world.troubles.changed_at > since:
            return False
        own = supervisor.host.name
        on_disk = world.disk.beats[host.name] > since and not world.disk.trouble(own)
        return on_disk or world.network.is_quick(own, host.name)

    def killing(self, worker):
        if self._is_last_copy(worker.trainer, worker.agent.caller):
            raise ViolationError("last copy", f"{worker.trainer.id} is killed")

    # Full strength, and no job leaked

    def weakness(self):
        """What keeps the run from being whole, or None."""
        world = self._world
        supervisors = [supervisor for supervisor in world.supervisors if supervisor.alive]
        if len(supervisors) != 1 or supervisors[0] is not self._latest_actor:
            return "full strength", f"the supervisors are {[s.name for s in supervisors]}"
        supervisor = supervisors[0]
        state = supervisor.state
        trainers = [trainer for trainer in world.training.trainers if trainer.workers]
        stepping = [t.index for t in trainers if t.committed_at == world.clock.now]
        if len(trainers) != len(stepping) or sorted(stepping) != list(range(len(state.replicas))):
            return "full strength", f"of {[t.id for t in trainers]}, {stepping} train"
        if any(replica.phase != "running" or replica.step is None for replica in state.replicas):
            return "full strength", "the supervisor does not see every replica train"
        good = [name for name, host in state.hosts.items() if host.health == "good"]
        if len(good) < world.plan.hosts or not all(world.hosts[n].agent.alive for n in good):
            return "full strength", f"the good hosts are {good}"
        for job in world.scheduler.live_jobs():
            if job.id not in state.jobs or not state.jobs[job.id].live:
                return "no job leaked", f"{job.id} goes on"
        return None
