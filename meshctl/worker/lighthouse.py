"""Starts a lighthouse: ours for a run, and torchft's own, with its dashboard, for the Python API.

Usage: python -m meshctl.worker.lighthouse SETTINGS_AS_JSON

Unlike its neighbours, it always runs in the agent's interpreter.
"""

import asyncio
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from meshctl import entry, process_log, system
from meshctl.lighthouse.rule import Settings
from meshctl.worker import own_address, reports

_QUORUM_TICK_MS = 20  # how often it looks for a quorum; torchft's default is 100

log = logging.getLogger("meshctl.worker.lighthouse")  # __name__ is __main__


class LighthouseArgs(NamedTuple):
    settings: str  # the fields of Settings, as a JSON object


def _serve_torchfts(host: str, settings: Settings, announce: Callable[[int], None]) -> None:
    from meshctl.worker.compat import torchft

    try:
        coordination = torchft.load_coordination()
    except ImportError as error:
        process_log.flush()  # so that the reason is the log's last line
        sys.exit(str(error))
    server = coordination.LighthouseServer(
        bind=f"{host}:0",
        min_replicas=settings.min_replicas,
        join_timeout_ms=round(settings.join_timeout * 1000),
        quorum_tick_ms=_QUORUM_TICK_MS,
        heartbeat_timeout_ms=round(settings.heartbeat_timeout * 1000),
    )
    # Its address holds the host name, whatever it is bound to.
    announce(int(server.address().rpartition(":")[2]))
    signal.pause()


def _serve_ours(host: str, settings: Settings, announce: Callable[[int], None]) -> None:
    from meshctl.lighthouse import server

    asyncio.run(server.serve(host, settings, announce))
    process_log.flush()
    os._exit(0)  # a thread still reads the standard input


def main(arguments: LighthouseArgs) -> None:
    system.ignore_user_signals()
    process_log.start()
    started, host = time.monotonic(), own_address()
    settings = Settings(**json.loads(arguments.settings))
    log.info("starting with %s", settings)

    def announce(port: int) -> None:
        log.info("ready at http://%s:%d after %.2fs", host, port, time.monotonic() - started)
        reports.send("port", port, retry=True)

    is_for_a_run = settings.expected or settings.used_ids
    serve = _serve_ours if is_for_a_run else _serve_torchfts
    serve(host, settings, announce)


if __name__ == "__main__":
    main(entry.parse(LighthouseArgs, sys.argv[1:]))
