"""Looking into a worker: by asking its watcher, or where that cannot answer, from outside."""

import asyncio
import json
import logging
import time

import msgspec
from msgspec.structs import replace

from meshctl import future, system
from meshctl.agent import outside
from meshctl.agent.children import Children
from meshctl.agent.process import Process
from meshctl.diagnosis import stacks
from meshctl.diagnosis.records import Sight, Stack
from meshctl.process_log import tolerate
from meshctl.worker import activity

log = logging.getLogger(__name__)

_SILENT_SECONDS = 0.75  # more than a beat
_ANSWER_SECONDS = 0.3  # for a watcher that is silent
_LATE_ANSWER_SECONDS = 1.2  # for one that is not, on a host that may be busy
_WORK_SECONDS = 0.2  # for which its work is measured
_CLOSER_SECONDS = 5  # reading /proc can wait for a process that is stuck in the kernel
_MAX_LOADERS = 64


class Looking:
    """One look. Without `may_interrupt`, no signal is sent."""

    def __init__(self, children: Children, process: Process, *, may_interrupt: bool) -> None:
        self._children, self._process, self._may_interrupt = children, process, may_interrupt

    async def sight(self, now: float, *, is_stalled: bool) -> Sight | None:
        process = self._process
        async with process.being_looked_at:
            watched = process.watched(now)
            pid = watched or next(iter(process.scripts()), None)
            if pid is None:
                return None
            if system.is_stopped(pid):
                process.stopped_stack = process.stopped_stack or await self._stack(pid)
                return Sight(process.stopped_stack)
            is_silent = now - process.reported.heard_at > _SILENT_SECONDS
            answer = await self._ask(pid, is_silent) if watched else None
            sight = answer or Sight(holds_gil=bool(watched))
            if is_stalled:
                with tolerate(log, f"look into process {pid}", TimeoutError):
                    async with asyncio.timeout(_CLOSER_SECONDS):
                        return await self._closer(pid, sight)
            return sight

    async def _ask(self, pid: int, is_silent: bool) -> Sight | None:
        self._process.answer = answer = asyncio.get_running_loop().create_future()
        self._process.reports.ask(pid)
        await asyncio.wait([answer], timeout=_ANSWER_SECONDS if is_silent else _LATE_ANSWER_SECONDS)
        if answer.done():
            # A file's name may hold surrogates, which the wire does not take.
            text = json.dumps(answer.result(), ensure_ascii=False).encode(errors="replace")
            with tolerate(log, "read a worker's answer", msgspec.DecodeError):
                sight = msgspec.json.decode(text, type=Sight)
                return replace(sight, threads=tuple(filter(stacks.may_communicate, sight.threads)))
        return None

    async def _closer(self, pid: int, sight: Sight) -> Sight:
        stack = sight.stack or await self._stack(pid)
        child = await self._stack_of_a_loader(pid) if stacks.waits_for_a_loader(stack) else ()
        is_working = await future.in_thread(_is_working, pid)
        return replace(sight, stack=stack, child=child, is_working=is_working)

    async def _stack(self, pid: int) -> Stack:
        stack = await outside.read_stack(self._children, pid)
        if not stack and self._may_interrupt:
            return await outside.ask_for_stack(pid)
        return stack

    async def _stack_of_a_loader(self, pid: int) -> Stack:
        """One at a time, as forks share the file to write to. A fork server may stand between."""
        loaders = system.children_of(pid)
        loaders += [each for child in loaders for each in system.children_of(child)]
        for loader in loaders[:_MAX_LOADERS]:
            if stack := stacks.at_work_for_a_loader(await self._stack(loader)):
                return stack
        return ()


def _is_working(pid: int) -> bool:
    meter = activity.Meter(pid)
    meter.has_worked(within=_WORK_SECONDS)  # the first call takes the baseline
    time.sleep(_WORK_SECONDS)
    return meter.has_worked(within=_WORK_SECONDS)
