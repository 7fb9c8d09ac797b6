"""Rules that bring the mesh up, and keep each group supplied with checked hosts."""

from collections.abc import Iterator

from meshctl import hostlist, text
from meshctl.errors import AllocationError, FabricError
from meshctl.store import events as ev
from meshctl.store.records import Host
from meshctl.store.state import State
from meshctl.supervisor.policy import nvlink, placement
from meshctl.supervisor.policy.jobs import shortfall, supply

STRAGGLER_SECONDS = 10  # for the other jobs, once enough have started
REFERENCES = 3  # the fewest good hosts to check new ones against
RETURN_TIMEOUTS = 3  # host_timeouts to wait for a lost host's return, when no other can come
_MAX_REASONS = 3


def bring_up(state: State, now: float) -> Iterator[ev.Event]:
    plan, hosts = state.plan, state.hosts.values()
    if state.checking:
        return
    if plan.check_only:
        if state.check and state.check.verdict == "fail":
            yield ev.Ending("failed", FabricError.exit_code, _check_failed(state))
        elif state.check:
            yield ev.Ending("succeeded", 0)
        return
    needed = sum(plan.groups.values())
    is_short = supply(state) < needed and not state.submitting
    if is_short and _may_ask_for_more(state):
        if state.check:
            yield ev.Ready()  # from here on, it is as if the bad hosts had been lost while training
    elif is_short:
        excluded = [host for host in hosts if host.health == "excluded"]
        bad = excluded or [host for host in hosts if not host.usable]
        cause = reasons(bad) or "the jobs ended before their hosts came up"
        left = f"{supply(state)} of the {text.count(needed, 'host')} needed are left"
        if excluded:
            cause = f"{_check_failed(state)}: {cause}"
        error = FabricError if excluded else AllocationError
        yield ev.Ending("failed", error.exit_code, cause, left + _log_of(bad))
    elif sum(map(state.is_whole, state.groups)) >= plan.min_groups and not any(swap(state, now)):
        yield ev.Ready()


def _may_ask_for_more(state: State) -> bool:
    """The first allocation fails quickly, while its user watches. A later one must not."""
    has_hosts = any(host.usable for host in state.hosts.values())
    return state.was_ever_ready and bool(state.replicas) and state.plan.can_grow and has_hosts


def _check_failed(state: State) -> str:
    stages = " and ".join(state.check.failed_stages if state.check else ())
    return f"the {stages} check failed" if stages else "the check failed"


def reasons(hosts: list[Host]) -> str:
    """Why these hosts are out, with those that share a reason folded together."""
    by_reason: dict[str, list[str]] = {}
    for host in hosts:
        by_reason.setdefault(host.short_reason, []).append(host.name)
    causes = [f"{hostlist.fold(names)}: {reason}" for reason, names in by_reason.items()]
    if len(causes) > _MAX_REASONS:
        causes = [*causes[:_MAX_REASONS], "and more"]
    return "; ".join(causes)


def _log_of(hosts: list[Host]) -> str:
    """A reason's further lines, which hold the end of a host's log."""
    return hosts[0].reason.removeprefix(hosts[0].short_reason) if hosts else ""


def _gathered(state: State, now: float) -> bool:
    """Whether to go ahead with the hosts that have come, or to wait for more."""
    if state.check:
        return True
    if state.submitting or any(host.health == "starting" for host in state.hosts.values()):
        return False
    if not any(job.is_queued for job in state.jobs.values()):
        return True
    plan = state.plan
    enough = sum(sorted(plan.groups.values())[: plan.min_groups])
    first = min(
        (job.started_at for job in state.jobs.values() if job.live and job.started_at), default=now
    )
    present = sum(host.usable for host in state.hosts.values())
    return not plan.check_only and present >= enough and now - first >= STRAGGLER_SECONDS


def place(state: State, now: float) -> Iterator[ev.Event]:
    """Place before the check, so that a bad host's replacement can be told as a swap."""
    if not state.check and not any(state.groups.values()) and _gathered(state, now):
        hosts = [host for host in state.hosts.values() if host.usable]
        for group, names in placement.place(hosts, state.plan.groups).items():
            yield ev.Placed(group, names)


