"""Rules that end a run, or its allocation."""

from collections.abc import Iterator

from meshctl import text
from meshctl.errors import AllocationError, MeshError
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.store.state import State
from meshctl.supervisor.policy import limits, overlap
from meshctl.supervisor.policy.hosts import RETURN_TIMEOUTS, reasons
from meshctl.supervisor.policy.jobs import supply
from meshctl.supervisor.policy.replicas import FAILURE_GRACE, same_everywhere, symptom

MAX_STARTUP_FAILURES = 3  # identical failures at start-up before the script is blamed
STOP_GRACE = 10.0
SETTLE_SECONDS = 10
GRACE_SHARE = 0.9  # of the time left; the rest is for asking for the next allocation


def cancelled_job(state: State) -> str | None:
    """The job whose cancellation means that the user wants the run to end."""
    started = [job for job in state.jobs.values() if not job.released and job.started_at]
    cancelled = [job for job in started if job.end == "cancelled"]
    if not cancelled:
        return None
    # Of one job for each group, any can be replaced. Only cancelling the last ends the run.
    was_the_last = cancelled[-1] is started[-1] and all(job.phase == "ended" for job in started)
    return cancelled[-1].id if was_the_last or not state.plan.job_per_group else None


def cancelled(state: State, now: float) -> Iterator[ev.Event]:
    if job := cancelled_job(state):
        yield ev.Ending("stopped", AllocationError.exit_code, f"job {job} was cancelled")


def script_is_broken(state: State, now: float) -> Iterator[ev.Event]:
    if failure := same_everywhere(state, MAX_STARTUP_FAILURES):
        cause = f"the trainer fails at every start: {ev.cause_of(failure)}"
        yield ev.Ending("failed", MeshError.exit_code, cause, failure.detail)


def restarts_used_up(state: State, now: float) -> Iterator[ev.Event]:
    limit = state.plan.config.recovery.max_restarts
    spent = next((replica for replica in state.replicas if replica.failures > limit), None)
    if spent is None:
        return
    last, first = spent.last_failure, state.first_failure
    assert last and first
    cause, detail = f"{ev.cause_of(last)}, and max_restarts ({limit}) is used up", last.detail
    if symptom(first) != symptom(last):
        detail += f"\nThe first failure: {ev.cause_of(first)}"
    error = AllocationError if last.kind == "host" else MeshError
    yield ev.Ending("failed", error.exit_code, cause, detail.strip())


def lighthouse_is_broken(state: State, now: float) -> Iterator[ev.Event]:
    failures = state.lighthouse_startup_failures
    if len(failures) >= MAX_STARTUP_FAILURES:
        yield ev.Ending("failed", MeshError.exit_code, failures[-1].reason)


def too_few_hosts(state: State, now: float) -> Iterator[ev.Event]:
    plan, recovery = state.plan, state.plan.config.recovery
    needed = plan.min_groups * plan.config.mesh.hosts_per_replica
    usable = sum(host.usable for host in state.hosts.values())
    if not state.replicas or usable >= needed:
        return
    more_may_come = supply(state) >= needed or (plan.can_grow and not state.refusals)
    patience = (
        recovery.replace_timeout if more_may_come else RETURN_TIMEOUTS * recovery.host_timeout
    )
    if now - state.last_loss > patience:
        bad = [host for host in state.hosts.values() if not host.usable]
        cause = f"{usable} of the {text.count(needed, 'host')} needed are left: {reasons(bad)}"
        refusal = state.refusals[-1].reason if state.refusals else ""
        yield ev.Ending("failed", AllocationError.exit_code, cause, refusal)


def time_limit(state: State, now: float) -> Iterator[ev.Event]:
    plan, warning = state.plan, limits.saving(state.plan).warning
    for job in state.jobs.values():
        is_due = state.replicas and job.live and now >= limits.save_at(plan, job)
        if not (is_due and job.ends_at) or overlap.is_dispensable(state, job):
            continue
        if now >= limits.stop_at(plan, job):
            yield ev.TimeUp(job.ends_at, job.id)
            return
        if warning and not state.time_warned and any(_has_settled(r, now) for r in state.replicas):
            yield ev.TimeWarned(job.ends_at, warning.number, job.id)
            return


def next_allocation_is_ready(state: State, now: float) -> Iterator[ev.Event]:
    """A run that cannot heal saves now, as at the limit, rather than hold two allocations."""
    to_save, warning = limits.saving(state.plan)
    warned = state.time_warned
    if warned:
        if warned.early and now >= warned.ends_at - to_save:
            yield ev.TimeUp(warned.ends_at, warned.job, early=True)
        return
    job = overlap.to_resume_from(state)
    if job and job.ends_at and all(_has_settled(r, now) for r in state.replicas if r.live):
        if warning:
            yield ev.TimeWarned(now + warning.seconds, warning.number, job.id, early=True)
        else:
            yield ev.TimeUp(min(now + to_save, job.ends_at), job.id, early=True)


def _may_renew(state: State, job: str) -> bool:
    return state.allocation_of(job) < state.plan.config.recovery.resubmit


def _has_settled(replica: Replica, now: float) -> bool:
    """Whether its script can be expected to have set its handlers."""
    is_old = now - replica.started_at > SETTLE_SECONDS
    return replica.phase == "running" and (replica.step is not None or is_old)


def _yet_to_stop(state: State) -> list[Replica]:
    return [replica for replica in state.replicas if replica.live and replica.phase != "stopping"]


def _must_flush(state: State) -> bool:
    return state.has_vaults and not isinstance(state.flush, ev.VaultsFlushed)


def _flush(state: State) -> Iterator[ev.Event]:
    if state.flush is None:
        yield ev.VaultsFlushing()


def hand_over(state: State, now: float) -> Iterator[ev.Event]:
    """At the time limit: stop the workers, then renew the allocation or end the run."""
    assert state.time_up
    if any(replica.live for replica in state.replicas):
        time_left = max(0, state.time_up.ends_at - now)
        for replica in _yet_to_stop(state):
            yield ev.ReplicaStopping(replica.index, round(GRACE_SHARE * time_left, 1))
    elif _must_flush(state):
        yield from _flush(state)
    elif state.submitting:
        return
    elif _may_renew(state, state.time_up.job):
        yield from overlap.renewal(state)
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
    warned = state.time_warned
    if warned and _may_renew(state, warned.job):  # it has more likely saved than finished
        yield ev.TimeUp(warned.ends_at, warned.job, warned.early)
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
        for replica in _yet_to_stop(state):
            if ending.state == "stopped":
                grace = STOP_GRACE
            elif replica.phase == "running":
                grace = state.plan.config.recovery.checkpoint_time
            else:
                grace = FAILURE_GRACE
            yield ev.ReplicaStopping(replica.index, grace)
    elif _must_flush(state):
        yield from _flush(state)
    elif not state.submitting:
        if state.flush_failure and ending.state == "succeeded":  # but its result is lost
            ending = ev.Ending("failed", MeshError.exit_code, state.flush_failure)
        yield ev.ended(ending)
