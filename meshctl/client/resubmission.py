"""A new allocation for a run that lost all its jobs at once, and with them its supervisor."""

from collections.abc import Iterator, Mapping

from meshctl.allocators import JobStatus
from meshctl.store import events as ev
from meshctl.store.state import State

MAX_RESUBMISSIONS = 5  # in a row, with no sustained progress between


def is_due(state: State, last_jobs: Mapping[str, JobStatus], now: float) -> bool:
    """Whether the run deserves one, now that `last_jobs` have ended and it has no other."""
    limit = min(MAX_RESUBMISSIONS, state.plan.config.recovery.max_restarts)
    wants_hosts = bool(state.replicas) and not (state.ending or state.finished)
    taken_away = all(seen.end in ("node-failure", "preempted") for seen in last_jobs.values())
    is_forgiven = any(replica.active and replica.has_progressed(now) for replica in state.replicas)
    used = 0 if is_forgiven else state.resubmissions
    return wants_hosts and taken_away and state.plan.can_grow and used < limit


def is_under_way(state: State) -> bool:
    """Whether the owner has decided on one, and has yet to submit its jobs."""
    return state.resubmissions > 0 and state.submitting and not state.supervisor


def events(state: State, last_jobs: Mapping[str, JobStatus]) -> Iterator[ev.Event]:
    """What the supervisor had no time to record, and then the decision."""
    for job, seen in last_jobs.items():
        if state.jobs[job].end != seen.end:
            yield ev.JobEnded(job, seen.state, seen.end)
    for replica in state.replicas:
        if replica.active and replica.hosts:
            yield ev.ReplicaFailed(replica.index, "host", replica.hosts[0], None, "lost its job")
        if replica.live:
            yield ev.ReplicaStopped(replica.index)
    if state.model_in_memory:
        yield ev.StateLost(state.best_step or 0)
    yield ev.Renewing(by_owner=True)
