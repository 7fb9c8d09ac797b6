"""Putting requests to a run's supervisor."""

import contextlib
import logging
import time
from typing import TypeVar

from meshctl import future, wire
from meshctl.client.view import RunView
from meshctl.errors import MeshError

log = logging.getLogger(__name__)

R = TypeVar("R")

_DIAL_SECONDS = 10
_TAKE_OVER_SECONDS = 10  # for a new supervisor to start, once the old one is missed


def ask(view: RunView, request: wire.Request[R], timeout: float = 30) -> R:
    """Raises UnreachableError if no supervisor answers."""
    state = view.refresh()
    if state.ended:
        raise MeshError(f"{view.name} has ended ({state.ended.state})")
    supervisor = state.supervisor
    host = state.hosts.get(supervisor.host) if supervisor else None
    if not (supervisor and host and host.agent):
        raise wire.UnreachableError(f"{view.name} has no hosts yet; try again soon")
    address = wire.Address(host.agent.address, supervisor.port)

    async def call() -> R:
        dial = min(timeout, _DIAL_SECONDS)
        connection = await wire.connect(
            address, view.folder.key, "the supervisor", dial, keepalive=_DIAL_SECONDS
        )
        with contextlib.closing(connection):
            return await connection.call(request, timeout)

    try:
        return future.start(call()).get()
    except OSError as error:  # the run's key is on the shared disk
        raise wire.UnreachableError(f"cannot call the supervisor: {error}") from None


def ask_with_failover(view: RunView, request: wire.Request[R], timeout: float = 30) -> R:
    """Like `ask`, but if the supervisor has died, put the request to its successor."""
    asked = view.refresh().supervisor
    try:
        return ask(view, request, timeout)
    except wire.UnreachableError as error:
        log.info("waiting for the next supervisor: %s", error)
        deadline = time.monotonic() + view.plan.config.recovery.host_timeout + _TAKE_OVER_SECONDS
        while view.refresh().supervisor == asked and not view.state.ended:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.05)
    return ask(view, request, timeout)
