"""Which hosts can work together where NVLink spans hosts, as on GB200. Pure.

NCCL shares memory between all ranks of one NVLink domain, through an IMEX channel, and SLURM gives
each job a channel of its own. So a host of another job passes every check and then fails in NCCL.
One of another domain would leave its mates' traffic to the far slower network.
"""

from collections.abc import Sequence

from meshctl.store.records import Host
from meshctl.store.state import State

WHY = "hosts that NVLink joins can be replaced only by spares of the same job and NVLink domain"


def binds(state: State) -> bool:
    """Whether any of this holds for the run."""
    return any(host.settings.nvlink_domain for host in state.hosts.values())


def fitting(hosts: Sequence[Host], members: Sequence[Host]) -> list[Host]:
    """Those of `hosts` that can join a group's remaining `members`."""
    mates = [host for host in members if host.usable and host.settings.nvlink_domain]
    places = {(mate.job, mate.settings.nvlink_domain) for mate in mates}
    return [
        host for host in hosts if not places or (host.job, host.settings.nvlink_domain) in places
    ]


def broken_groups(state: State) -> list[str]:
    return [
        group
        for group, names in state.groups.items()
        if sum(state.hosts[name].usable for name in names) < state.plan.groups[group]
    ]


def groups_in_need(state: State) -> set[str]:
    """Those that are broken, or soon will be, as their job is expiring."""
    expiring = {host.group for host in state.hosts.values() if host.expiring and host.group}
    return expiring.union(broken_groups(state))


def whole_set(spares: Sequence[Host], size: int) -> list[Host]:
    """Spares of one job that can be a group by themselves, in few domains. Empty if none can."""
    pools: dict[tuple[str, str | None], list[Host]] = {}
    for host in spares:
        pools.setdefault((host.job, host.settings.nvlink_domain), []).append(host)
    by_job: dict[str, list[Host]] = {}
    for (job, _), pool in sorted(pools.items(), key=lambda item: -len(item[1])):
        by_job.setdefault(job, []).extend(pool)
    return next((hosts[:size] for hosts in by_job.values() if len(hosts) >= size), [])


def jobs_wanted(state: State) -> list[int]:
    """The sizes of new jobs that would help: each can only take over a whole group."""
    if not state.plan.job_per_group:  # the replicas may share a communicator, too
        return []
    size = max(state.plan.groups.values())
    lasting = (job for job in state.jobs.values() if job.live and not job.expiring)
    coming = sum(free_hosts(state, job.id) // size for job in lasting)
    return [size] * max(0, len(groups_in_need(state)) - coming)


def free_hosts(state: State, job: str) -> int:
    """How many hosts that are in no group a live job has, or will have."""
    if state.jobs[job].phase == "pending":
        return state.jobs[job].size
    return sum(host.is_spare for host in state.hosts.values() if host.job == job)
