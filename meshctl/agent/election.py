"""What an agent does when it hears no supervisor: keep its workers' lease, and elect one. Pure.

It canvasses the voters. If most of them hear none either, it asks for their votes on the next
epoch. Where too few voters are left, the shared disk decides instead: a supervisor keeps rewriting
its epoch's file, and of all who find that standing still, one can create the next.
"""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal

from meshctl.remote import witnesses
from meshctl.remote.protocol import Standing
from meshctl.remote.witnesses import DEAF, LEASE, MAX_VOTERS, OVERDUE, POLL, STALE, Witnesses
from meshctl.store.epochs import EpochFile

STARTUP_SECONDS = 60  # for a new supervisor to be heard
TURN_SECONDS = 0.5  # each doubling of an agent's place in line waits this much longer
CRASH_SECONDS = 10  # a supervisor that dies younger has crashed
MAX_CRASHES = 3  # in a row; after that, this host tries only now and then
RETRY_SECONDS = 30
_EAGER_PLACES = 8  # after the voters', from which a failed canvass is repeated at every poll


@dataclass
class OwnSupervisor:
    """The last one that this agent started."""

    epoch: int
    started_at: float
    exited_at: float | None = None


@dataclass
class ElectionView:
    """All that an agent knows. Its methods take in what the agent observes."""

    host: str
    timeout: float  # host_timeout
    witnesses: Witnesses
    awake_since: float
    # From the last supervisor
    place: int = MAX_VOTERS + 1  # in the line of candidates, from 0
    voters: Collection[str] = ()
    lost: Collection[str] = ()
    supervisor_host: str = ""
    some_are_missing: bool = False
    heard_epoch: int = 0
    heard_at: float = -math.inf
    connected: bool = False
    lease_until: float | None = None  # None until a supervisor has granted one
    # From the voters
    epoch: int = 0  # the highest that it has heard or voted for; older ones are refused
    answers: Mapping[str, Standing] = field(default_factory=dict)
    canvassed_at: float = -math.inf
    vouched_at: dict[str, float] = field(default_factory=dict)  # for other hosts' leases
    disowned: bool = False  # somebody has said that this host was given up
    # From the shared disk
    run_ended: bool = False
    file_epoch: int | None = None  # the newest that was claimed there
    file: EpochFile | None = None
    file_changed_at: float = 0
    # From this host
    own: OwnSupervisor | None = None
    crashes: int = 0
    has_workers: bool = False

    def admit(self, epoch: int, now: float, host: str = "") -> bool:
        """Note a supervisor's call. False if that supervisor has been replaced.

        Its first call names its `host`. That tells two apart that have the same epoch, which one
        may have won by votes and the other by the disk.
        """
        has_rival = host and epoch == self.heard_epoch and self.supervisor_host not in ("", host)
        if epoch < self.epoch or has_rival:
            return False
        if host or epoch > self.heard_epoch:
            self.supervisor_host = host
        self.epoch = self.heard_epoch = epoch
        self.heard_at, self.connected = now, True
        return True

    def admit_relayed(self, epoch: int, now: float) -> bool:
        """A collector has passed a heartbeat on. False unless it is from our own supervisor."""
        return self.connected and epoch == self.heard_epoch and self.admit(epoch, now)

    def require_lease(self) -> None:
        """The supervisor is one that grants leases, so no worker may run before the first."""
        if self.lease_until is None:
            self.lease_until = self.heard_at

    def granted(self, in_touch_at: float) -> None:
        """The supervisor counts this host as a member, and was in touch at that moment."""
        self.disowned = False
        self._renew(in_touch_at)

    def canvassed(self, asked_at: float, answers: Mapping[str, Standing], now: float) -> None:
        self.answers, self.canvassed_at = answers, asked_at
        if asked_at > self.heard_at and any(answer.disowns for answer in answers.values()):
            self.disowned = True
        self.renew_by_voters(now)

    def read_disk(self, asked_at: float, epoch: int, file: EpochFile | None, now: float) -> None:
        if (epoch, file) != (self.file_epoch, self.file):
            self.file_epoch, self.file, self.file_changed_at = epoch, file, now
        is_news = asked_at > self.heard_at and epoch >= self.heard_epoch
        if is_news and file and file.count:
            self.lost = {*self.lost, *file.lost}
            self.disowned |= self.host in (*file.lost, *file.fenced)

    def renew_by_voters(self, now: float) -> None:
        """Only a supervisor renews a lease that has run out: it may have replaced the workers."""
        has_lease = self.lease_until is not None and now <= self.lease_until
        if self.voters and has_lease and not self.disowned:
            vouching = {name for name, answer in self.answers.items() if answer.vouches}
            in_touch_at = self.witnesses.in_touch_at(_times(self, vouching), now)
            # The supervisor cannot date the first heartbeat that it reads, so that one is void.
            if in_touch_at - self.heard_at > STALE * self.timeout:
                self._renew(in_touch_at)

    def own_exited(self, now: float) -> None:
        assert self.own
        self.own.exited_at = now
        self.crashes = self.crashes + 1 if now - self.own.started_at < CRASH_SECONDS else 0

    def _renew(self, in_touch_at: float) -> None:
        until = in_touch_at + LEASE * self.timeout
        self.lease_until = until if self.lease_until is None else max(self.lease_until, until)


