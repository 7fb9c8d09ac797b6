"""Rules that bring the replicas onto a new revision, or back to the old one."""

from collections.abc import Iterator

from meshctl.store import events as ev
from meshctl.store.state import State


def judge(state: State, now: float) -> Iterator[ev.Event]:
    yield from ()


def roll(state: State, now: float) -> Iterator[ev.Event]:
    yield from ()
