"""When an agent starts a supervisor, and what it does with its workers while it has none. Pure.

Each supervisor owns an epoch, and keeps rewriting that epoch's file. An agent that stops hearing
from it claims the next epoch if the file has stopped changing, or if most other agents have stopped
hearing too. An agent that is itself cut off finds neither, and waits.
"""

import math
from dataclasses import dataclass
from typing import Literal

from meshctl.store.epochs import EpochFile

STARTUP_SECONDS = 60  # for a new supervisor to rewrite its file for the first time
MAX_CRASHES = 3  # of this host's supervisors in a row; that is a bug, which any other would meet
TURN_SECONDS = 0.5  # each doubling of an agent's place in line waits this much longer

# Shares of host_timeout. A supervisor polls its agents, and rewrites its file, ten times in one.
HEARING = 0.3  # an agent that was polled this recently has a supervisor
FILE_STALE = 0.5  # a file that has stood still this long has none behind it
DEAF = 0.5  # an agent that has not been polled this long asks the witnesses
DISCONNECTED = 0.1  # and one whose connection has closed asks after this long


@dataclass(frozen=True)
class OwnSupervisor:
    """The last one that this agent started."""

    epoch: int
    exited: bool


@dataclass(frozen=True)
class ElectionView:
    host: str
    timeout: float  # host_timeout
    place: int  # in the line of candidates, from 0
    # From the network
    heard_epoch: int
    heard_at: float
    connected: bool
    # From the shared disk
    run_ended: bool
    epoch: int  # the newest that was claimed
    file: EpochFile | None
    file_changed_at: float
    # From this host
    own: OwnSupervisor | None = None
    crashes: int = 0
    witnesses_agree: bool | None = None  # that the supervisor is gone; None until they are asked


@dataclass(frozen=True)
class Claim:
    """Try to create the epoch's file, and start a supervisor if that works."""

    epoch: int
    silent_host: str = ""
    silence: float = 0


Action = Claim | Literal["wait", "ask-witnesses", "kill-own", "shut-down"]


def decide(view: ElectionView, now: float) -> Action:
    if view.run_ended or view.crashes >= MAX_CRASHES:
        return "shut-down"
    if view.epoch == 0:
        return Claim(1)
    if view.file is None:
        return "wait"
    if view.own and view.own.epoch == view.epoch:
        return _about_own(view, view.own, view.file, now)
    return _about_another(view, view.file, now)


def _about_own(view: ElectionView, own: OwnSupervisor, file: EpochFile, now: float) -> Action:
    if file.resigned:  # which it does only when this host is going
        return "wait"
    if own.exited:
        return Claim(view.epoch + 1)
    # The other agents have had as long again to replace it, so there may be none.
    frozen = now - view.file_changed_at > 2 * _patience(view, file)
    return "kill-own" if frozen else "wait"


def _about_another(view: ElectionView, file: EpochFile, now: float) -> Action:
    turn = TURN_SECONDS * math.log2(1 + view.place)
    unchanged = now - view.file_changed_at
    if unchanged > _patience(view, file) + turn:
        return Claim(view.epoch + 1, file.host, unchanged)

    # The file may be live, and its supervisor cut off from the network.
    silence = now - view.heard_at
    was_its_member = view.heard_epoch == view.epoch and view.host not in file.lost
    deaf_after = view.timeout * (DEAF if view.connected else DISCONNECTED)
    if not was_its_member or silence <= max(deaf_after, view.timeout * DISCONNECTED + turn):
        return "wait"
    if view.witnesses_agree is None:
        return "ask-witnesses"
    return Claim(view.epoch + 1, file.host, silence) if view.witnesses_agree else "wait"


def _patience(view: ElectionView, file: EpochFile) -> float:
    """How long the file may stand still."""
    if file.resigned:
        return 0
    return view.timeout * FILE_STALE if file.count else STARTUP_SECONDS


def witnesses_agree(deaf: int, asked: int) -> bool:
    """Whether those that hear no supervisor are a majority, counting the agent that asks."""
    return deaf > 0 and deaf + 1 > (asked + 1) / 2


def fence(view: ElectionView, now: float) -> Literal["none", "isolate", "stop"]:
    """What to do with this host's workers: nothing, cut them off from the lighthouse, or kill."""
    if view.file and view.host in view.file.lost:
        return "stop"
    others_moved_on = view.own is not None and view.own.epoch == view.heard_epoch < view.epoch
    if others_moved_on or now - view.heard_at > view.timeout:
        return "isolate"
    return "none"
