"""When a host counts as lost, and when the supervisor may judge that at all. Pure."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from meshctl import text
from meshctl.remote import witnesses
from meshctl.remote.witnesses import Witnesses
from meshctl.store import events as ev

INHERITED_SILENCE = 0.8  # of host_timeout, at most, so that a live host has time to answer
TIE_TIMEOUTS = 6  # host_timeouts before one half of a run gives up the other half's workers


@dataclass(frozen=True)
class Mandate:
    """What the supervisor may conclude from silence. Times are `math.inf` for "not now"."""

    in_touch_at: float = -math.inf  # on which members' leases rest
    in_touch: bool = False
    may_act: bool = False  # it is in touch, or the silent hosts are dead on the disk too
    majority_since: float = math.inf  # it has heard most voters without a break
    disk_since: float = math.inf
    disk_at: float = -math.inf  # the disk tells nothing of the time since
    has_scheduler: bool = False

    @property
    def has_majority(self) -> bool:
        return self.majority_since < math.inf


def mandate(
    last: Mandate,
    seen: Witnesses,
    voters: Sequence[float],
    now: float,
    *,
    missing: bool,
    silent: Collection[str],
) -> Mandate:
    """`voters` has, for each, when the last heartbeat that it answered was sent.

    A host is `missing` if it is overdue, has yet to join (a pending job's too), or was lost by
    silence and is still in a job of ours.
    """
    in_touch_at = seen.in_touch_at(voters, now, missing=missing)
    in_touch = seen.is_fresh(in_touch_at, now)
    has_disk = seen.has_disk(now)
    has_scheduler = seen.is_fresh(seen.scheduler_at, now)
    has_majority = seen.is_fresh(witnesses.majority_at(voters), now)
    # A silent host that lives may have voted for another supervisor while there was no disk.
    is_survivor = has_disk and has_scheduler and seen.all_have_stopped(silent)
    return Mandate(
        in_touch_at,
        in_touch,
        may_act=in_touch or is_survivor,
        majority_since=min(last.majority_since, now) if has_majority else math.inf,
        disk_since=seen.disk_since if has_disk else math.inf,
        disk_at=seen.disk_at,
        has_scheduler=has_scheduler,
    )


@dataclass
class MemberView:
    """A host whose agent has joined."""

    host: str
    timeout: float  # host_timeout
    longest_wait: float  # replace_timeout
    heard_at: float
    job: str = ""
    answered_poll_at: float = -math.inf  # when the last heartbeat that it answered was sent
    is_met: bool = False  # it has answered, and runs nothing that the journal lacks
    is_configured: bool = False  # it has been told all that it is to know
    known_voters: Collection[str] = ()
    vouches: Mapping[str, float] = field(default_factory=dict)  # when it renewed others' leases
    draining: bool = False  # its agent has had the scheduler's SIGTERM
    refused: bool = False  # the host answers that nothing listens on the agent's port
    problem: str = ""  # with the last attempt to reach it
    # Signs of life by other ways
    on_disk_at: float = -math.inf
    vouched_at: float = -math.inf  # by a voter, which renewed its lease
    kernel_at: float = -math.inf  # it accepted a connection, which a frozen agent's host still does
    unreached_at: float = -math.inf  # the voters' latest try began then, and failed
    # What hangs on it
    has_workers: bool = False
    has_last_copy: bool = False  # of the model's state
    dropped: bool = False  # by the scheduler, from a job that goes on
    fenced_at: float | None = None  # since when the disk tells it to give up its lease

    def is_overdue(self, now: float) -> bool:
        return now - self.heard_at > witnesses.OVERDUE * self.timeout


Verdict = ev.HostLost | Literal["keep", "wait", "fence"]
"""To `wait` is to keep a silent host that may well live. To `fence` is to tell it, on the disk,
that it is about to be lost."""


def decide(view: MemberView, mandate: Mandate, now: float) -> Verdict:
    """A loss's `since` is on the clock of `now`."""
    if view.draining:
        return ev.HostLost(view.host, "the scheduler is taking it back", now, "reclaimed")
    # After a long silence, it may have been part of an election that only the disk can tell of.
    if view.refused and (mandate.may_act or now - view.heard_at < witnesses.STALE * view.timeout):
        return ev.HostLost(view.host, "its agent is gone", view.heard_at, "agent-gone")

    def has_passed(*moments: float) -> bool:
        return now - max(moments) > view.timeout

    if not has_passed(view.heard_at):
        return "keep"
    if not mandate.may_act or not has_passed(min(mandate.majority_since, mandate.disk_since)):
        return "wait"
    reason = _with(f"silent for {text.duration(now - view.heard_at)}", view.problem)
    lost = ev.HostLost(view.host, reason, view.heard_at, "silent")
    signs = mandate.disk_since, view.heard_at, view.on_disk_at, view.vouched_at
    # A lease that it could have renewed since our last look at the disk is not known to be over.
    is_dead = has_passed(*signs) and mandate.disk_at - max(signs) > witnesses.LEASE * view.timeout
    out_of_time = view.dropped or now - view.heard_at > view.longest_wait
    if view.has_last_copy and not out_of_time and not (is_dead and has_passed(view.kernel_at)):
        return "wait"
    if is_dead:
        return lost
    if not mandate.in_touch:
        return "wait"
    if has_passed(mandate.majority_since, view.vouched_at):  # so nobody has renewed its lease
        return lost
    if mandate.has_majority:
        return "wait"

    # Half against half. The other half renews its own lease, until it reads that it must not.
    if view.fenced_at is not None:
        return lost if has_passed(view.fenced_at, mandate.disk_since) else "fence"
    if view.has_workers and not mandate.has_scheduler:  # which may be about to drop our half
        return "wait"
    patience = view.timeout * (TIE_TIMEOUTS if view.has_workers else 1)
    return "fence" if out_of_time or now - view.heard_at > patience else "wait"


def should_yield(views: Collection[MemberView], mandate: Mandate, now: float) -> bool:
    """Whether the model lives on in the other half of a split run, which should then lead."""
    if not mandate.in_touch or mandate.has_majority:
        return False
    if any(v.has_workers and now - v.heard_at <= v.timeout for v in views):
        return False
    holders = [view for view in views if view.has_last_copy]
    return bool(holders) and all(
        now - view.heard_at > view.timeout
        and now - view.on_disk_at < witnesses.STALE * view.timeout
        for view in holders
    )


@dataclass(frozen=True)
class NewcomerView:
    """A host of a running job, whose agent has yet to join."""

    host: str
    timeout: float  # start_timeout
    awaited_since: float
    announced: bool = False  # its agent has published its addresses
    failed_with: str | None = None  # the end of its log, if its script has failed
    problem: str = ""  # with the last attempt to reach it


def decide_on_newcomer(view: NewcomerView, now: float) -> ev.HostLost | None:
    if view.failed_with is not None:
        last_line = view.failed_with.rpartition("\n")[2] or "see `meshctl logs --system`"
        reason = f"its agent could not start: {last_line}\n{view.failed_with}".strip()
        return ev.HostLost(view.host, reason, kind="no-agent")
    if now - view.awaited_since <= view.timeout:
        return None
    waited = text.duration(view.timeout)
    if view.announced:
        reason = _with(f"its agent runs, but was not reached in {waited}", view.problem)
        return ev.HostLost(view.host, reason, kind="unreachable")
    return ev.HostLost(view.host, f"its agent did not start in {waited}", kind="no-agent")


def _with(reason: str, problem: str) -> str:
    return f"{reason} ({problem})" if problem else reason
