"""Serving the rule to torchft's managers, over gRPC.

Its agent keeps writing a `Roll` to its standard input, each as a line of JSON.
"""

import asyncio
import json
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable

import grpc

from meshctl import future
from meshctl.lighthouse import messages
from meshctl.lighthouse.rule import Ask, Quorums, Roll, Settings

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.05  # for the rule's timeouts; news is acted on at once
_HEARTBEATS_PER_SECOND = 1000  # of all replicas together
_LAST_REPLIES_SECONDS = 0.05
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.http2.max_ping_strikes", 0),  # a manager may ping as often as it likes
    ("grpc.http2.bdp_probe", 0),  # a relay would take the manager's answer for a request
]


class _Service:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._quorums = settings, Quorums(settings)
        self._replies: dict[str, asyncio.Future[bytes]] = {}
        self._news = asyncio.Event()

    def handler(self) -> grpc.GenericRpcHandler:
        unary = grpc.unary_unary_rpc_method_handler
        methods = {
            "Heartbeat": unary(self._heartbeat, messages.read_heartbeat),
            "Quorum": unary(self._quorum, messages.read_ask),
        }
        return grpc.method_handlers_generic_handler("torchft.LighthouseService", methods)

    def call_the_roll(self, roll: Roll) -> None:
        self._quorums.roll = roll
        self._news.set()

    async def keep_granting(self) -> None:
        latest = None
        while True:
            await future.pause(_TICK_SECONDS, unless=self._news)
            self._news.clear()
            if grant := self._quorums.grant(time.monotonic()):
                reply = messages.write_grant(grant, time.time())
                for ask in grant.members:
                    self._replies.pop(ask.id).set_result(reply)
                if grant.quorum_id != latest:
                    latest = grant.quorum_id
                    log.info("quorum %d has %s", latest, [ask.id for ask in grant.members])

    async def _heartbeat(self, replica_id: str, _: object) -> bytes:
        """A manager beats again only once it is answered, so a large run's answers are delayed."""
        self._quorums.hear(replica_id, time.monotonic())
        pause = len(self._quorums.heard_at) / _HEARTBEATS_PER_SECOND
        if pause > _TICK_SECONDS:
            await asyncio.sleep(min(pause, self._settings.heartbeat_timeout / 2))
        return b""

    async def _quorum(self, ask: Ask, _: object) -> bytes:
        """A caller that gives up, or dies, withdraws its request."""
        reply = self._replies[ask.id] = asyncio.Future[bytes]()
        self._quorums.ask(ask, time.monotonic())
        self._news.set()
        try:
            return await asyncio.shield(reply)
        finally:
            if self._replies.get(ask.id) is reply:  # else it is granted, or was made again
                del self._replies[ask.id]
                self._quorums.withdraw(ask.id)


def _read_rolls(tell: Callable[[Roll], object]) -> None:
    for line in sys.stdin:
        tell(Roll(*json.loads(line)))
    tell(Roll())  # nobody supervises


async def serve(host: str, settings: Settings, announce: Callable[[int], None]) -> None:
    """Until SIGTERM. Then a quorum that was granted still reaches all its members."""
    loop, service = asyncio.get_running_loop(), _Service(settings)
    server = grpc.aio.server(handlers=[service.handler()], options=_OPTIONS)
    port = server.add_insecure_port(f"{host}:0")
    await server.start()
    granting = asyncio.create_task(service.keep_granting())
    loop.add_signal_handler(signal.SIGTERM, granting.cancel)
    arguments = [lambda roll: loop.call_soon_threadsafe(service.call_the_roll, roll)]
    threading.Thread(target=_read_rolls, args=arguments, daemon=True).start()
    announce(port)
    try:
        await granting
    except asyncio.CancelledError:
        await server.stop(_LAST_REPLIES_SECONDS)
