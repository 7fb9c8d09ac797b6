"""Calls to thousands of hosts, spread out so that their answers do not hold up the heartbeats."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from meshctl.remote.witnesses import POLL

WIDTH = 128
NARROW = 16  # for calls whose work falls on this machine

A = TypeVar("A")
R = TypeVar("R")


class Turnstile:
    """Lets `width` calls through at once. One that lasts makes way after a heartbeat."""

    def __init__(self, host_timeout: float, width: int = WIDTH) -> None:
        self._places, self._seconds = asyncio.Semaphore(width), POLL * host_timeout

    async def call(self, function: Callable[[A], Awaitable[R]], argument: A) -> R:
        await self._places.acquire()
        is_inside = True

        def make_way() -> None:
            nonlocal is_inside
            if is_inside:
                is_inside = False
                self._places.release()

        timer = asyncio.get_running_loop().call_later(self._seconds, make_way)
        try:
            return await function(argument)
        finally:
            timer.cancel()
            make_way()

    async def map(self, function: Callable[[A], Awaitable[R]], arguments: Iterable[A]) -> list[R]:
        return await asyncio.gather(*(self.call(function, each) for each in arguments))


class SingleFile:
    """Lets one task pass in a turn of the event loop, however long the hosts take to answer."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()

    async def wait(self) -> None:
        async with self._lock:
            await asyncio.sleep(0)
