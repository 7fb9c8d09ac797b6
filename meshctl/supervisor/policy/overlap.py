"""Rules that move a run into its next allocation while the last one still runs.

`begin` marks jobs as expiring. Their hosts then count for nothing, so `jobs.resize` asks for others
and `hosts.check` checks them. The lighthouse and the supervisor go first, while every replica has
the model, and then the replicas one at a time. `endings.time_limit` has what happens otherwise.
"""

from collections.abc import Iterator

from meshctl.store import events as ev
from meshctl.store.records import Host, Job, Replica
from meshctl.store.state import State
from meshctl.supervisor.policy import limits, nvlink, placement, turns

TOGETHER_SHARE = 0.25  # of the overlap; jobs that are due within it are replaced together


def begin(state: State, now: float) -> Iterator[ev.Event]:
    plan, recovery = state.plan, state.plan.config.recovery
    if not (recovery.overlap and state.replicas):
        return
    renewable = [
        job
        for job in state.jobs.values()
        if job.live and not job.expiring and job.allocation < recovery.resubmit
    ]
    first = min(renewable, key=lambda job: limits.overlap_at(plan, job), default=None)
    if not (first and first.ends_at and now >= limits.overlap_at(plan, first)):
        return
    if any(_precedes(job, first) for job in state.expiring_jobs):
        return  # the run is still moving into it
    soon = now + TOGETHER_SHARE * max(0, first.ends_at - now)
    peers = (job for job in renewable if job.allocation == first.allocation)
    due = [job.id for job in peers if limits.overlap_at(plan, job) <= soon]
    yield ev.OverlapStarted(due, first.ends_at)


def _precedes(job: Job, other: Job) -> bool:
    return job.allocation < other.allocation and (job.ends_at or 0) < (other.ends_at or 0)


def is_rolling(state: State) -> bool:
    """Whether replicas can move one at a time, and so train in two allocations at once."""
    return turns.can_heal(state) and not _is_tied_to_one_job(state)


def _is_tied_to_one_job(state: State) -> bool:
    return nvlink.binds(state) and not state.plan.job_per_group


def _lasting_hosts(state: State) -> list[Host]:
    good = (host for host in state.hosts.values() if host.health == "good")
    return [host for host in good if not host.expiring and host.name not in state.unfit]


def _next_hosts(state: State, replica: Replica) -> list[str]:
    """Its group, with lasting hosts in place of the expiring. Empty if it need not or cannot."""
    members = state.hosts_of(replica.group)
    if not any(host.usable and host.expiring for host in members):
        return []
    size = state.plan.groups[replica.group]
    spares = [host for host in _lasting_hosts(state) if not host.group]
    if nvlink.binds(state):
        return [host.name for host in nvlink.whole_set(spares, size)]
    staying = [host for host in members if host.usable and not host.expiring]
    lighthouse = state.lighthouse.host if state.lighthouse else None
    for pool in ([host for host in spares if host.name != lighthouse], spares):
        if len(staying) + len(pool) < size:
            continue
        if not staying:
            return placement.place(pool, {replica.group: size})[replica.group]
        newcomers = placement.best_spares(pool, staying, size - len(staying))
        return [host.name for host in (*staying, *newcomers)]
    return []


def relocate(state: State, now: float) -> Iterator[ev.Event]:
    """A replica that has stopped, for whatever reason, starts again on hosts that last."""
    if not state.expiring_jobs or _is_tied_to_one_job(state):
        return
    for replica in state.replicas:
        if replica.phase == "idle" and (hosts := _next_hosts(state, replica)):
            yield ev.Placed(replica.group, hosts)
            return


def move(state: State, now: float) -> Iterator[ev.Event]:
    if not state.expiring_jobs or not _is_quiet(state) or not _lasting_hosts(state):
        return
    rolling = is_rolling(state)
    leaving = {job.id for job in state.expiring_jobs if rolling or _is_empty(state, job)}
    if service := _next_service(state, leaving):
        if all(replica.phase in ("idle", "running") for replica in state.replicas):
            yield service
        return
    if not rolling or _yields_to_an_update(state, now):
        return
    for replica in sorted(state.replicas, key=lambda replica: _limit_of(state, replica)):
        if turns.may_leave(state, replica) and _next_hosts(state, replica):
            yield ev.ReplicaMoving(replica.index)
            yield turns.leave(state, replica)
            return


def _is_quiet(state: State) -> bool:
    """Whether nothing is under way that a move would disturb, or that would overtake it."""
    has_lighthouse = isinstance(state.lighthouse, ev.LighthouseStarted)
    lacks_lighthouse = state.plan.config.lighthouse and not has_lighthouse
    is_busy = state.checking or state.preparing or state.supervisor_leaves or state.time_warned
    return not (is_busy or lacks_lighthouse)


