"""Telling of a loss that is no number, or has jumped. The workers watch it, step by step."""

import functools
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
        # By replica and rank, its incarnation and its latest alarm
        self._seen: dict[tuple[int, int], tuple[int, LossAlarm | None]] = {}
        self._told_at: dict[str, float] = {}

    @functools.cached_property
    def _inherited(self) -> dict[tuple[int, int], int]:
        """By replica and incarnation, the step up to which an earlier supervisor has watched."""
        replicas = self._context.state.replicas
        return {(r.index, r.incarnation): r.step for r in replicas if r.step is not None}

    def observe(self, replica: Replica, workers: dict[int, ProcState]) -> None:
        """One rank's NaN is every rank's a step later, so only the earliest is told."""
        watched_to = self._inherited.get((replica.index, replica.incarnation), -1)
        fresh = {}
        for rank, worker in workers.items():
            alarm, key = worker.loss_alarm, (replica.index, rank)
            known = self._seen.get(key)
            self._seen[key] = replica.incarnation, alarm
            is_old = known is None and alarm and alarm.step <= watched_to
            if alarm and not is_old and known != self._seen[key]:
                fresh[rank] = alarm
        if not fresh:
            return
        rank = min(fresh, key=lambda rank: fresh[rank].step)
        alarm, now = fresh[rank], self._context.clock()
        kind: Literal["nan", "jump"] = "nan" if alarm.usual is None else "jump"
        update = self._context.state.updates.open
        fails_an_update = kind == "nan" and update and update.trials and not update.bad_loss
        if fails_an_update or now - self._told_at.get(kind, -math.inf) >= _QUIET_SECONDS:
            self._told_at[kind] = now
            change = "is" if alarm.usual is None else f"has jumped from {alarm.usual:.4g} to"
            summary = f"the loss {change} {alarm.loss} at step {alarm.step}"
            self._context.record(ev.LossWentWrong(kind, replica.index, rank, alarm.step, summary))
