"""Noticing that the kernel has killed for lack of memory, even when the agent was its victim."""

import asyncio
import logging

import msgspec

from meshctl import future, text
from meshctl.agent.tasks import in_background
from meshctl.health import memory
from meshctl.health.alarms import Alarm
from meshctl.process_log import tolerate
from meshctl.remote.arguments import HostArgs
from meshctl.store import atomic, last_words

log = logging.getLogger(__name__)


class MemoryKills:
    def __init__(self, where: HostArgs) -> None:
        self._file = last_words.known_kills(where.run_dir, where.job, where.host)
        self._known: int | None = None
        self._turn = asyncio.Lock()

    async def news(self) -> Alarm | None:
        """Of the kills since the last call. The first call has none."""
        async with self._turn:
            now = await future.in_thread(memory.read)
            known, self._known = self._known, now.kills
        if now.kills > (known or 0):
            in_background("note the memory kills", future.in_thread(self._note))
        if known is None or now.kills <= known:
            return None
        count = now.kills - known
        return _alarm("a process" if count == 1 else f"{count} processes", now)

    def _note(self) -> None:
        """Leave the count for the keeper, so that it does not take an old kill for the agent's."""
        with tolerate(log, f"write {self._file}", OSError):
            atomic.replace(self._file, str(self._known).encode())


def explain_the_agents_death(where: HostArgs) -> None:
    """For the keeper, once its agent has died of SIGKILL."""
    now, place = memory.read(), (where.run_dir, where.job, where.host)
    with tolerate(log, "tell of a memory kill", OSError, ValueError):
        noted = last_words.known_kills(*place)
        if now.kills > (int(noted.read_text()) if noted.exists() else 0):
            alarm = _alarm("a process, probably meshctl's agent,", now)
            log.error("%s", alarm.message)
            atomic.replace(last_words.alarm(*place), msgspec.json.encode(alarm))


def _alarm(victims: str, now: memory.MemoryUse) -> Alarm:
    """Without a limit the count may be the whole host's, and the victim a stranger."""
    limit = f"limit {text.size(now.limit)}" if now.limit else "no limit but the host's"
    peak = f", peak {text.size(now.peak)}" if now.peak else ""
    message = f"the kernel killed {victims} for lack of memory ({limit}{peak})"
    return Alarm("memory-kill", "script" if now.limit else "warn", message)
