"""Taking a user's request for an update, and reading what its workers tell."""

import asyncio
from collections.abc import Collection, Mapping

from meshctl import future
from meshctl.errors import ConfigError
from meshctl.remote.protocol import ProcState
from meshctl.remote.updates import Update
from meshctl.store import events as ev
from meshctl.store import revisions
from meshctl.store.records import Replica
from meshctl.store.state import State
from meshctl.supervisor.context import Context
from meshctl.supervisor.policy import updates
from meshctl.supervisor.workload import news

_FLUSH_SECONDS = 5
_READ_SECONDS = 10


async def request(context: Context, update: Update) -> int:
    state, revision = context.state, update.revision
    if revision.id not in state.updates.rollouts:
        rolling = updates.can_roll(state) and not update.all_at_once
        if why := _refusal(state, rolling=rolling):
            raise ConfigError(why)
        context.record(ev.UpdateStarted(state.updates.next_number, revision, rolling))
    await context.flushed(_FLUSH_SECONDS)
    return state.updates.rollouts[revision.id].number


def _refusal(state: State, *, rolling: bool) -> str | None:
    name, recovery = state.plan.config.name, state.plan.config.recovery
    is_out_of_time = state.time_up and state.renewals >= recovery.resubmit
    if state.ending or state.finished or is_out_of_time:
        return f"{name} is about to end; start the new code with `meshctl up`"
    if other := state.updates.open:
        return f"update {other.number} is under way; `meshctl attach {name}` shows when it ends"
    if rolling and sum(r.live or state.is_whole(r.group) for r in state.replicas) <= 1:
        return (
            "only one replica has hosts, and a restart would lose the model that it holds; "
            "wait for another, or resume from a checkpoint with --all-at-once"
        )
    return None


async def take_queued(context: Context) -> None:
    """Begin the update that was asked for while the run had no supervisor, if there is one."""
    state = context.state
    number = state.updates.next_number
    try:
        async with asyncio.timeout(_READ_SECONDS):
            revision = await future.in_thread(revisions.queued, context.folder, number)
    except OSError as error:  # a timeout too
        context.notify(f"cannot tell whether an update is queued: {str(error) or 'no answer'}")
        return
    if revision and number == state.updates.next_number and not state.updates.under_way:
        context.record(ev.UpdateStarted(number, revision, rolling=False))


def steps_count(state: State, replica: Replica, workers: Collection[ProcState]) -> bool:
    """Not those of a new revision outside the quorum. It would pass for a copy of the model."""
    has_committed = any(worker.committed_in is not None for worker in workers)
    return has_committed or not state.updates.must_heal(replica)


def end_of(
    state: State, replica: Replica, workers: Mapping[int, Collection[ProcState]], *, torchft: bool
) -> ev.Event | None:
    """What it means that all its workers have exited with status 0. None if that is yet to show.

    `workers` has those of every replica.
    """
    finished = ev.ReplicaFinished(replica.index, torchft)
    update, warning = state.updates.open, state.time_warned
    if update is None or state.finished or (warning and warning.time > replica.started_at):
        return finished
    is_new = state.updates.of(replica).id == update.revision.id
    if not (is_new or state.updates.is_doubted(replica)):
        return finished

    def failure(when: str) -> ev.ReplicaFailed:
        summary = f"exited with status 0 {when}"
        return ev.ReplicaFailed(replica.index, "exit", "", None, summary, exit_code=0)

    if replica.step is None:
        if update.expects_steps:
            return failure("before its first step")
        return failure("soon after its start")
    if not update.rolling:
        return finished
    # Where training is over, it is so for all replicas, at the same step.
    others = [own for index, own in workers.items() if state.replicas[index].holds_the_model]
    last = news.furthest_step(workers[replica.index])
    if any(news.furthest_step(own) > last + 1 for own in others):
        return failure(f"at step {last}, while the others trained on")
    waited = min(worker.over_for or 0 for worker in workers[replica.index])
    if waited > state.plan.config.recovery.start_timeout:
        return failure(f"at step {last}, and the others did not")
    return finished if all(w.exit_code == 0 for own in others for w in own) else None
