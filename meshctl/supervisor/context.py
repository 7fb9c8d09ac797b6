"""What the parts of a supervisor share: the state, the way to change it, and their tasks."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Coroutine
from typing import Any, NoReturn

from meshctl import future, process_log, system
from meshctl.allocators.registry import allocator_for
from meshctl.config.spec import Plan
from meshctl.notify import Notifier
from meshctl.remote.arguments import HostArgs
from meshctl.remote.witnesses import Witnesses
from meshctl.store import events as ev
from meshctl.store.journal import JournalWriter, encode
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

log = logging.getLogger(__name__)

MAX_BACKUP_BYTES = 64 << 20  # beyond that the voters get no more, and a successor needs the disk


class Context:
    def __init__(self, where: HostArgs, plan: Plan, epoch: int, tasks: asyncio.TaskGroup) -> None:
        self.folder = RunFolder(where.run_dir)
        self.job, self.host, self.epoch = where.job, where.host, epoch
        self.plan, self.config = plan, plan.config
        self.allocator = allocator_for(plan, self.folder.path)
        self.state = State(plan)
        self.clock = system.AwakeClock()
        self.witnesses = Witnesses(plan.config.recovery.host_timeout)
        self.changed = asyncio.Event()
        self.bell = future.Bell()  # after each step, and each time that events are stored
        self.journal = JournalWriter(self.folder.journal, epoch)
        self.flush_wanted = asyncio.Event()
        self.backup: list[bytes] = []  # the whole journal but for routine progress, for the voters
        self.backup_bytes = 0
        self._tasks = tasks
        soon = asyncio.get_running_loop().call_soon_threadsafe
        self.notifier = Notifier(plan, self.folder, lambda why: soon(self._complain, why))
        self._has_complained = False

    def apply(self, event: ev.Event) -> None:
        """For an event that has been stamped, by us or by an earlier writer."""
        is_routine = isinstance(event, ev.Progress) and event.quorum <= self.state.quorum
        self.state.apply(event)
        if not is_routine:
            self.backup.append(encode(event))
            self.backup_bytes += len(self.backup[-1])

    def record(self, event: ev.Event) -> None:
        level = logging.DEBUG if isinstance(event, ev.Progress) else logging.INFO
        log.log(level, "%.500s", ev.in_brief(event))
        event = self.journal.add(event)
        self.apply(event)
        self.notifier.tell(event)
        self.changed.set()

    def notify(self, message: str) -> None:
        """Tell the user, unless this run has said the same before."""
        if message not in self.state.notices:
            self.record(ev.Notice(message))

    def _complain(self, message: str) -> None:
        """Once: the log has the rest."""
        if not (self._has_complained or self.state.ended):
            self._has_complained = True
            self.notify(message)

    def flush(self) -> None:
        """Have the recorded events written. This does not wait for the disk."""
        if self.journal.is_behind:
            self.flush_wanted.set()

    async def flushed(self, seconds: float) -> bool:
        """Whether the recorded events could be written within that time."""
        self.flush()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await self.bell.until(lambda: not self.journal.is_behind)
        return not self.journal.is_behind

    def quit(self, why: str) -> NoReturn:
        """At once: our tasks run for ever, and a thread may be waiting for the disk."""
        log.info("exiting: %s", why)
        process_log.flush()
        os._exit(0)

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """An error in `work` is a bug. It ends this supervisor, and the next starts afresh."""
        return self._tasks.create_task(work)
