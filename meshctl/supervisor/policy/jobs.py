"""Rules that ask the scheduler for hosts, and give back those that are not needed."""

from collections.abc import Iterator

from meshctl.store import events as ev
from meshctl.store.records import Host
from meshctl.store.state import State
from meshctl.supervisor.policy import nvlink

FIRST_RETRY_SECONDS = 60  # after a refusal; each further one doubles it
MAX_RETRY_SECONDS = 1800


def supply(state: State) -> int:
    """The hosts that the run has or has been promised, but for those that it is leaving."""
    queued = sum(job.size for job in state.jobs.values() if job.is_queued)
    return queued + sum(host.usable and not host.expiring for host in state.hosts.values())


def shortfall(state: State) -> list[int]:
    """The sizes of the jobs to submit now. Spares get their own, which may wait longer."""
    plan, promised = state.plan, supply(state)
    if promised == 0:
        return plan.job_sizes
    if nvlink.binds(state):
        return nvlink.jobs_wanted(state)
    # A job that takes an expiring one's place is to have its size, even while spares are left.
    wanted = plan.hosts if plan.job_per_group and state.expiring_jobs else sum(plan.groups.values())
    for_groups = max(0, wanted - promised)
    most = max(plan.groups.values()) if plan.job_per_group else plan.hosts
    full_jobs, rest = divmod(for_groups, most)
    for_spares = plan.hosts - promised - for_groups
    sizes = [most] * full_jobs + [rest, for_spares]
    return [size for size in sizes if size > 0]


def off_limits(state: State) -> list[str]:
    """The hosts that a further job must not get: the bad ones, and those that have an agent.

    A job that takes whole hosts cannot get those of an expiring one too early, so it may wait
    for them.
    """
    options = state.plan.config.slurm.options
    is_exclusive = options.get("exclusive", state.plan.job_per_group) is True
    may_wait = is_exclusive and "oversubscribe" not in options and not state.has_shared_a_host
    return [
        host.name
        for host in state.hosts.values()
        if host.health == "excluded"
        or (state.jobs[host.job].live and not (host.expiring and may_wait))
    ]


def resize(state: State, now: float) -> Iterator[ev.Event]:
    plan = state.plan
    if not (state.replicas and plan.can_grow) or state.submitting or state.checking:
        return
    surplus = supply(state) - plan.hosts
    is_bound = nvlink.binds(state)
    awaits_a_set = is_bound and nvlink.groups_in_need(state)
    special = {role.host for role in (state.supervisor, state.lighthouse) if role}
    members: dict[str, list[Host]] = {}
    for host in state.hosts.values():
        members.setdefault(host.job, []).append(host)
    for job in reversed([job for job in state.jobs.values() if job.live and not job.expiring]):
        hosts = members.get(job.id, [])
        worth = job.size if job.phase == "pending" else sum(host.usable for host in hosts)
        needed = any(host.name in special or (host.usable and host.group) for host in hosts)
        # Hosts that cannot work together make a surplus of no use.
        if awaits_a_set and nvlink.free_hosts(state, job.id) >= max(plan.groups.values()):
            continue
        if not needed and worth <= max(0, surplus):
            yield ev.JobReleased(job.id)
            return
    is_short = bool(shortfall(state)) if is_bound else surplus < 0
    if is_short and now >= _ask_again_at(state.refusals):
        yield ev.HostsWanted()


def _ask_again_at(refusals: list[ev.HostsRefused]) -> float:
    if not refusals:
        return 0
    return refusals[-1].time + backoff(len(refusals) - 1, FIRST_RETRY_SECONDS, MAX_RETRY_SECONDS)


def backoff(doublings: int, first: float, longest: float) -> float:
    return min(first * 2.0 ** min(doublings, 32), longest)  # the inner limit prevents an overflow
