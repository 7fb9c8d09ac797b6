"""Telling of a loss that is no number, or has jumped. The workers watch it, step by step."""

import math
from typing import Literal

from meshctl.remote.protocol import LossAlarm, ProcState
from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.supervisor.context import Context

_QUIET_SECONDS = 60  # between two events of one kind


class Losses:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._seen: dict[tuple[int, int], tuple[int, LossAlarm]] = {}  # with the incarnation
        self._told_at: dict[str, float] = {}

    def observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        """One rank's NaN is every rank's a step later, so only the earliest is told."""
        fresh = {}
        for rank, worker in workers.items():
            alarm, key = worker.loss_alarm, (replica.index, rank)
            if alarm and self._seen.get(key) != (replica.incarnation, alarm):
                self._seen[key], fresh[rank] = (replica.incarnation, alarm), alarm
        if not fresh:
            return
        rank = min(fresh, key=lambda rank: fresh[rank].step)
        alarm, now = fresh[rank], self._context.clock()
        kind: Literal["nan", "jump"] = "nan" if alarm.usual is None else "jump"
        if now - self._told_at.get(kind, -math.inf) >= _QUIET_SECONDS:
            self._told_at[kind] = now
            change = "is" if alarm.usual is None else f"has jumped from {alarm.usual:.4g} to"
            summary = f"the loss {change} {alarm.loss} at step {alarm.step}"
            self._context.record(ev.LossWentWrong(kind, replica.index, rank, alarm.step, summary))
