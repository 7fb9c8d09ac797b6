"""One background event loop for all connections, and futures that work from anywhere.

Because the loop is never the caller's, `get` can block in a script or a notebook, and `await`
works under any asyncio loop.
"""

import asyncio
import concurrent.futures
import contextlib
import logging
import os
import selectors
import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator, Iterable
from typing import Any, Generic, TypeVar

from meshctl import forks
from meshctl.errors import MeshError

log = logging.getLogger(__name__)

T = TypeVar("T")


class _Background:
    def __init__(self) -> None:
        self.loop = asyncio.SelectorEventLoop(forks.withhold(selectors.EpollSelector()))
        self._due: deque[Callable[[], object]] = deque()
        self._is_woken = False
        threading.Thread(target=self.loop.run_forever, name="meshctl", daemon=True).start()

    def soon(self, callback: Callable[[], object]) -> None:
        self._due.append(callback)
        if not self._is_woken:
            self._is_woken = True
            self.loop.call_soon_threadsafe(self._call_all)

    def _call_all(self) -> None:
        self._is_woken = False
        for _ in range(len(self._due)):
            try:
                self._due.popleft()()
            except Exception:
                log.exception("a callback has failed")


_current: _Background | None = None
_inherited: list[_Background | None] = []  # collecting a parent's tasks would run their clean-up
_lock = threading.Lock()


def _background() -> _Background:
    global _current
    with _lock:
        _current = _current or _Background()
        return _current


def loop() -> asyncio.AbstractEventLoop:
    return _background().loop


def soon(callback: Callable[[], object]) -> None:
    """Call it on the background loop, in order. A burst of these wakes the loop only once."""
    _background().soon(callback)


def _forget_loop() -> None:
    global _current, _lock
    _inherited.append(_current)
    _current, _lock = None, threading.Lock()


os.register_at_fork(after_in_child=_forget_loop)


class Future(Generic[T]):
    """The result of work that has already begun. Call `get`, or `await` it."""

    def __init__(self, work: "concurrent.futures.Future[T]") -> None:
        self._work, self._pid = work, os.getpid()

    def get(self, timeout: float | None = None) -> T:
        """Block for the result. After a TimeoutError the work goes on, so ask again."""
        self._refuse_if_inherited()
        try:
            return self._work.result(timeout)
        except TimeoutError:
            if self._work.done():  # the work's own, or it has ended just now
                return self._work.result()
            raise TimeoutError(f"not done within {timeout:g} s; the work goes on") from None

    def _refuse_if_inherited(self) -> None:
        if self._pid != os.getpid() and not self.done():
            raise MeshError(
                "this future was made before a fork, so only the parent gets its result"
            )

    def done(self) -> bool:
        return self._work.done()

    def __await__(self) -> Generator[Any, None, T]:
        self._refuse_if_inherited()
        return asyncio.shield(asyncio.wrap_future(self._work)).__await__()

    def __repr__(self) -> str:
        return f"Future({'done' if self.done() else 'pending'})"


def start(work: Coroutine[Any, Any, T]) -> Future[T]:
    """Run `work` on the background loop. Coroutines begin in the order they were started."""
    return Future(asyncio.run_coroutine_threadsafe(work, loop()))


async def in_thread(function: Callable[..., T], *args: object) -> T:
    """Like `asyncio.to_thread`, but a call that never returns holds up no other, nor an exit."""
    done: concurrent.futures.Future[T] = concurrent.futures.Future()
    done.set_running_or_notify_cancel()

    def call() -> None:
        try:
            done.set_result(function(*args))
        except BaseException as error:
            done.set_exception(error)

    threading.Thread(target=call, daemon=True).start()
    return await asyncio.wrap_future(done)


async def pause(seconds: float, unless: asyncio.Event) -> None:
    """Sleep, but no longer than until the event is set."""
    # Not wait_for, which before Python 3.12 loses a cancellation that comes with the event.
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await unless.wait()


class Bell:
    """Rung whenever something may have come true that a task waits for."""

    def __init__(self) -> None:
        self._rung = asyncio.Event()

    def ring(self) -> None:
        self._rung.set()
        self._rung.clear()

    async def until(self, holds: Callable[[], bool]) -> None:
        while not holds():
            await self._rung.wait()


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """The results of a TaskGroup, in order. Its earliest error is raised as it is, ungrouped."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in work]
    except ExceptionGroup as failed:
        raise failed.exceptions[0] from None
    return [task.result() for task in tasks]
