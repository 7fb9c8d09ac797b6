"""What the parts of a supervisor share: the state, the way to change it, and their tasks."""

import asyncio
import os
from collections.abc import Coroutine
from typing import Any

from meshctl import provision, system, variables
from meshctl.store.events import Event
from meshctl.store.journal import Journal
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State


class Ledger:
    def __init__(self, folder: RunFolder, epoch: int, tasks: asyncio.TaskGroup) -> None:
        self.folder, self.epoch, self.plan = folder, epoch, folder.plan()
        self.config = self.plan.config
        self.host = os.environ[variables.HOST]
        self.allocator = provision.allocator_for(self.plan, folder.path)
        self.state = State(self.plan)
        self.clock = system.AwakeClock()
        self.changed = asyncio.Event()
        self._journal, self._tasks = Journal(folder.journal), tasks

    def catch_up(self) -> None:
        """Read what others have written. Not to be called once this supervisor has recorded."""
        for event in self._journal.read():
            self.state.apply(event)

    def record(self, event: Event) -> None:
        self.state.apply(self._journal.add(event))
        self.changed.set()

    def flush(self) -> None:
        """Write the recorded events, unless a newer supervisor has taken the journal over."""
        if self._journal.is_behind:
            self.quit_if_replaced()
            self._journal.flush()

    def quit_if_replaced(self) -> None:
        if self.folder.newest_epoch() > self.epoch:
            os._exit(0)

    def run(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in `work` is a bug. It ends this supervisor, and the next starts afresh."""
        return self._tasks.create_task(work)