def check(state: State, now: float) -> Iterator[ev.Event]:
    unchecked = [host for host in state.hosts.values() if host.health == "unchecked"]
    if state.checking or not unchecked or not _gathered(state, now):
        return
    if state.expiring_jobs and not any(h.group for h in unchecked) and _more_are_near(state, now):
        return
    groups = {host.group for host in unchecked}
    busy = {replica.group for replica in state.replicas if replica.live}
    good = [host for host in state.hosts.values() if host.health == "good"]
    # Future partners first, and training hosts last.
    good.sort(key=lambda host: (host.group in busy, host.group not in groups))
    references = good[: max(REFERENCES, len(unchecked))]
    yield ev.CheckStarted([host.name for host in unchecked], [host.name for host in references])


def _more_are_near(state: State, now: float) -> bool:
    """The next allocation is best checked as a whole, since its hosts will train together."""
    jobs = (state.jobs[host.job] for host in state.hosts.values() if host.health == "starting")
    return any(now - (job.started_at or 0) < STRAGGLER_SECONDS for job in jobs)


def swap(state: State, now: float) -> Iterator[ev.Event]:
    """Mend the first group that can be mended, with spares or with other broken groups' hosts."""
    busy = {replica.group for replica in state.replicas if replica.phase != "idle"}
    idle = [group for group in state.groups if group not in busy]
    hosts = state.hosts
    spares = [host for host in hosts.values() if host.health == "good" and not host.group]
    broken = [group for group in nvlink.broken_groups(state) if group in idle]
    for group in broken:
        members = state.hosts_of(group)
        gaps: list[Host | None] = [host for host in members if not host.usable]
        gaps += [None] * (state.plan.groups[group] - len(members))
        chosen = placement.best_spares(nvlink.fitting(spares, members), members, len(gaps))
        if state.replicas and state.ready:
            others = (name for other in broken if other != group for name in state.groups[other])
            donors = [hosts[name] for name in others if hosts[name].health == "good"]
            chosen += nvlink.fitting(donors, members)[: len(gaps) - len(chosen)]
        mates = [host for host in members if host.usable]
        if nvlink.binds(state) and (len(chosen) < len(gaps) or not mates):
            gaps += mates
            chosen = nvlink.whole_set(spares, len(gaps))
        if len(chosen) == len(gaps):
            for old, new in zip(gaps, chosen, strict=True):
                yield ev.Swapped(group, old.name if old else None, new.name, _why_replaced(old))
            return
    for group in idle:
        members = state.hosts_of(group)
        fitting = nvlink.fitting(spares, members)
        trusted = [spare for spare in fitting if not (spare.suspect or spare.expiring)]
        for host in members:
            if host.suspect and host.health == "good" and trusted:
                (new,) = placement.best_spares(trusted, members, 1)
                why = "it was slow" if host.is_slow else "its workers kept failing"
                yield ev.Swapped(group, host.name, new.name, why)
                return
    if broken and state.check and nvlink.binds(state):
        yield from _without_a_fitting_spare(state, now, broken)


def _why_replaced(old: Host | None) -> str:
    if old is None:
        return "the place was empty"
    return "its group moves as a whole" if old.usable else old.short_reason


def _without_a_fitting_spare(state: State, now: float, broken: list[str]) -> Iterator[ev.Event]:
    """Counting hosts would find enough, and wait for ever. So say why, and end if too few train."""
    plan, hosts = state.plan, state.hosts.values()
    if state.submitting or any(host.health in ("starting", "unchecked") for host in hosts):
        return
    is_queued = any(job.is_queued for job in state.jobs.values())
    if is_queued and not state.ready:
        return
    may_ask = state.ready and state.replicas and plan.can_grow and bool(shortfall(state))
    recovery = plan.config.recovery
    if is_queued or (may_ask and not state.refusals):
        patience = recovery.replace_timeout
    else:
        patience = RETURN_TIMEOUTS * recovery.host_timeout
    cause = f"{', '.join(broken)} cannot be mended: {nvlink.WHY}"
    may_end = state.replicas or not state.ready  # a mesh without a trainer is its owner's to end
    has_too_few = len(state.groups) - len(broken) < plan.min_groups
    if may_end and has_too_few and now - state.last_loss > patience:
        bad = reasons([host for host in hosts if not host.usable])
        yield ev.Ending("failed", AllocationError.exit_code, cause, bad)
    elif not (may_ask or is_queued or cause in state.notices):
        yield ev.Notice(cause)
