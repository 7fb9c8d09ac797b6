"""What is known of a run's updates, folded from their events.

An update first leads to its revision, and once it has failed, back to the one before. Either way,
each replica that starts on that target is on trial until it has trained for a little while.
"""

from collections import Counter
from dataclasses import dataclass, field

from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.store.revisions import Revision

TRIAL_STEPS, TRIAL_SECONDS = 5, 5  # a trial is passed once both have gone by since its first step
TRIES_TO_GO_BACK = 3
_OF_THE_HOSTS: tuple[ev.Cause, ...] = ("gpu", "gpu-contained", "local-disk", "disk")


@dataclass
class Trial:
    """One start of a replica on an update's target."""

    moved_at: float  # when it started, or was last seen to step
    joined: ev.ReplicaJoined | None = None
    passed: bool = False


@dataclass
class Rollout:
    number: int
    revision: Revision
    before: Revision
    rolling: bool
    moved_at: float
    expects_steps: bool  # the run has shown some
    due: set[int]  # the replicas whose turn has come
    trials: dict[int, Trial] = field(default_factory=dict)
    killed: set[int] = field(default_factory=set)  # on trial, as if from outside
    culprit: ev.ReplicaFailed | None = None  # the first failure that it is blamed for
    is_collateral: bool = False  # the culprit is a replica that still ran the old revision
    bad_loss: ev.LossWentWrong | None = None  # a NaN that came after its first trial began
    failure: ev.UpdateFailed | None = None
    setbacks: Counter[int] = field(default_factory=Counter)  # on the way back
    parked: set[int] = field(default_factory=set)  # they cannot go back either, and stay down
    end: ev.UpdateEnded | None = None

    @property
    def target(self) -> Revision:
        return self.before if self.failure else self.revision

    @property
    def has_old_code(self) -> bool:
        return bool(self.before.frozen_command)


