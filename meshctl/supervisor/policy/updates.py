"""Rules that bring the replicas onto a new revision, or back to the old one."""

from collections.abc import Iterator

from meshctl import text
from meshctl.errors import MeshError
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.store.state import State
from meshctl.store.updates import Rollout
from meshctl.supervisor.policy import turns
from meshctl.supervisor.policy.replicas import FAILURE_GRACE

QUIET_SECONDS = 30  # the trial of a script that shows no steps
_SLOWER_START = 3  # a new revision may take so many times as long as the run's slowest start


def can_roll(state: State) -> bool:
    return turns.can_heal(state) and any(replica.holds_the_model for replica in state.replicas)


def judge(state: State, now: float) -> Iterator[ev.Event]:
    """It comes before the rules that stop and restart what has failed."""
    update = state.updates.open
    if update is None:
        yield from _give_up(state, now)
        return
    if update.culprit and not update.failure:
        reason = ev.cause_of(update.culprit)
        if update.is_collateral:
            reason += ", while it trained beside the new revision"
        yield ev.UpdateFailed(update.number, reason, update.culprit.detail)
        return
    if update.bad_loss and not update.failure:
        harm = "the weights may be ruined, so check them, and the checkpoints since then"
        yield ev.UpdateFailed(update.number, f"{update.bad_loss.summary}; {harm}")
        return
    for replica in state.replicas:
        stop = state.updates.stops.get(replica.index)
        if stop and replica.phase == "failed":  # the last supervisor died while it saved
            yield ev.ReplicaStopping(replica.index, stop.grace, stop.between_steps)
        elif replica.active and (symptom := _overdue(state, update, replica, now)):
            yield ev.ReplicaFailed(replica.index, "hang", "", None, symptom)


def _patience(state: State) -> float:
    limit = state.plan.config.recovery.start_timeout
    return max(limit, _SLOWER_START * state.updates.slowest_start)


def _overdue(state: State, update: Rollout, replica: Replica, now: float) -> str | None:
    trial = update.trials.get(replica.index)
    if not (trial and update.expects_steps and state.updates.is_doubted(replica)):
        return None
    holders = [r for r in state.replicas if r is not replica and r.holds_the_model]
    if trial.joined and not (update.rolling and holders):  # it may be evaluating, with the model
        return None
    waited = now - trial.moved_at
    if waited > _patience(state):
        how = " with the other replicas" if update.rolling else ""
        what = "no further step" if trial.joined else "no step"
        return f"took {what}{how} in {text.duration(waited)}"
    # The others stand still while it heals, but not for longer than a whole start takes.
    limit = state.plan.join_timeout + _SLOWER_START * state.updates.slowest_start
    stalls = [now - max(r.stall.since, trial.moved_at) for r in holders if r.stall]
    if update.rolling and stalls and max(stalls) > limit:
        return f"took no step, and the other replicas stood still for {text.duration(max(stalls))}"
    return None


def _give_up(state: State, now: float) -> Iterator[ev.Event]:
    """Hosts on which nothing can train are kept for a while, for an update that mends that."""
    update = state.updates.latest
    if not (update and update.end and update.failure and _is_halted(state, update)):
        return
    if now - update.end.time > state.plan.config.recovery.replace_timeout:
        cause = f"update {update.number} could not be taken back: {update.failure.reason}"
        yield ev.Ending("failed", MeshError.exit_code, cause, update.failure.detail)


def _is_halted(state: State, update: Rollout) -> bool:
    return len(state.replicas) - len(update.parked) < state.plan.min_groups


