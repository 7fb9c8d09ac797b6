"""All that `report` and `metrics` show of a run, and the JSON document of `meshctl report`."""

import time
from dataclasses import dataclass

from msgspec import Struct

from meshctl.client import status as statuses
from meshctl.client.status import Status
from meshctl.client.view import RunView
from meshctl.report import goodput, timeline
from meshctl.report.goodput import Account
from meshctl.report.timeline import Timeline
from meshctl.store import events as ev
from meshctl.store import paces
from meshctl.store.paces import RankPace
from meshctl.store.runfolder import RunFolder


@dataclass(frozen=True)
class RunSummary:
    status: Status
    timeline: Timeline
    account: Account
    paces: list[RankPace]  # as they are now while the run lives, and else as last stored


class Summariser:
    """Each call reads only what the journal has gained."""

    def __init__(self, folder: RunFolder) -> None:
        self.view = RunView(folder, every_step=True)
        self._events: list[ev.Event] = []
        self._has_asked = False

    def now(self) -> RunSummary:
        view, has_asked, self._has_asked = self.view, self._has_asked, True
        status = statuses.current(view, if_due=has_asked, with_ranks=True)
        self._events += view.take_events()
        readings = view.readings
        events = [*self._events, readings.progress] if readings else self._events
        # A run that nobody can vouch for is known only as far as its journal goes.
        now = status.ended_at or (0 if status.state == "unknown" else time.time())
        course = timeline.build(events, now, has_ended=status.ended_at is not None)
        account = goodput.account(course, view.plan.config.mesh.hosts_per_replica)
        ranks = readings.paces if readings and readings.paces else paces.read(view.folder)
        return RunSummary(status, course, account, ranks)


class FailureEntry(Struct, frozen=True):
    subject: str
    kind: str
    cause: str
    host: str | None
    began: float
    noticed: float | None
    recovered: float | None
    cause_code: ev.Cause = "unknown"


class ReportDocument(Struct, frozen=True, kw_only=True):
    version: int = 1
    goodput: float | None
    steps: int | None
    lost_steps: int | None
    allocated: float
    seconds: dict[str, float]
    failures: list[FailureEntry]


def document(summary: RunSummary) -> ReportDocument:
    account = summary.account
    return ReportDocument(
        goodput=None if account.goodput is None else round(account.goodput, 4),
        steps=summary.timeline.steps,
        lost_steps=account.lost_steps,
        allocated=round(account.allocated, 3),
        seconds={cause: round(seconds, 3) for cause, seconds in account.seconds.items()},
        failures=[
            FailureEntry(
                f.subject,
                f.kind,
                f.cause,
                f.host or None,
                f.began,
                f.noticed,
                f.recovered,
                f.cause_code,
            )
            for f in summary.timeline.failures
        ],
    )