class Updates:
    def __init__(self, replicas: list[Replica], first: Revision) -> None:
        self._replicas, self._first = replicas, first
        self.latest: Rollout | None = None
        self.rollouts: dict[str, Rollout] = {}  # by the revision's id
        self.stops: dict[int, ev.ReplicaStopping] = {}  # those that an update has yet to see end
        self.slowest_start = 0.0  # up to the first step
        self._has_stepped = False
        self._started_on: dict[int, Revision] = {}

    @property
    def under_way(self) -> bool:
        return self.open is not None

    @property
    def open(self) -> Rollout | None:
        return self.latest if self.latest and not self.latest.end else None

    @property
    def next_number(self) -> int:
        return self.latest.number + 1 if self.latest else 1

    @property
    def target(self) -> Revision:
        """The one that every replica runs, or is being brought to."""
        return self.latest.target if self.latest else self._first

    @property
    def settled(self) -> Revision:
        """The latest that is not on trial."""
        return self.open.before if self.open else self.target

    @property
    def code_taken_at(self) -> float:
        """When the user last gave the run the code as it was. 0 if only at its submission."""
        return self.latest.revision.taken_at if self.latest else 0

    def of(self, replica: Replica) -> Revision:
        """The revision that a replica was last started on."""
        return self._started_on.get(replica.index, self._first)

    def is_stale(self, replica: Replica) -> bool:
        return replica.live and self.of(replica).id != self.target.id

    def is_doubted(self, replica: Replica) -> bool:
        """Whether it runs code that an update has brought, and has yet to prove that."""
        update = self.open
        if update is None:
            return False
        if trial := update.trials.get(replica.index):
            return not (trial.passed or (update.failure and update.has_old_code))
        return self.of(replica).id == update.revision.id

    def must_heal(self, replica: Replica) -> bool:
        """Whether it is doubted, and is to get the model from replicas that train."""
        return bool(self.open and self.open.rolling) and self.is_doubted(replica)

    def is_parked(self, replica: Replica) -> bool:
        """Whether a failed update has left it down."""
        return self.latest is not None and replica.index in self.latest.parked

    def may_start(self, replica: Replica) -> bool:
        """Revisions that cannot be rolled never run side by side."""
        if self.is_parked(replica):
            return False
        return not (self.open and not self.open.rolling and any(map(self.is_stale, self._replicas)))

    def is_to_blame(self, failure: ev.ReplicaFailed) -> bool:
        """If so, the failure counts against neither its replica nor its host."""
        update, replica = self.open, self._replicas[failure.replica]
        if update is None or failure.kind == "host" or failure.cause in _OF_THE_HOSTS:
            return False
        if _was_killed(failure):  # once may be chance
            return replica.index in update.killed
        if trial := update.trials.get(replica.index):
            return not (update.failure and trial.passed)
        if self.of(replica).id == update.revision.id:
            return True
        has_met_it = update.rolling and bool(update.trials or update.failure)
        return has_met_it and replica.step is not None

    def apply(self, event: ev.Event) -> None:
        """After the rest of the state has taken the event."""
        match event:
            case ev.UpdateStarted():
                self._begin(event)
            case ev.ReplicaStarting():
                self._start(event)
            case ev.ReplicaJoined():
                replica, self._has_stepped = self._replicas[event.replica], True
                self.slowest_start = max(self.slowest_start, replica.joined_at - replica.started_at)
            case ev.ReplicaStopped():
                self.stops.pop(event.replica, None)
            case ev.Renewing() if self.latest:
                self.latest.parked.clear()
        if self.open:
            self._follow(self.open, event)

    def _begin(self, event: ev.UpdateStarted) -> None:
        due = set(self.latest.parked) if self.latest else set()
        self.latest = self.rollouts[event.revision.id] = Rollout(
            event.number,
            event.revision,
            self.settled,
            event.rolling,
            event.time,
            self._has_stepped,
            due,
        )

    def _start(self, event: ev.ReplicaStarting) -> None:
        update, index = self.open, event.replica
        if update and not self._has_its_turn(update, index):
            self._started_on[index] = update.before
            return
        self._started_on[index] = self.target
        if update:
            update.due.discard(index)
            update.trials[index] = Trial(event.time)

    def _has_its_turn(self, update: Rollout, index: int) -> bool:
        """One that restarts by chance gets the new revision only if no other is trying that."""
        if update.failure or not (update.rolling and update.has_old_code):
            return True
        if index in update.due or index in update.trials:
            return True
        is_busy = update.due or not all(trial.passed for trial in update.trials.values())
        return not is_busy and any(replica.holds_the_model for replica in self._replicas)

    def _follow(self, update: Rollout, event: ev.Event) -> None:
        match event:
            case ev.ReplicaStopping(replica=index) if self.is_stale(self._replicas[index]):
                self.stops[index] = event
                if event.between_steps and not self._replicas[index].moving:
                    update.due.add(index)
            case ev.Ready() | ev.ReplicaStopped() | ev.ReplicaStarting():
                update.moved_at = event.time
            case ev.ReplicaJoined() if trial := update.trials.get(event.replica):
                trial.joined, trial.moved_at, update.moved_at = event, event.time, event.time
            case ev.Progress():
                for index in event.steps.keys() & update.trials.keys():
                    _advance(update, update.trials[index], event.steps[index], event.time)
            case ev.ReplicaFailed():
                self._fail(update, event)
            case ev.LossWentWrong(kind="nan") if update.trials:
                update.bad_loss = event
            case ev.Renewing():  # no model is left in memory to hand on
                update.rolling = False
            case ev.UpdateFailed():
                self._turn_back(update, event)
            case ev.UpdateEnded():
                update.end = event

    def _fail(self, update: Rollout, event: ev.ReplicaFailed) -> None:
        index, is_on_trial = event.replica, event.replica in update.trials
        if not self.is_to_blame(event):
            if is_on_trial and _was_killed(event):
                update.killed.add(index)
        elif update.culprit is None and not update.failure:
            update.culprit, update.is_collateral = event, not is_on_trial
        elif update.failure and is_on_trial:
            update.setbacks[index] += 1
            if update.setbacks[index] >= TRIES_TO_GO_BACK or event.kind == "hang":
                update.parked.add(index)

    def _turn_back(self, update: Rollout, event: ev.UpdateFailed) -> None:
        if not update.has_old_code and update.before.command == update.revision.command:
            # A restart would change nothing for those that work.
            for index in (index for index, trial in update.trials.items() if trial.passed):
                self._started_on[index] = update.before
        update.failure, update.moved_at = event, event.time
        update.trials, update.killed = {}, set()


def _advance(update: Rollout, trial: Trial, step: int, when: float) -> None:
    if trial.joined and not trial.passed:
        trial.moved_at = update.moved_at = when
        is_far = step >= trial.joined.step + TRIAL_STEPS
        trial.passed = is_far and when >= trial.joined.time + TRIAL_SECONDS


def _was_killed(failure: ev.ReplicaFailed) -> bool:
    return failure.came_from_outside and failure.kind != "hang"
