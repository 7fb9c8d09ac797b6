"""What the parts of a supervisor share: the state, the way to change it, and their tasks."""

import asyncio
import logging
import os
from collections.abc import Coroutine
from typing import Any, NoReturn

from meshctl import process_log, system
from meshctl.allocators.registry import allocator_for
from meshctl.process_log import tolerate
from meshctl.remote.arguments import HostArgs
from meshctl.store import epochs
from meshctl.store import events as ev
from meshctl.store.journal import JournalReader, JournalWriter
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)


class Context:
    def __init__(self, where: HostArgs, epoch: int, tasks: asyncio.TaskGroup) -> None:
        self.folder = RunFolder(where.run_dir)
        self.job, self.host, self.epoch = where.job, where.host, epoch
        self.plan = self.folder.plan()
        self.config = self.plan.config
        self.allocator = allocator_for(self.plan, self.folder.path)
        self.state = State(self.plan)
        self.clock = system.AwakeClock()
        self.changed = asyncio.Event()
        self._reader = JournalReader(self.folder.journal)
        self._writer = JournalWriter(self.folder.journal, epoch)
        self._tasks = tasks

    def catch_up(self) -> None:
        """Apply what others have written."""
        for event in self._reader.read():
            if event.epoch != self.epoch:
                self.state.apply(event)

    def take_over(self, started: ev.SupervisorStarted) -> None:
        """Readers drop whatever an earlier supervisor writes after this, and we read the rest."""
        stamped = self._writer.add(started)
        self.flush()
        self.catch_up()
        self.state.apply(stamped)

    def record(self, event: ev.Event) -> None:
        level = logging.DEBUG if isinstance(event, ev.Progress) else logging.INFO
        log.log(level, "%.500s", ev.in_brief(event))
        self.state.apply(self._writer.add(event))
        self.changed.set()

    def notify(self, message: str) -> None:
        """Tell the user, unless this run has said the same before."""
        if message not in self.state.notices:
            self.record(ev.Notice(message))

    def flush(self) -> None:
        """Write the recorded events, unless a newer supervisor has taken the journal over."""
        if self._writer.is_behind:
            self.quit_if_replaced()
            self._writer.flush()

    def quit_if_replaced(self) -> None:
        with tolerate(log, "look for a newer supervisor", OSError):
            if epochs.newest(self.folder) > self.epoch:
                self.quit("a newer supervisor has taken over")

    def quit(self, why: str) -> NoReturn:
        """At once: our tasks run for ever, and a thread may be waiting for the scheduler."""
        log.info("exiting: %s", why)
        process_log.flush()
        os._exit(0)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in `work` is a bug. It ends this supervisor, and the next starts afresh."""
        return self._tasks.create_task(work)