# As a voter


def hears(view: ElectionView, now: float) -> bool:
    return view.connected and now - view.heard_at < OVERDUE * view.timeout


def standing(view: ElectionView, asker: str, now: float) -> Standing:
    """The answer to a canvass. If it vouches, the next supervisor will be told so."""
    disowns = asker in view.lost
    silence = now - view.heard_at
    vouches = not disowns and not view.disowned and silence > DEAF * view.timeout
    if vouches:
        view.vouched_at[asker] = now
    return Standing(
        epoch=view.epoch,
        heard_epoch=view.heard_epoch,
        silence=silence,
        would_vote=_would_vote(view, now),
        starting=_is_starting(view, now),
        vouches=vouches,
        disowns=disowns,
    )


def vote(view: ElectionView, epoch: int, now: float) -> bool:
    """One vote for each epoch. From then on, older supervisors are refused."""
    if epoch <= view.epoch or not _would_vote(view, now):
        return False
    view.epoch = epoch
    return True


def _would_vote(view: ElectionView, now: float) -> bool:
    silence = now - max(view.heard_at, view.awake_since)
    return silence > _allowed_silence(view)


def _allowed_silence(view: ElectionView) -> float:
    """A supervisor whose connection has closed is most likely dead, so it gets less time."""
    return view.timeout * (STALE if view.connected else POLL)


def _is_starting(view: ElectionView, now: float) -> bool:
    own = view.own
    if own is None or own.exited_at is not None or view.heard_epoch >= own.epoch:
        return False
    return now - own.started_at < STARTUP_SECONDS


# As a candidate


@dataclass(frozen=True)
class Claim:
    """Start a supervisor, if the epoch is won: by most votes, or else by creating its file."""

    epoch: int
    by: Literal["votes", "disk"]
    silent_host: str = ""  # the last supervisor's, if that does not answer either
    silence: float = 0


Action = Claim | Literal["wait", "kill-own", "shut-down"]


def goes_by_the_file(view: ElectionView) -> bool:
    """Whether the epoch's file knows the voters better than this agent does."""
    return not view.heard_epoch or (view.file is not None and view.host in view.file.lost)


def is_newcomer(view: ElectionView) -> bool:
    """Whether it has yet to be found by a supervisor, which the disk shows to be at work.

    Thousands may be waiting so. They leave the voters alone, and read no heartbeats on the disk.
    """
    if view.heard_epoch or view.own or view.file is None or view.file.resigned:
        return False
    return view.witnesses.disk_at - view.file_changed_at < OVERDUE * view.timeout


def watched_on_disk(view: ElectionView) -> set[str]:
    """The hosts whose heartbeats it is to read there."""
    if is_newcomer(view):
        return set()
    return {*view.voters, *([view.file.host] if view.file else [])}


def may_canvass(view: ElectionView, now: float) -> bool:
    """Thousands of hosts must not keep the voters too busy to elect a supervisor.

    So the others ask only once their own leases are at stake. If most voters then fail to answer,
    a host waits the longer the further back it is in line.
    """
    if view.host in view.voters:
        return True
    if is_newcomer(view):
        return False
    has_failed = view.canvassed_at > view.heard_at and len(view.answers) <= len(view.voters) / 2
    polls = (view.place - MAX_VOTERS) / _EAGER_PLACES
    if has_failed and polls > 1 and now - view.canvassed_at < polls * POLL * view.timeout:
        return False
    return now - view.heard_at > DEAF * view.timeout


def needs_scheduler(view: ElectionView) -> bool:
    is_short = view.some_are_missing or len(view.answers) < len(view.voters)
    return is_short and view.canvassed_at > view.heard_at


