"""A loopback port that leads to the lighthouse, wherever that is now."""

import asyncio
import contextlib
import logging
from collections.abc import Callable

from meshctl.process_log import tolerate
from meshctl.wire import Address, reset_on_close, watch_host
from meshctl.worker.compat import torchft

log = logging.getLogger(__name__)

_HOLD_SECONDS = 120  # for a caller that comes while there is no lighthouse
# torchft dials again when a link breaks, which after an outage is sooner than TCP would retransmit.
_DIAL_SECONDS, _SILENCE_SECONDS = 3, 10
# For a lighthouse that is being moved to stop granting. A quorum that reached only some of its
# members would leave those waiting in a collective, and the others at the next lighthouse.
_LINGER_SECONDS = 0.1
_QUIET_TICKS = 6  # into which `quiet_after` is divided


class Relay:
    """It also learns the id under which this host's replica sends its heartbeats.

    `changed` is called when that is new, and `quiet_after` is how many seconds without a heartbeat
    mean that the replica has stopped sending them.
    """

    def __init__(self, changed: Callable[[], None], quiet_after: float) -> None:
        self._changed, self._quiet_after = changed, quiet_after
        self.used = False
        self.replica_id: str | None = None
        self._silent_ticks: int | None = None  # None while the worker waits for the lighthouse
        self._ticking: asyncio.TimerHandle | None = None
        self._target: Address | None = None
        self._open = asyncio.Event()
        self._links: set[asyncio.Task[object]] = set()

    @property
    def is_quiet(self) -> bool:
        """Whether the worker has stopped talking, though the lighthouse answered it."""
        return (self._silent_ticks or 0) > _QUIET_TICKS

    def _tick(self) -> None:
        """Silence is counted in ticks, which unlike a clock stop while the agent is frozen."""
        if self._silent_ticks is not None:
            self._silent_ticks += 1
        loop = asyncio.get_running_loop()
        self._ticking = loop.call_later(self._quiet_after / _QUIET_TICKS, self._tick)

    def excuse_silence(self) -> None:
        """The worker was frozen, so its silence until now says nothing."""
        if self._silent_ticks is not None:
            self._silent_ticks = 0

    def _from_worker(self, data: bytes) -> None:
        self._silent_ticks = None
        found = torchft.replica_id_in(data)
        if found and found != self.replica_id:
            self.replica_id = found
            self._changed()

    def _from_lighthouse(self, _: bytes) -> None:
        self._silent_ticks = 0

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
                asyncio.get_running_loop().call_later(_LINGER_SECONDS, link.cancel)

    async def _link(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self.used, self._silent_ticks = True, None
        if not self._ticking:
            self._tick()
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
            async with asyncio.timeout(_DIAL_SECONDS):
                back, out = await asyncio.open_connection(self._target.ip, self._target.port)
            stack.callback(out.transport.abort)
            reset_on_close(out.get_extra_info("socket"))
            watch_host(out.get_extra_info("socket"), _SILENCE_SECONDS)
            pumps = [
                asyncio.ensure_future(_pump(reader, out, self._from_worker)),
                asyncio.ensure_future(_pump(back, writer, self._from_lighthouse)),
            ]
            for pump in pumps:
                stack.callback(pump.cancel)
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)


async def _pump(
    source: asyncio.StreamReader, sink: asyncio.StreamWriter, see: Callable[[bytes], None]
) -> None:
    with tolerate(log, "relay", OSError, level=logging.DEBUG):
        while data := await source.read(1 << 16):
            sink.write(data)
            see(data)
            await sink.drain()
