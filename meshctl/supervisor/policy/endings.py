"""Rules that end a run, or its allocation."""

from collections.abc import Iterator

from meshctl import text
from meshctl.errors import AllocationError, MeshError
from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor.policy.hosts import reasons
from meshctl.supervisor.policy.jobs import supply
from meshctl.supervisor.policy.replicas import FAILURE_GRACE, same_everywhere

FALSE_STARTS = 3  # identical failures at start-up before the script is blamed
STOP_GRACE = 10.0


def cancelled_job(state: State) -> str | None:
    """The job whose cancellation means that the user wants the run to end."""
    started = [job for job in state.jobs.values() if not job.released and job.started_at]
    # squeue shows a cancelled job as COMPLETING until its processes have gone.
    ended = [job.id for job in started if job.outcome in ("CANCELLED", "COMPLETING")]
    single = state.plan.config.slurm.jobs == "single"
    nothing_left = all(job.phase == "ended" for job in started) and started[-1:]
    if ended and (single or (nothing_left and ended[-1] == started[-1].id)):
        return ended[-1]
    return None


def cancelled(state: State, now: float) -> Iterator[ev.Event]:
    if job := cancelled_job(state):
        yield ev.Ending("stopped", AllocationError.exit_code, f"job {job} was cancelled")


def give_up(state: State, now: float) -> Iterator[ev.Event]:
    plan, recovery = state.plan, state.plan.config.recovery

    def failed(cause: str, detail: str = "") -> ev.Ending:
        return ev.Ending("failed", MeshError.exit_code, cause, detail)

    if failure := same_everywhere(state, FALSE_STARTS):
        yield failed(f"the trainer fails at every start: {ev.cause_of(failure)}", failure.detail)
    elif spent := next((r for r in state.replicas if r.failures > recovery.max_restarts), None):
        last, first = spent.last_failure, state.first_failure
        assert last and first
        cause = f"{ev.cause_of(last)}, and max_restarts ({recovery.max_restarts}) is used up"
        earlier = f"\nThe first failure: {ev.cause_of(first)}" * (first.summary != last.summary)
        code = (AllocationError if last.kind == "host" else MeshError).exit_code
        yield ev.Ending("failed", code, cause, (last.detail + earlier).strip())
    elif len(state.lighthouse_false_starts) >= FALSE_STARTS:
        yield failed(state.lighthouse_false_starts[-1].reason)
    elif state.replicas:
        needed = plan.min_groups * plan.config.mesh.hosts_per_replica
        usable = sum(host.usable for host in state.hosts.values())
        hope = supply(state) >= needed or (plan.can_grow and not state.refusals)
        # Without hope of new hosts, there is still that of a cut link healing.
        patience = recovery.replace_timeout if hope else 3 * recovery.host_timeout
        if usable < needed and now - state.last_loss > patience:
            bad = [host for host in state.hosts.values() if not host.usable]
            cause = f"{usable} of the {text.count(needed, 'host')} needed are left: {reasons(bad)}"
            refusal = state.refusals[-1].reason if state.refusals else ""
            yield ev.Ending("failed", AllocationError.exit_code, cause, refusal)


def time_limit(state: State, now: float) -> Iterator[ev.Event]:
    for job in state.jobs.values():
        if state.replicas and job.live and job.ends_at and job.started_at:
            warning = min(
                state.plan.config.recovery.checkpoint_time, (job.ends_at - job.started_at) / 2
            )
            if now >= job.ends_at - warning:
                yield ev.TimeUp(job.ends_at)
                return


def _stop_all(state: State, grace: float) -> Iterator[ev.Event]:
    for replica in state.replicas:
        if replica.live and replica.phase != "stopping":
            yield ev.ReplicaStopping(replica.index, grace)


def hand_over(state: State, now: float) -> Iterator[ev.Event]:
    assert state.time_up
    if any(replica.live for replica in state.replicas):
        yield from _stop_all(state, round(0.9 * max(0, state.time_up.ends_at - now), 1))
    elif state.submitting:
        return
    elif state.renewals < state.plan.config.recovery.resubmit:
        yield ev.Renewing()
    else:
        hint = "recovery.resubmit lets a run carry on in new allocations"
        yield ev.Ending("stopped", AllocationError.exit_code, "the time limit was reached", hint)


def finish(state: State, now: float) -> Iterator[ev.Event]:
    """Once a replica has finished, nothing restarts: it would train alone from the start."""
    finished = state.finished
    assert finished
    final = state.replicas[finished.replica].step
    late = state.plan.config.lighthouse.join_timeout if state.plan.config.lighthouse else 0
    for replica in state.replicas:
        if replica.active and finished.torchft:
            if final is None:  # its steps cannot be seen
                behind = replica.incarnation > 0 and now > finished.time + late
            else:
                behind = replica.step is None or replica.step < final - 1
            if behind:
                yield ev.ReplicaStopping(replica.index, 0)
    if any(replica.live for replica in state.replicas):
        return
    for replica in state.replicas:
        failure = replica.last_failure if replica.phase == "idle" else None
        at_the_end = failure and failure.kind == "exit" and replica.step == final
        if failure and (at_the_end or not finished.torchft):
            yield ev.Ending("failed", MeshError.exit_code, ev.cause_of(failure), failure.detail)
            return
        if replica.incarnation < 0 and not finished.torchft:
            yield ev.Ending("failed", AllocationError.exit_code, f"{replica.group} never got hosts")
            return
    yield ev.Ending("succeeded", 0)


def wind_down(state: State, now: float) -> Iterator[ev.Event]:
    ending = state.ending
    assert ending
    if any(replica.live for replica in state.replicas):
        yield from _stop_all(state, STOP_GRACE if ending.state == "stopped" else FAILURE_GRACE)
    elif not state.submitting:
        yield ev.Ended(ending.state, ending.exit_code, ending.cause, ending.detail)
