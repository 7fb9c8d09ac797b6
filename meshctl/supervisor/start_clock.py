"""From when a new host's `start_timeout` counts: a site's prolog is no part of it."""

import logging
import time
from collections.abc import Container

from meshctl import future
from meshctl.errors import AllocationError
from meshctl.process_log import tolerate
from meshctl.store.records import Host
from meshctl.supervisor.context import Context

log = logging.getLogger(__name__)

_ASK_AFTER_SHARE = 0.5  # of start_timeout; the rest is left to a host whose prolog ends just then


class StartClock:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._begun_at: dict[str, float] = {}  # by the name of the file that shows it
        self._held_at: dict[str, float] = {}  # when a job was last found in a prolog
        self._asked: set[str] = set()  # jobs whose answer is awaited, or was no

    def since(self, host: Host, files: Container[str]) -> float:
        """`files` are the names in the run's `hosts` folder."""
        context, now = self._context, time.time()
        begun = context.folder.agent_file(host.job, host.name).with_suffix(".begun").name
        if begun in files:
            return self._begun_at.setdefault(begun, now)
        since = self._held_at.get(host.job) or context.state.jobs[host.job].started_at or 0
        is_due = now - since > _ASK_AFTER_SHARE * context.config.recovery.start_timeout
        if is_due and host.job not in self._asked:
            self._asked.add(host.job)
            context.spawn(self._ask(host.job))
        return since

    async def _ask(self, job: str) -> None:
        context = self._context
        with tolerate(log, f"tell whether job {job} is in a prolog", AllocationError):
            if await future.in_thread(context.allocator.may_be_in_prolog, job):
                self._held_at[job] = time.time()
                self._asked.discard(job)
                context.notify(f"waiting for hosts of job {job} that may be in the site's prolog")