def roll(state: State, now: float) -> Iterator[ev.Event]:
    update = state.updates.open
    if update is None:
        return
    stale = [replica for replica in state.replicas if state.updates.is_stale(replica)]
    is_waiting = any(_is_awaited(state, update, replica, now) for replica in state.replicas)
    if not update.rolling:
        stops = list(_stop_together(state, update, stale))
    else:
        stops = list(_stop_harm(state, update, stale))
        if not (stops or is_waiting or update.parked):  # the next might not come back either
            stops = list(_next_turn(state, stale))
    yield from stops
    if stops or is_waiting or any(replica.phase == "stopping" for replica in stale):
        return
    is_tried = any(_has_passed(state, update, replica, now) for replica in state.replicas)
    is_late = now - update.moved_at > state.plan.config.recovery.replace_timeout
    if update.failure and (not stale or update.parked or is_late):
        yield ev.UpdateEnded(update.number, False, _what_is_left(state, update, stale))
    elif not stale and is_tried:
        yield ev.UpdateEnded(update.number, True, _what_is_unproven(state, update))
    elif update.rolling and stale and is_late:
        waited = text.duration(now - update.moved_at)
        reason = f"for {waited}, {_names(stale)} could not restart without risk to the model"
        yield ev.UpdateFailed(update.number, reason)


def _has_passed(state: State, update: Rollout, replica: Replica, now: float) -> bool:
    trial = update.trials.get(replica.index)
    if trial is None or replica.phase != "running":
        return False
    if trial.passed:
        return True
    if not update.expects_steps:
        return now - replica.started_at > min(QUIET_SECONDS, _patience(state))
    must_step = state.updates.is_doubted(replica) and (update.rolling or not trial.joined)
    return not must_step and now - trial.moved_at > _patience(state)


def _is_awaited(state: State, update: Rollout, replica: Replica, now: float) -> bool:
    """Whether it is about to start, or on trial. One that has no hosts holds nobody up."""
    if replica.index in update.parked or state.updates.is_stale(replica):
        return False
    if replica.phase == "idle":
        return state.is_whole(replica.group) and state.updates.may_start(replica)
    if replica.index not in update.trials:
        return not replica.active
    return not _has_passed(state, update, replica, now)


def _stop_together(state: State, update: Rollout, stale: list[Replica]) -> Iterator[ev.Event]:
    stopped = [replica for replica in stale if replica.active]
    for replica in stopped:
        has_nothing_to_save = update.failure and update.expects_steps and replica.step is None
        grace = FAILURE_GRACE if has_nothing_to_save else state.plan.config.recovery.checkpoint_time
        yield ev.ReplicaStopping(replica.index, grace)
    if stopped and state.model_in_memory:
        yield ev.StateLost(state.best_step or 0, only_replica=True, is_planned=True)


def _stop_harm(state: State, update: Rollout, stale: list[Replica]) -> Iterator[ev.Event]:
    """On the way back, what may be hurting the others does not wait for its turn."""
    if not update.failure:
        return
    is_held = any(r.holds_the_model and not state.updates.is_stale(r) for r in state.replicas)
    for replica in stale:
        is_needed = replica.holds_the_model and not (update.is_collateral and is_held)
        if replica.active and not is_needed:
            yield ev.ReplicaStopping(replica.index, FAILURE_GRACE)


def _next_turn(state: State, stale: list[Replica]) -> Iterator[ev.Event]:
    for replica in stale:
        if turns.may_leave(state, replica):
            yield turns.leave(state, replica)
            return


def _what_is_unproven(state: State, update: Rollout) -> str:
    remarks = []
    if not any(trial.joined for trial in update.trials.values()):
        remarks.append("the script shows no steps, so it is only known to keep running")
    if absent := [replica for replica in state.replicas if not replica.live]:
        remarks.append(f"{_names(absent)} will start on it, with new hosts")
    return "; ".join(remarks)


def _what_is_left(state: State, update: Rollout, stale: list[Replica]) -> str:
    remarks = []
    if not update.has_old_code:
        remarks.append(
            "without trainer.snapshot there is no old code to go back to: "
            "any restart runs the files as they are now"
        )
    if parked := [state.replicas[index] for index in sorted(update.parked)]:
        remarks.append(f"{_names(parked)} failed that way too, and will wait for another update")
    if _is_halted(state, update):
        patience = text.duration(state.plan.config.recovery.replace_timeout)
        remarks.append(f"NOTHING TRAINS, and without one the run ends in {patience}")
    if stale:
        remarks.append(f"{_names(stale)} kept the new revision, so as not to lose the model")
    return "; ".join(remarks)


def _names(replicas: list[Replica]) -> str:
    numbers = ", ".join(str(replica.index) for replica in replicas)
    return f"replicas {numbers}" if len(replicas) > 1 else f"replica {numbers}"
