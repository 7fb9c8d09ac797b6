"""Rules that answer the hosts' alarms, and what a failure's cause says about its host."""

import re
from collections import Counter
from collections.abc import Iterator

from meshctl import hostlist
from meshctl.store import events as ev
from meshctl.store.records import Host, Replica
from meshctl.store.state import HOST_MEMORY_SECONDS, State
from meshctl.supervisor.policy import nvlink, placement

SETTLE_SECONDS = 1  # for other hosts to raise the same alarm, before one is given up
_AT_ONCE_SECONDS = 120
_SYMPTOM_SECONDS = 4 * HOST_MEMORY_SECONDS  # for which a failure speaks for other hosts


def own_faults(state: State, now: float) -> list[ev.HostAlarm]:
    """The alarms of unfit hosts, but for those that are too new or too common to act on."""
    settled = (alarm for alarm in state.unfit.values() if now - alarm.time >= SETTLE_SECONDS)
    common = {alarm.host for alarms in _widespread(state) for alarm in alarms}
    return [alarm for alarm in settled if alarm.host not in common]


def _widespread(state: State) -> Iterator[list[ev.HostAlarm]]:
    """One alarm on most hosts at once is the driver's, the site's or the script's doing."""
    alike: dict[object, list[ev.HostAlarm]] = {}
    for alarm in state.unfit.values():
        alike.setdefault((alarm.code, alarm.xid), []).append(alarm)
    for alarms in (each for each in alike.values() if len(each) > 1):
        present = sum(host.usable or host.name in state.unfit for host in state.hosts.values())
        middle = sorted(alarm.time for alarm in alarms)[len(alarms) // 2]
        at_once = [alarm for alarm in alarms if abs(alarm.time - middle) < _AT_ONCE_SECONDS]
        if 2 * len(at_once) > present:
            yield at_once


def is_undecided(state: State, group: str, now: float) -> bool:
    """Whether a start must wait, as one of its hosts may be about to be given up."""
    fresh = (alarm for alarm in state.unfit.values() if now - alarm.time < SETTLE_SECONDS)
    return any(alarm.host in state.groups[group] for alarm in fresh)


def leave_unfit_hosts(state: State, now: float) -> Iterator[ev.Event]:
    """Exclude one unfit host, or say why not. `replicas.stop_broken` then stops its replica."""
    for event in _responses(state, now):
        if not (isinstance(event, ev.Notice) and event.message in state.notices):
            yield event
            return


def _responses(state: State, now: float) -> Iterator[ev.Event]:
    for alarms in _widespread(state):
        if all(now - alarm.time >= SETTLE_SECONDS for alarm in alarms):
            names = hostlist.brief(alarm.host for alarm in alarms)
            yield ev.Notice(
                f"most hosts ({names}) have raised the same alarm at once, so no further one is "
                "given up for it: suspect the driver, the site or the script"
            )
    for alarm in own_faults(state, now):
        host = state.hosts[alarm.host]
        if host.usable and (why := _reason_to_stay(state, host)):
            yield ev.Notice(f"{host.name} is unfit, but stays for now: {why}")
        elif host.usable:
            yield ev.HostExcluded(host.name, alarm.message)


def _reason_to_stay(state: State, host: Host) -> str | None:
    """Workers that still run are stopped only if the run is the better for it."""
    if host.group and not state.replicas:
        return "only the program that uses it can move"
    replica = next((r for r in state.replicas if r.active and host.name in r.hosts), None)
    if replica is None or replica.phase == "starting":
        return None
    if not _can_go_on_without(state, replica.group):
        return "its workers still run, and there is no spare"
    if _may_be_the_last_copy(state, replica):
        return "its workers still run, and no other replica has the model"
    return None


def _can_go_on_without(state: State, group: str) -> bool:
    """Whether spares can take the places of its unfit hosts, or enough other groups are sound."""
    members = state.hosts_of(group)
    spares = [host for host in state.hosts.values() if host.is_spare]
    fit = [host for host in nvlink.fitting(spares, members) if host.name not in state.unfit]
    if len(fit) >= sum(host.name in state.unfit for host in members):
        return True
    whole = (state.groups[other] for other in state.groups if state.is_whole(other))
    return sum(state.unfit.keys().isdisjoint(names) for names in whole) >= state.plan.min_groups


def _may_be_the_last_copy(state: State, replica: Replica) -> bool:
    """A run's only replica saves when it is stopped, as that is how all its restarts go."""
    others = [other for other in state.replicas if other is not replica]
    if state.model_in_memory:
        is_copied = any(other.holds_the_model for other in others)
        return bool(others) and replica.holds_the_model and not is_copied
    return bool(others) and not any(other.phase == "running" for other in others)  # steps unseen


def leave_bad_disks(state: State, now: float) -> Iterator[ev.Event]:
    """After a failure, and only for a spare that is better off. The host stays, as a spare."""
    for replica in state.replicas:
        failure = replica.last_failure
        is_due = failure and failure.cause == "local-disk" and failure.time >= replica.started_at
        # A script that fills each host's disk as it starts would else go through all the spares.
        tried = {each.host for each in replica.startup_failures if each.cause == "local-disk"}
        if replica.phase != "idle" or not is_due or len(tried) > 1:
            continue
        members = state.hosts_of(replica.group)
        for host in (member for member in members if member.troubled_paths):
            spares = [
                spare
                for spare in nvlink.fitting(trusted_spares(state), members)
                if spare.troubled_paths.keys() < host.troubled_paths.keys()
            ]
            for new in placement.best_spares(spares, members, 1):
                own = (a for p, a in host.troubled_paths.items() if p not in new.troubled_paths)
                yield ev.Swapped(replica.group, host.name, new.name, next(own).message)
                return


def trusted_spares(state: State) -> list[Host]:
    spares = (host for host in state.hosts.values() if host.is_spare and host.health == "good")
    lasting = (host for host in spares if not host.expiring)
    return [host for host in lasting if not host.suspect and host.name not in state.unfit]


def failures_of_its_own(state: State, host: Host) -> int:
    """Its workers' recent failures, less those that happen elsewhere as well.

    One that has followed a replica to another host or GPU is the script's. Of one that other
    replicas have too, only the excess counts.
    """
    since = host.failed_at[-1] - _SYMPTOM_SECONDS
    recent = [f for f in state.recent_failures if f.time >= since and not f.came_from_outside]
    own = [f for f in recent if f.host == host.name and f.time >= host.failed_at[0]]
    excused = 0
    alike = Counter((_gist(f), f.gpu, f.replica) for f in own)
    for (symptom, gpu, replica), count in alike.items():
        elsewhere = [
            f for f in recent if (f.host, f.gpu) != (host.name, gpu) and _gist(f) == symptom
        ]
        most = max(Counter((f.host, f.gpu) for f in elsewhere).values(), default=0)
        excused += count if any(f.replica == replica for f in elsewhere) else min(count, most)
    return len(host.failed_at) - excused


def _gist(failure: ev.ReplicaFailed) -> tuple[object, ...]:
    """Without the numbers in its error, such as a rank or a step."""
    return failure.cause, failure.exit_code, re.sub(r"\d+", "", failure.error)
