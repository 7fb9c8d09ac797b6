"""The recovery policy: from a run's state to what should happen next. Pure.

`decide` returns decisions as journal events. The supervisor records each, which changes the state,
carries it out, and asks again until nothing is left to decide. So a new supervisor needs nothing
but the journal to take over.
"""

from collections.abc import Callable, Iterator

from meshctl import text
from meshctl.allocators import hostlist
from meshctl.errors import AllocationError, FabricError, MeshError
from meshctl.journal import events as ev
from meshctl.state import TAKEN_BACK, Host, Replica, State
from meshctl.train import placement

STRIKES = 3  # failures on one host before its replica moves
FALSE_STARTS = 3  # identical failures at start-up before the script is blamed
FAILURE_GRACE = 2.0
STOP_GRACE = 10.0
STRAGGLER_SECONDS = 10  # for the other jobs, once enough have started
MAX_BACKOFF = 30.0
REFERENCES = 3

Decisions = Iterator[ev.Event]


def decide(state: State, now: float) -> list[ev.Event]:
    """The decisions of the first rule that has any."""
    if state.ended:
        return []
    rules: tuple[Callable[[State, float], Decisions], ...]
    if state.ending:
        rules = (_wind_down,)
    elif state.time_up:
        rules = (_cancelled, _hand_over)
    elif not state.ready:
        rules = (_cancelled, _bring_up, _place, _check, _swap)
    elif state.finished:
        rules = (_cancelled, _stop_broken, _finish)
    else:
        rules = (_cancelled, _stop_broken, _give_up, _time_limit, _suspect, _check, _swap)
        rules += (_lighthouse, _start, _resize)
    for rule in rules:
        if decisions := list(rule(state, now)):
            return decisions
    return []


# Bringing the mesh up


def _bring_up(state: State, now: float) -> Decisions:
    plan, hosts = state.plan, state.hosts.values()
    if state.checking:
        return
    if plan.check_only:
        if state.check:
            failed = state.check.verdict == "fail"
            cause = "the fabric check failed" * failed
            yield ev.Ending(
                "failed" if failed else "succeeded", FabricError.exit_code * failed, cause
            )
        return
    needed = sum(plan.groups.values())
    if _supply(state) < needed and not state.submitting:
        excluded = [host for host in hosts if host.health == "excluded"]
        bad = excluded or [host for host in hosts if not host.usable]
        cause = _grouped(bad) or "the jobs ended before their hosts came up"
        left = f"{_supply(state)} of the {text.count(needed, 'host')} needed are left"
        error, title = (
            (FabricError, "the fabric check failed: ") if excluded else (AllocationError, "")
        )
        yield ev.Ending("failed", error.exit_code, f"{title}{cause}", left + _log_of(bad))
    elif sum(map(state.is_whole, state.groups)) >= plan.min_groups and not any(_swap(state, now)):
        yield ev.Ready()


def _grouped(hosts: list[Host]) -> str:
    by_reason: dict[str, list[str]] = {}
    for host in hosts:
        by_reason.setdefault(host.reason.partition("\n")[0], []).append(host.name)
    causes = [f"{hostlist.fold(names)}: {reason}" for reason, names in by_reason.items()]
    return "; ".join(causes[:3]) + ("; and more" if causes[3:] else "")


def _log_of(hosts: list[Host]) -> str:
    """A reason's further lines, which hold the end of a host's log."""
    return "".join(hosts[0].reason.partition("\n")[1:]) if hosts else ""


def _gathered(state: State, now: float) -> bool:
    """Whether to go ahead with the hosts that have come, or to wait for more."""
    if state.check:
        return True
    if state.submitting or any(host.health == "starting" for host in state.hosts.values()):
        return False
    if not any(job.live and job.phase == "pending" for job in state.jobs.values()):
        return True
    plan = state.plan
    enough = sum(sorted(plan.groups.values())[: plan.min_groups])
    first = min(
        (job.started_at for job in state.jobs.values() if job.live and job.started_at), default=now
    )
    present = sum(host.usable for host in state.hosts.values())
    return not plan.check_only and present >= enough and now - first >= STRAGGLER_SECONDS


def _place(state: State, now: float) -> Decisions:
    """Place before the check, so that a bad host's replacement can be told as a swap."""
    if not state.check and not any(state.groups.values()) and _gathered(state, now):
        hosts = [host for host in state.hosts.values() if host.usable]
        for group, names in placement.place(hosts, state.plan.groups).items():
            yield ev.Placed(group, names)


def _check(state: State, now: float) -> Decisions:
    unchecked = [host for host in state.hosts.values() if host.health == "unchecked"]
    if state.checking or not unchecked or not _gathered(state, now):
        return
    groups = {host.group for host in unchecked}
    busy = {replica.group for replica in state.replicas if replica.live}
    good = [host for host in state.hosts.values() if host.health == "good"]
    # Future partners first, and training hosts last.
    good.sort(key=lambda host: (host.group in busy, host.group not in groups))
    references = good[: max(REFERENCES, len(unchecked))]
    yield ev.CheckStarted([host.name for host in unchecked], [host.name for host in references])


