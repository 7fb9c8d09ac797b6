"""How far a run has come with its move into the next allocation, in words."""

from meshctl import text
from meshctl.store.state import State


def describe(state: State) -> str:
    """Empty unless it is moving."""
    if state.ended or not state.expiring_jobs:
        return ""
    return f"out of job {', '.join(job.id for job in state.expiring_jobs)}: {_stage(state)}"


def _stage(state: State) -> str:
    if state.time_up or state.time_warned:
        return "the workers have been told to save"
    coming = [host for host in state.hosts.values() if host.usable and not host.expiring]
    if any(host.health != "good" for host in coming):
        return "checking the next hosts"
    groups = map(state.hosts_of, state.groups)
    staying = sum(any(host.expiring for host in group) for group in groups)
    left = f"{text.count(staying, 'replica')} to go"
    if any(job.is_queued for job in state.jobs.values()):
        return f"{left}; the next job is queued"
    return f"{left}; {state.refusals[-1].reason}" if state.refusals else left
