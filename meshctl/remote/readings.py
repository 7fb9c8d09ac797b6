"""Asking a supervisor for what is newer than its journal."""

from msgspec import Struct

from meshctl.store.events import Progress
from meshctl.store.paces import RankPace
from meshctl.wire import Request


class Readings(Struct, frozen=True):
    progress: Progress
    paces: list[RankPace]


class Read(Request[Readings], frozen=True):
    with_ranks: bool = False