def _swap(state: State, now: float) -> Decisions:
    """Mend the first group that can be mended, with spares or with other broken groups' hosts."""
    busy = {replica.group for replica in state.replicas if replica.phase != "idle"}
    idle = [group for group in state.groups if group not in busy]
    hosts = state.hosts
    spares = [host for host in hosts.values() if host.health == "good" and not host.group]
    broken = [
        group
        for group in idle
        if sum(hosts[name].usable for name in state.groups[group]) < state.plan.groups[group]
    ]
    for group in broken:
        members = [hosts[name] for name in state.groups[group]]
        gaps: list[Host | None] = [host for host in members if not host.usable]
        gaps += [None] * (state.plan.groups[group] - len(members))
        chosen = placement.best_spares(spares, members, len(gaps))
        if state.replicas and state.ready:
            donors = (
                hosts[name] for other in broken if other != group for name in state.groups[other]
            )
            chosen += [host for host in donors if host.health == "good"][: len(gaps) - len(chosen)]
        if len(chosen) == len(gaps):
            for old, new in zip(gaps, chosen, strict=True):
                why = old.reason.partition("\n")[0] if old else "the place was empty"
                yield ev.Swapped(group, old.name if old else None, new.name, why)
            return
    for group in idle:
        members = [hosts[name] for name in state.groups[group]]
        trusted = [spare for spare in spares if not spare.suspect]
        for host in members:
            if host.suspect and host.health == "good" and trusted:
                (new,) = placement.best_spares(trusted, members, 1)
                yield ev.Swapped(group, host.name, new.name, "its workers kept failing")
                return


# Training


def _lighthouse(state: State, now: float) -> Decisions:
    if not (state.replicas and state.plan.config.lighthouse):
        return
    if state.lighthouse:
        host = state.hosts[state.lighthouse.host]
        if host.health in ("lost", "starting") and isinstance(
            state.lighthouse, ev.LighthouseStarted
        ):
            yield ev.LighthouseLost(f"its host {host.name} was lost")
        return
    seat = state.supervisor.host if state.supervisor else None
    if good := [host for host in state.hosts.values() if host.health == "good"]:
        # Away from workers if possible: a replica that is cut off together with the lighthouse
        # makes a quorum of its own. Else beside the supervisor, so that few hosts are special.
        good.sort(key=lambda host: (host.group is not None, host.name != seat))
        yield ev.LighthouseStarting(good[len(state.lighthouse_false_starts) % len(good)].name)


def _start(state: State, now: float) -> Decisions:
    if not state.replicas or state.preparing:
        return
    if state.backend is None:
        yield ev.Preparing()
        return
    if state.plan.config.lighthouse and not isinstance(state.lighthouse, ev.LighthouseStarted):
        return
    for replica in state.replicas:
        if (
            replica.phase == "idle"
            and state.is_whole(replica.group)
            and now >= _restart_at(replica)
        ):
            yield ev.ReplicaStarting(replica.index, replica.incarnation + 1)


def _restart_at(replica: Replica) -> float:
    """At once, unless the replica keeps failing before its first step."""
    if len(replica.false_starts) < 2:
        return 0
    delay = 0.5 * 2.0 ** min(len(replica.false_starts) - 2, 10)
    return replica.false_starts[-1].time + min(delay, MAX_BACKOFF)


def _stop_broken(state: State, now: float) -> Decisions:
    recovery = state.plan.config.recovery
    for replica in state.replicas:
        gone = [h for h in map(state.hosts.get, replica.hosts) if h and h.health != "good"]
        if replica.active and gone:
            host = gone[0]
            fate = "was excluded" if host.health == "excluded" else "was lost"
            summary = f"{fate}: {host.reason}" if host.reason else fate
            yield ev.ReplicaFailed(
                replica.index, "host", host.name, None, summary, since=host.since
            )
        elif replica.phase == "failed":
            # SLURM signals a preempted job's workers too. Let them save, while it allows.
            evicted = any(TAKEN_BACK in host.reason or "PREEMPTED" in host.reason for host in gone)
            yield ev.ReplicaStopping(
                replica.index, recovery.checkpoint_time if evicted else FAILURE_GRACE
            )
    holders = [
        r for r in state.replicas if r.phase in ("running", "finished") and r.step is not None
    ]
    if state.model_in_memory and not holders:
        yield ev.StateLost(state.best_step or 0)


def _same_everywhere(state: State, times: int) -> ev.ReplicaFailed | None:
    """The failure with which every replica's last `times` starts ended, if there is one."""
    if state.best_step is not None:
        return None
    tried = [
        replica.false_starts[-times:] for replica in state.replicas if replica.incarnation >= 0
    ]
    summaries = {failure.summary for failures in tried for failure in failures}
    if tried and all(len(failures) == times for failures in tried) and len(summaries) == 1:
        first = tried[0][0]  # a kill comes from outside, and says nothing about the script
        return None if first.summary.endswith(("SIGKILL", "SIGTERM")) else first
    return None


