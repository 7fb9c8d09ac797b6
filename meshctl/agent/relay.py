"""A loopback port that leads to the lighthouse, wherever that is now."""

import asyncio
import contextlib
import logging

from meshctl.process_log import tolerate
from meshctl.wire import Address, reset_on_close

log = logging.getLogger(__name__)

_HOLD_SECONDS = 120  # for a caller that comes while there is no lighthouse


class Relay:
    def __init__(self) -> None:
        self.used = False
        self._target: Address | None = None
        self._open = asyncio.Event()
        self._links: set[asyncio.Task[object]] = set()

    async def start(self) -> int:
        self._server = await asyncio.start_server(self._link, "127.0.0.1", 0)
        return int(self._server.sockets[0].getsockname()[1])

    def aim(self, target: Address | None) -> None:
        """Break the links to the old target. With None, new callers are kept waiting."""
        if target != self._target:
            self._target = target
            log.info("the relay leads to %s", target or "no lighthouse")
            if target:
                self._open.set()
            else:
                self._open.clear()
            for link in self._links:
                link.cancel()

    async def _link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.used = True
        task = asyncio.current_task()
        assert task
        with contextlib.ExitStack() as stack:
            stack.enter_context(contextlib.suppress(asyncio.CancelledError))  # by `aim`
            stack.enter_context(tolerate(log, "reach the lighthouse", OSError))
            stack.callback(writer.transport.abort)
            async with asyncio.timeout(_HOLD_SECONDS):
                while self._target is None:
                    await self._open.wait()
                self._links.add(task)
                stack.callback(self._links.discard, task)
                back, out = await asyncio.open_connection(self._target.ip, self._target.port)
            stack.callback(out.transport.abort)
            reset_on_close(out.get_extra_info("socket"))
            pumps = [
                asyncio.ensure_future(_pump(*ends)) for ends in ((reader, out), (back, writer))
            ]
            for pump in pumps:
                stack.callback(pump.cancel)
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)


async def _pump(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with tolerate(log, "relay", OSError, level=logging.DEBUG):
        while data := await source.read(1 << 16):
            sink.write(data)
            await sink.drain()
