"""When a host counts as lost. Pure."""

from dataclasses import dataclass

from meshctl import text
from meshctl.store import events as ev

# Shares of host_timeout.
POLL = 0.1  # between two heartbeats
OVERDUE = 0.25  # after this long, what a host last said is too old to judge its workers by
INHERITED_SILENCE = 0.8  # the most that a new supervisor takes over, so that a live host can answer


@dataclass(frozen=True)
class MemberView:
    """A host whose agent has joined."""

    host: str
    timeout: float  # host_timeout
    heard_at: float
    draining: bool = False  # its agent has had the scheduler's SIGTERM
    refused: bool = False  # the host answers that nothing listens on the agent's port
    problem: str = ""  # with the last attempt to reach it


@dataclass(frozen=True)
class NewcomerView:
    """A host of a running job, whose agent has yet to join."""

    host: str
    timeout: float  # start_timeout
    job_started_at: float
    announced: bool = False  # its agent has published its addresses
    failed_with: str | None = None  # the end of its log, if its script has failed
    problem: str = ""  # with the last attempt to reach it


def decide(view: MemberView | NewcomerView, now: float) -> ev.HostLost | None:
    """`since` is on the clock of `now`."""
    return _member(view, now) if isinstance(view, MemberView) else _newcomer(view, now)


def _member(view: MemberView, now: float) -> ev.HostLost | None:
    if view.draining:
        return ev.HostLost(view.host, "the scheduler is taking it back", now, "reclaimed")
    if view.refused:
        return ev.HostLost(view.host, "its agent is gone", view.heard_at, "agent-gone")
    if now - view.heard_at > view.timeout:
        reason = _with(f"silent for {text.duration(view.timeout)}", view.problem)
        return ev.HostLost(view.host, reason, view.heard_at, "silent")
    return None


def _newcomer(view: NewcomerView, now: float) -> ev.HostLost | None:
    if view.failed_with is not None:
        last_line = view.failed_with.rpartition("\n")[2] or "see `meshctl logs --system`"
        reason = f"its agent could not start: {last_line}\n{view.failed_with}".strip()
        return ev.HostLost(view.host, reason, now, "no-agent")
    if now - view.job_started_at <= view.timeout:
        return None
    waited = text.duration(view.timeout)
    if view.announced:
        reason = _with(f"its agent runs, but was not reached in {waited}", view.problem)
        return ev.HostLost(view.host, reason, now, "unreachable")
    return ev.HostLost(view.host, f"its agent did not start in {waited}", now, "no-agent")


def _with(reason: str, problem: str) -> str:
    return f"{reason} ({problem})" if problem else reason