def _suspect(state: State, now: float) -> Decisions:
    if _same_everywhere(state, 1):
        return
    for replica in state.replicas:
        for host in (state.hosts[name] for name in state.groups[replica.group]):
            if replica.phase == "idle" and host.health == "good" and len(host.strikes) >= STRIKES:
                yield ev.HostSuspected(host.name)


# Hosts and jobs


def _supply(state: State) -> int:
    """The hosts that the run has or has been promised."""
    queued = sum(job.size for job in state.jobs.values() if job.live and job.phase == "pending")
    return queued + sum(host.usable for host in state.hosts.values())


def shortfall(state: State) -> list[int]:
    """The sizes of the jobs to submit now. Spares get their own, which may wait longer."""
    plan, supply = state.plan, _supply(state)
    if supply == 0:
        return plan.job_sizes
    for_groups = max(0, sum(plan.groups.values()) - supply)
    most = max(plan.groups.values()) if plan.config.slurm.jobs == "per-replica" else plan.hosts
    sizes = [most] * (for_groups // most) + [for_groups % most, plan.hosts - supply - for_groups]
    return [size for size in sizes if size > 0]


def _resize(state: State, now: float) -> Decisions:
    plan = state.plan
    if not (state.replicas and plan.can_grow) or state.submitting or state.checking:
        return
    surplus = _supply(state) - plan.hosts
    seats = {role.host for role in (state.supervisor, state.lighthouse) if role}
    members: dict[str, list[Host]] = {}
    for host in state.hosts.values():
        members.setdefault(host.job, []).append(host)
    for job in reversed([job for job in state.jobs.values() if job.live]):
        hosts = members.get(job.id, [])
        worth = job.size if job.phase == "pending" else sum(host.usable for host in hosts)
        needed = any(host.name in seats or (host.usable and host.group) for host in hosts)
        if not needed and worth <= max(0, surplus):
            yield ev.JobReleased(job.id)
            return
    pause = min(30 * 2.0 ** min(len(state.refusals), 10), 1800)
    if surplus < 0 and (not state.refusals or now >= state.refusals[-1].time + pause):
        yield ev.HostsWanted()


# Endings


def cancelled_job(state: State) -> str | None:
    """The job whose cancellation means that the user wants the run to end."""
    started = [job for job in state.jobs.values() if not job.released and job.started_at]
    # squeue shows a cancelled job as COMPLETING until its processes have gone.
    cancelled = [job.id for job in started if job.outcome in ("CANCELLED", "COMPLETING")]
    single = state.plan.config.slurm.jobs == "single"
    nothing_left = all(job.phase == "ended" for job in started) and started[-1:]
    if cancelled and (single or (nothing_left and cancelled[-1] == started[-1].id)):
        return cancelled[-1]
    return None


def _cancelled(state: State, now: float) -> Decisions:
    if job := cancelled_job(state):
        yield ev.Ending("stopped", AllocationError.exit_code, f"job {job} was cancelled")


def _give_up(state: State, now: float) -> Decisions:
    plan, recovery = state.plan, state.plan.config.recovery

    def failed(cause: str, detail: str = "") -> ev.Ending:
        return ev.Ending("failed", MeshError.exit_code, cause, detail)

    if failure := _same_everywhere(state, FALSE_STARTS):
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
        hope = _supply(state) >= needed or (plan.can_grow and not state.refusals)
        # Without hope of new hosts, there is still that of a cut link healing.
        patience = recovery.replace_timeout if hope else 3 * recovery.host_timeout
        if usable < needed and now - state.last_loss > patience:
            bad = [host for host in state.hosts.values() if not host.usable]
            cause = f"{usable} of the {text.count(needed, 'host')} needed are left: {_grouped(bad)}"
            refusal = state.refusals[-1].reason if state.refusals else ""
            yield ev.Ending("failed", AllocationError.exit_code, cause, refusal)


def _time_limit(state: State, now: float) -> Decisions:
    for job in state.jobs.values():
        if state.replicas and job.live and job.ends_at and job.started_at:
            warning = min(
                state.plan.config.recovery.checkpoint_time, (job.ends_at - job.started_at) / 2
            )
            if now >= job.ends_at - warning:
                yield ev.TimeUp(job.ends_at)
                return


def _stop_all(state: State, grace: float) -> Decisions:
    for replica in state.replicas:
        if replica.live and replica.phase != "stopping":
            yield ev.ReplicaStopping(replica.index, grace)


def _hand_over(state: State, now: float) -> Decisions:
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


def _finish(state: State, now: float) -> Decisions:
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


def _wind_down(state: State, now: float) -> Decisions:
    ending = state.ending
    assert ending
    if any(replica.live for replica in state.replicas):
        yield from _stop_all(state, STOP_GRACE if ending.state == "stopped" else FAILURE_GRACE)
    elif not state.submitting:
        yield ev.Ended(ending.state, ending.exit_code, ending.cause, ending.detail)
