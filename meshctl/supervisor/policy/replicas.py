"""Rules that start and stop replicas and their lighthouse."""

from collections.abc import Iterator

from msgspec.structs import replace

from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.store.state import State
from meshctl.supervisor.policy import alarms, nvlink, overlap
from meshctl.supervisor.policy.jobs import backoff

MAX_HOST_FAILURES = 3  # failures on one host before its replica moves
FAILURE_GRACE = 2.0
FIRST_BACKOFF, MAX_BACKOFF = 0.5, 30.0


def lighthouse(state: State, now: float) -> Iterator[ev.Event]:
    if not (state.replicas and state.plan.config.lighthouse):
        return
    if state.lighthouse:
        host = state.hosts[state.lighthouse.host]
        has_started = isinstance(state.lighthouse, ev.LighthouseStarted)
        if has_started and (host.is_gone or host.health == "starting"):
            yield ev.LighthouseLost(f"its host {host.name} was lost")
        return
    supervisor_host = state.supervisor.host if state.supervisor else None
    if good := [host for host in state.hosts.values() if host.health == "good"]:
        # Away from workers if possible: a replica that is cut off together with the lighthouse
        # makes a quorum of its own. Else beside the supervisor, so that few hosts are special.
        good.sort(key=lambda host: (host.group is not None, host.name != supervisor_host))
        if not state.lighthouse_startup_failures:
            good.sort(key=lambda host: host.expiring)
        attempt = len(state.lighthouse_startup_failures)  # each one is made on the next host
        yield ev.LighthouseStarting(good[attempt % len(good)].name)


def start(state: State, now: float) -> Iterator[ev.Event]:
    if not state.replicas or state.preparing:
        return
    if state.backend is None:
        yield ev.Preparing()
        return
    if state.plan.config.lighthouse and not isinstance(state.lighthouse, ev.LighthouseStarted):
        return
    left_behind = {replica.index for replica in overlap.left_behind(state, now)}
    for replica in state.replicas:
        if (
            replica.phase == "idle"
            and replica.index not in left_behind
            and state.is_whole(replica.group)
            and now >= _restart_at(replica)
            and state.updates.may_start(replica)
            and not alarms.is_undecided(state, replica.group, now)
        ):
            yield ev.ReplicaStarting(replica.index, replica.incarnation + 1)


def _restart_at(replica: Replica) -> float:
    """At once, unless the replica keeps failing before its first step."""
    failures = replica.startup_failures
    if len(failures) <= 1:
        return 0
    return failures[-1].time + backoff(len(failures) - 2, FIRST_BACKOFF, MAX_BACKOFF)


def stop_broken(state: State, now: float) -> Iterator[ev.Event]:
    recovery = state.plan.config.recovery
    for replica in state.replicas:
        gone = [h for h in map(state.hosts.get, replica.hosts) if h and h.health != "good"]
        if replica.active and gone:
            host = gone[0]
            fate = "was excluded" if host.health == "excluded" else "was lost"
            summary = f"{fate}: {host.reason}" if host.reason else fate
            failure = ev.ReplicaFailed(
                replica.index, "host", host.name, None, summary, since=host.last_seen
            )
            if alarm := state.unfit.get(host.name):
                failure = replace(failure, cause="gpu", gpu=alarm.gpu)
            yield failure
        elif replica.phase == "failed":
            # SLURM signals a preempted job's workers too. Let them save, while it allows.
            evicted = any(host.reclaimed for host in gone)
            may_save = evicted or _leaves_with_the_only_copy(state, replica)
            yield ev.ReplicaStopping(
                replica.index, recovery.checkpoint_time if may_save else FAILURE_GRACE
            )
    if state.model_in_memory and not any(r.holds_the_model for r in state.replicas):
        yield ev.StateLost(
            state.best_step or 0,
            only_replica=len(state.replicas) == 1,
            has_vaults=state.has_vaults,
            has_older=any(r.active and r.behind_at is not None for r in state.replicas),
        )


def _leaves_with_the_only_copy(state: State, replica: Replica) -> bool:
    """Whether it is taken off an unfit host while all its workers still run."""
    failure = replica.last_failure
    if not (failure and failure.kind == "host" and failure.cause == "gpu"):
        return False
    host = state.hosts.get(failure.host)
    return len(state.replicas) == 1 and host is not None and host.health == "excluded"


def leave_slow_hosts(state: State, now: float) -> Iterator[ev.Event]:
    """Stop one replica that has a slow host. `hosts.swap` then gives it the spare."""
    if not state.slow_hosts:
        return
    replica = state.replicas[state.slow_hosts[-1].replica]
    members = [state.hosts[name] for name in replica.hosts] if replica.phase == "running" else []
    is_slow = any(host.is_slow for host in members)
    if is_slow and nvlink.fitting(alarms.trusted_spares(state), members):
        others = [other for other in state.replicas if other is not replica]
        if not others or any(other.holds_the_model for other in others):
            yield ev.ReplicaStopping(replica.index, state.plan.config.recovery.checkpoint_time)


def same_everywhere(state: State, times: int) -> ev.ReplicaFailed | None:
    """The failure with which every replica's last `times` starts ended, if there is one."""
    if state.has_reported_steps:
        return None
    tried = [
        replica.startup_failures[-times:] for replica in state.replicas if replica.incarnation >= 0
    ]
    if not tried or any(len(failures) < times for failures in tried):
        return None
    symptoms = {symptom(failure) for failures in tried for failure in failures}
    first = tried[0][0]
    is_the_hosts = first.cause == "local-disk"
    return None if len(symptoms) > 1 or first.came_from_outside or is_the_hosts else first


def symptom(failure: ev.ReplicaFailed) -> tuple[object, ...]:
    """What is equal for two failures of the same kind, wherever they happened."""
    return failure.kind, failure.exit_code, failure.error, failure.cause


def suspect(state: State, now: float) -> Iterator[ev.Event]:
    if same_everywhere(state, 1):
        return
    for replica in state.replicas:
        for host in state.hosts_of(replica.group):
            if (
                replica.phase == "idle"
                and host.health == "good"
                and len(host.failed_at) >= MAX_HOST_FAILURES
                and alarms.failures_of_its_own(state, host) >= MAX_HOST_FAILURES
            ):
                yield ev.HostSuspected(host.name)