def _next_service(state: State, jobs: set[str]) -> ev.LighthouseMoving | ev.SupervisorMoving | None:
    """The move of the lighthouse or else the supervisor, if one is still in `jobs`.

    Each is tried once. One that comes up in those jobs again is replaced when they end.
    """
    services = (ev.LighthouseMoving, state.lighthouse), (ev.SupervisorMoving, state.supervisor)
    for moving, service in services:
        host = state.hosts.get(service.host) if service else None
        if host and host.job in jobs and moving not in state.moves_tried:
            return moving(host.name)
    return None


def _yields_to_an_update(state: State, now: float) -> bool:
    """Moves wait for an update, but only for half of the overlap, lest the model be lost."""
    plan, jobs = state.plan, state.expiring_jobs
    halfway = min((limits.overlap_at(plan, job) + limits.save_at(plan, job)) / 2 for job in jobs)
    return state.updates.under_way and now < halfway


def _limit_of(state: State, replica: Replica) -> float:
    jobs = (state.jobs[host.job] for host in state.hosts_of(replica.group))
    return min((limits.save_at(state.plan, job) for job in jobs), default=0)


def _replicas_in(state: State, job: Job) -> list[Replica]:
    """Those that have processes there, or would start there."""
    own = {host.name for host in state.hosts.values() if host.job == job.id and host.usable}
    return [
        replica
        for replica in state.replicas
        if own.intersection(replica.hosts if replica.live else state.groups[replica.group])
    ]


def _is_empty(state: State, job: Job) -> bool:
    return not _replicas_in(state, job)


def is_dispensable(state: State, job: Job) -> bool:
    """Whether training goes on if the job is given up, so that nobody need save."""
    others = (other for other in state.jobs.values() if other is not job)
    if not job.expiring or state.time_warned or not any(o.live and o.started_at for o in others):
        return False
    lasting = {host.name for host in _lasting_hosts(state)}
    holders = sum(r.holds_the_model and lasting.issuperset(r.hosts) for r in state.replicas)
    return _is_empty(state, job) or (is_rolling(state) and holders >= state.plan.min_groups)


def _closing_jobs(state: State, now: float) -> list[Job]:
    """Those whose time is up, and which the run can do without."""
    due = (job for job in state.expiring_jobs if now >= limits.save_at(state.plan, job))
    return [job for job in due if is_dispensable(state, job)]


def left_behind(state: State, now: float) -> list[Replica]:
    """The replicas that found no place in time. They wait for hosts while the others train."""
    return [replica for job in _closing_jobs(state, now) for replica in _replicas_in(state, job)]


def release(state: State, now: float) -> Iterator[ev.Event]:
    for job in _closing_jobs(state, now):
        live = [replica for replica in _replicas_in(state, job) if replica.live]
        if not live:
            yield ev.JobReleased(job.id)
            return
        if active := [replica for replica in live if replica.active]:
            for replica in active:
                yield ev.ReplicaMoving(replica.index)
                yield turns.leave(state, replica)
            return
    if not _is_quiet(state):
        return
    for job in state.expiring_jobs:
        is_needed = _next_service(state, {job.id}) or not _is_empty(state, job)
        if not is_needed and is_dispensable(state, job):
            yield ev.JobReleased(job.id)
            return


def to_resume_from(state: State) -> Job | None:
    """The job that a run which cannot heal may now save and leave, as its next hosts are ready."""
    if not state.expiring_jobs or is_rolling(state) or state.checking or state.updates.under_way:
        return None
    if len(placement.place(_lasting_hosts(state), state.plan.groups)) < len(state.groups):
        return None
    return next((job for job in state.expiring_jobs if not _is_empty(state, job)), None)


def renewal(state: State) -> Iterator[ev.Event]:
    """Once the workers have saved: carry on in the jobs that were asked for early, if any."""
    assert state.time_up
    ending = state.jobs.get(state.time_up.job)
    kept = [job.id for job in state.jobs.values() if job.live and not job.expiring]
    hosts = [host for host in state.hosts.values() if host.job in kept and host.usable]
    queued = sum(state.jobs[job].size for job in kept if state.jobs[job].phase == "pending")
    is_short = queued + len(hosts) < sum(state.plan.groups.values())
    if not (ending and ending.expiring) or (is_short and _is_tied_to_one_job(state)):
        yield ev.Renewing()
        return
    placed = placement.place(_lasting_hosts(state), state.plan.groups)
    is_checked = len(placed) == len(state.groups)
    yield ev.Renewing(kept=kept, is_checked=is_checked)
    if is_checked:
        yield from (ev.Placed(group, names) for group, names in placed.items())