def decide(view: ElectionView, now: float) -> Action:
    broken = view.crashes >= MAX_CRASHES
    if view.run_ended or (broken and not view.has_workers and not hears(view, now)):
        return "shut-down"
    own = view.own
    if own and own.exited_at is None:
        return "kill-own" if _own_is_useless(view, own, now) else "wait"
    if view.file_epoch == 0 and view.epoch == 0:
        return Claim(1, "disk")
    if now < _next_try_at(view) or any(answer.starting for answer in view.answers.values()):
        return "wait"
    by: Literal["votes", "disk"]
    if _voters_agree(view, now):
        by = "votes"
    elif _disk_agrees(view, now):
        by = "disk"
    else:
        return "wait"
    known = [view.epoch, view.file_epoch or 0, *(a.epoch for a in view.answers.values())]
    epoch = max(known) + 1
    if view.supervisor_host in view.answers or view.supervisor_host == view.host:
        return Claim(epoch, by)
    silences = [now - view.heard_at, *(answer.silence for answer in view.answers.values())]
    return Claim(epoch, by, view.supervisor_host, min(silences))


def _own_is_useless(view: ElectionView, own: OwnSupervisor, now: float) -> bool:
    """Whether it has been replaced, or is frozen."""
    if max(view.epoch, view.file_epoch or 0) > own.epoch:
        return True
    signs = [view.heard_at, view.awake_since]
    if view.file_epoch == own.epoch:  # it may have given up this host, and be well
        signs.append(view.file_changed_at)
    return not _is_starting(view, now) and now - max(signs) > view.timeout


def _next_try_at(view: ElectionView) -> float:
    turn = TURN_SECONDS * math.log2(1 + view.place)
    own = view.own
    if own and own.exited_at is not None and own.epoch >= view.epoch:
        resigned = view.file_epoch == own.epoch and view.file is not None and view.file.resigned
        if resigned or view.crashes >= MAX_CRASHES:
            return own.exited_at + RETRY_SECONDS
        return own.exited_at  # nobody knows better that it is dead
    return max(view.heard_at, view.awake_since) + _allowed_silence(view) + turn


def _willing(view: ElectionView, now: float) -> set[str]:
    if not view.witnesses.is_fresh(view.canvassed_at, now):
        return set()
    return {name for name, answer in view.answers.items() if answer.would_vote}


def _times(view: ElectionView, chosen: Collection[str]) -> list[float]:
    """For each voter, the time of the canvass if it is among `chosen`, and else never."""
    return [view.canvassed_at if name in chosen else -math.inf for name in view.voters]


def _voters_agree(view: ElectionView, now: float) -> bool:
    """Whether most voters would vote for a new supervisor, and this host is in touch."""
    seen, willing = view.witnesses, _times(view, _willing(view, now))
    if view.disowned or not view.voters or not view.heard_epoch:
        return False
    if any(answer.heard_epoch > view.heard_epoch for answer in view.answers.values()):
        return False  # they know the voters better
    in_touch = seen.in_touch_at(_times(view, view.answers), now, missing=view.some_are_missing)
    return seen.is_fresh(min(witnesses.majority_at(willing), in_touch), now)


def _disk_agrees(view: ElectionView, now: float) -> bool:
    """Whether the epoch's file shows that its supervisor has gone, and no voter objects."""
    seen, file = view.witnesses, view.file
    if file is None or not seen.has_disk(now):
        return False
    willing = _willing(view, now)
    if view.voters and not seen.is_fresh(view.canvassed_at, now):
        return False
    if view.answers.keys() - willing:  # somebody still hears it
        return False
    if file.resigned:
        return True
    members = view.answers.keys() - {view.host, *file.lost, *file.fenced}
    if view.disowned and any(view.answers[n].vouches or view.answers[n].disowns for n in members):
        return False  # a voter that still belongs to the run will stand

    if not seen.has_stood_still(view.file_changed_at):
        return False
    is_starting = not file.count and not seen.has_stopped(file.host)
    if file.host != view.host and is_starting and now - view.file_changed_at < STARTUP_SECONDS:
        return False
    if seen.is_fresh(seen.in_touch_at(_times(view, willing), now), now):
        return True
    # Most voters are silent. They may be dead, or we may be cut off from them.
    silent = (name for name in view.voters if name not in view.answers)
    all_dead = all(map(seen.has_stopped, silent))
    return all_dead and seen.is_fresh(seen.scheduler_at, now)
