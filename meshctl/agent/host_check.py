"""The agent's part in the host stage of a check."""

import asyncio
import logging
import os
import time

from meshctl import future, variables, wire
from meshctl.config.spec import Plan
from meshctl.health import host, memory, paths
from meshctl.process_log import tolerate
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)
_SCAN_SECONDS = 2  # /proc blocks for a process that is stuck on a disk
_MAX_STRAYS = 8


class HostCheck:
    def __init__(self, plan: Plan, folder: RunFolder) -> None:
        self._plan, self._folder = plan, folder
        self._paths = paths.Paths()

    def handlers(self) -> wire.Handlers:
        return {host.ReadHost: self._read}

    async def _read(self, request: host.ReadHost) -> host.HostReading:
        asked_at, wanted = time.time(), paths.of_a_run(self._plan, self._folder.path)
        readings, strays = await asyncio.gather(
            self._paths.read(wanted, request.timeout), self._strays()
        )
        available, total = memory.of_the_machine()
        ours = memory.read()
        if ours.limit:
            available += ours.usage or 0
        return host.HostReading(
            paths=readings,
            available_memory=available,
            promised_memory=ours.limit and min(ours.limit, total),
            strays=strays,
            asked_at=asked_at,
            answered_at=time.time(),
        )

    async def _strays(self) -> list[host.Stray]:
        """Nothing is stray on the user's own machine."""
        names = variables.RUN_DIR, "SLURM_JOB_ID"
        ours = {name: os.environ[name] for name in names if name in os.environ}
        if not self._plan.on_one_machine:
            with tolerate(log, "look for stray processes", TimeoutError):
                async with asyncio.timeout(_SCAN_SECONDS):
                    return (await future.in_thread(host.strays, ours))[:_MAX_STRAYS]
        return []
