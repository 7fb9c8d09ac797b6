"""The supervisor's books on alarms: in the journal, and in the history of repeat offenders."""

import asyncio
import logging
import math
import time

import msgspec

from meshctl import future
from meshctl.health.alarms import Alarm
from meshctl.process_log import tolerate
from meshctl.remote.protocol import Raised
from meshctl.store import events as ev
from meshctl.store import history, last_words
from meshctl.supervisor.context import Context
from meshctl.supervisor.policy import alarms

log = logging.getLogger(__name__)

_LAST_WORDS_PAUSES = (0.2, 0.5, 1, 2, 5, 30)  # the keeper first kills what its agent has left


def as_event(host: str, raised: Raised) -> ev.HostAlarm:
    fields = msgspec.structs.asdict(raised.alarm)
    return ev.HostAlarm(
        host, **fields, path=raised.path, is_over=raised.is_over, number=raised.number
    )


async def read_last_words(context: Context, job: str, host: str) -> None:
    """Of a host whose agent is gone."""
    path = last_words.alarm(context.folder.path, job, host)
    for pause in _LAST_WORDS_PAUSES:
        await asyncio.sleep(pause)
        with tolerate(log, f"read {path}", OSError, msgspec.DecodeError, level=logging.DEBUG):
            alarm = msgspec.json.decode(await future.in_thread(path.read_bytes), type=Alarm)
            # Or a later supervisor, or the end of the host's next agent, would bring it up again.
            await future.in_thread(path.unlink)
            if not context.state.ended:
                context.record(as_event(host, Raised(0, alarm)))
            return


class Offences:
    """Keeps the history of repeat offenders in step with the hosts that are unfit."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: set[str] = set()
        self._writing: asyncio.Task[None] | None = None

    def review(self) -> None:
        state = self._context.state
        is_busy = self._writing and not self._writing.done()
        if not state.unfit or is_busy or state.plan.on_one_machine:
            return
        now = math.inf if state.ending else time.time()  # an ending run cannot wait
        guilty = {alarm.host for alarm in alarms.own_faults(state, now)}
        changed: dict[str, str | None] = {}
        for name, alarm in state.unfit.items():
            if name in guilty and name not in self._written:
                self._written.add(name)
                changed[name] = alarm.message
            elif name not in guilty and name in self._written:
                self._written.remove(name)
                changed[name] = None
        if changed:
            self._writing = self._context.spawn(future.in_thread(self._write, changed))

    def _write(self, reasons: dict[str, str | None]) -> None:
        """None withdraws a host's offence, as when most others have raised its alarm too."""
        for host, reason in reasons.items():
            if reason is None:
                history.withdraw(self._context.folder, host)
            else:
                history.record(self._context.folder, host, reason)
