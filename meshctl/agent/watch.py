"""An agent's watch on its host's memory and disks, and the host's alarms, the GPUs' among them."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from meshctl.agent.memory_kills import MemoryKills
from meshctl.agent.tasks import in_background
from meshctl.health import paths
from meshctl.health.alarms import Alarm
from meshctl.remote.protocol import Raised

log = logging.getLogger(__name__)

_LOOK_SECONDS = 10  # between two looks
_STALL_SECONDS = 5  # for a path to answer
_PROMPT_SECONDS = 0.2  # that a failure's verdict waits for a path that has only just stalled
_MEMORY_SECONDS = 2  # and for the cgroup's files, on a host that is short of memory
_QUIET_SECONDS = 600  # before an alarm that repeats is told again
_PROMPT_SPELLS = 2  # of a path's trouble, whose end is told at once
_MAX_ALARMS = 32


@dataclass
class _Entry:
    raised: Raised
    seen_at: float
    told_at: float


class Alarms:
    """The latest of each kind, so that a flood of one kind crowds out no other.

    Each has a number, by which the journal takes it once. A repeat keeps that number for a while.
    """

    def __init__(self, clock: Callable[[], float], changed: Callable[[], None]) -> None:
        self._clock, self._changed = clock, changed
        self._entries: dict[object, _Entry] = {}  # in the order of their numbers
        self._count = 0
        self._spells: Counter[str] = Counter()  # of trouble, by path
        self._untold_ends: set[str] = set()  # paths that were last told to be in trouble

    def latest(self) -> list[Raised]:
        now = self._clock()
        return [replace(each.raised, ago=now - each.seen_at) for each in self._entries.values()]

    def add(self, alarm: Alarm) -> None:
        key, now = (alarm.code, alarm.response, alarm.gpu, alarm.xid), self._clock()
        entry = self._entries.get(key)
        if entry and now - entry.told_at < _QUIET_SECONDS:
            entry.seen_at = now
        else:
            self._tell(key, alarm)

    def note_path(self, path: str, trouble: paths.Trouble | None) -> None:
        """A path's alarm stands until a look finds the path well.

        If the trouble keeps coming back, its end is told only once the path has stayed well.
        """
        now, entry = self._clock(), self._entries.get(path)
        standing = entry if entry and path in self._untold_ends else None
        if trouble and standing and standing.raised.alarm.code == trouble.code:
            standing.raised, standing.seen_at = replace(standing.raised, is_over=False), now
        elif trouble:
            self._spells[path] += 1
            self._untold_ends.add(path)
            recurs = ", on and off" if self._spells[path] > _PROMPT_SPELLS else ""
            self._tell(path, Alarm(trouble.code, "warn", trouble.message + recurs), path)
        elif standing:
            alarm = standing.raised.alarm
            standing.raised = replace(standing.raised, is_over=True)
            if self._spells[path] <= _PROMPT_SPELLS or now - standing.seen_at >= _QUIET_SECONDS:
                self._untold_ends.remove(path)
                again = "has room again" if alarm.code == "disk-full" else "answers again"
                self._tell(path, replace(alarm, message=f"{path} {again}"), path, is_over=True)

    def end_the_quiet(self) -> None:
        """New workers start, so a repeat of an alarm that concerns workers is told at once."""
        for entry in self._entries.values():
            if entry.raised.alarm.response in ("restart", "script"):
                entry.told_at = -math.inf

    def _tell(self, key: object, alarm: Alarm, path: str = "", *, is_over: bool = False) -> None:
        self._count += 1
        log.info("alarm %d: %s", self._count, alarm.message)
        now = self._clock()
        self._entries.pop(key, None)
        self._entries[key] = _Entry(Raised(self._count, alarm, 0, path, is_over), now, now)
        if len(self._entries) > _MAX_ALARMS:
            del self._entries[min(self._entries, key=lambda k: _worth(self._entries[k].raised))]
        self._changed()


def _worth(raised: Raised) -> tuple[bool, bool]:
    """The least is dropped first. A path still in trouble is kept longest, then a "leave"."""
    return bool(raised.path) and not raised.is_over, raised.alarm.response == "leave"


class Watch:
    def __init__(self, alarms: Alarms, memory: MemoryKills, watched: list[str]) -> None:
        self._alarms, self._memory, self._watched = alarms, memory, watched
        self._paths = paths.Paths()
        self._asked: dict[str, asyncio.Future[None]] = {}

    def unanswered(self) -> list[str]:
        return [path for path, asking in self._asked.items() if not asking.done()]

    async def keep(self) -> None:
        await self.look_at_memory()
        await asyncio.sleep(_LOOK_SECONDS)
        self.look_at_paths()

    async def look(self) -> None:
        """Now, and briefly. A path that is slow to answer raises its alarm later."""
        memory = self.look_at_memory()
        await asyncio.wait([memory, *self.look_at_paths()], timeout=_PROMPT_SECONDS)
        await asyncio.wait([memory], timeout=_MEMORY_SECONDS)

    def look_at_memory(self) -> asyncio.Future[None]:
        async def look() -> None:
            if alarm := await self._memory.news():
                self._alarms.add(alarm)

        return in_background("look for memory kills", look())

    def look_at_paths(self) -> list[asyncio.Future[None]]:
        """Each apart, so that one that stalls hides no other's news. Returns the new questions."""
        free = [path for path in self._watched if path not in self.unanswered()]
        self._asked |= {path: in_background(f"look at {path}", self._ask(path)) for path in free}
        return [self._asked[path] for path in free]

    async def _ask(self, path: str) -> None:
        """Until it answers. One timeout proves nothing: the whole job may have been suspended."""
        (reading,) = await self._paths.read([path], _STALL_SECONDS / 2)
        while reading.stalled_for is not None:
            (reading,) = await self._paths.read([path], _STALL_SECONDS / 2)
            if reading.stalled_for is not None:
                self._alarms.note_path(path, paths.trouble(reading))
        self._alarms.note_path(path, paths.trouble(reading))
