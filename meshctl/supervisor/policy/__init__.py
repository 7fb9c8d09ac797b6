"""The recovery policy: from a run's state to what should happen next. Pure.

`decide` returns decisions as journal events. The supervisor records each, which changes the state,
carries it out, and asks again until nothing is left to decide. So a new supervisor needs nothing
but the journal to take over.

A rule is a generator of decisions, in the module for its subject. `_rules` gives their order.
"""

from collections.abc import Callable, Iterator

from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor.policy import alarms, endings, hosts, jobs, overlap, replicas, updates
from meshctl.supervisor.policy.endings import cancelled_job
from meshctl.supervisor.policy.jobs import off_limits, shortfall

__all__ = ["cancelled_job", "decide", "off_limits", "shortfall"]

Rule = Callable[[State, float], Iterator[ev.Event]]


def decide(state: State, now: float) -> list[ev.Event]:
    """The decisions of the first rule that has any."""
    for rule in _rules(state):
        if decisions := list(rule(state, now)):
            return decisions
    return []


def _rules(state: State) -> list[Rule]:
    if state.ended:
        return []
    if state.ending:
        return [endings.wind_down]
    if state.time_up:
        return [endings.cancelled, endings.hand_over]
    if not state.ready:
        return [endings.cancelled, hosts.bring_up, hosts.place, hosts.check, hosts.swap]
    if state.finished:
        return [endings.cancelled, replicas.stop_broken, endings.finish]
    return [
        endings.cancelled,
        updates.judge,
        replicas.stop_broken,
        endings.script_is_broken,
        endings.restarts_used_up,
        endings.lighthouse_is_broken,
        endings.too_few_hosts,
        overlap.begin,
        endings.time_limit,
        endings.next_allocation_is_ready,
        alarms.leave_unfit_hosts,
        alarms.leave_bad_disks,
        replicas.suspect,
        replicas.leave_slow_hosts,
        updates.roll,
        overlap.relocate,
        hosts.check,
        hosts.swap,
        replicas.lighthouse,
        replicas.start,
        overlap.release,
        overlap.move,
        jobs.resize,
    ]
