"""Rules that start and stop replicas and their lighthouse."""

from collections.abc import Iterator

from meshctl.store import events as ev
from meshctl.store.state import TAKEN_BACK, Replica, State

STRIKES = 3  # failures on one host before its replica moves
FAILURE_GRACE = 2.0
MAX_BACKOFF = 30.0


def lighthouse(state: State, now: float) -> Iterator[ev.Event]:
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


def start(state: State, now: float) -> Iterator[ev.Event]:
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


def stop_broken(state: State, now: float) -> Iterator[ev.Event]:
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


def same_everywhere(state: State, times: int) -> ev.ReplicaFailed | None:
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


def suspect(state: State, now: float) -> Iterator[ev.Event]:
    if same_everywhere(state, 1):
        return
    for replica in state.replicas:
        for host in (state.hosts[name] for name in state.groups[replica.group]):
            if replica.phase == "idle" and host.health == "good" and len(host.strikes) >= STRIKES:
                yield ev.HostSuspected(host.name)
