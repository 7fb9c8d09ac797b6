"""torchft's lighthouse, without importing torch.

Usage: python -m meshctl.worker.lighthouse SETTINGS_AS_JSON

Its agent keeps writing a `Roll` to its standard input, each as a line of JSON.
"""

import json
import logging
import math
import signal
import sys
import threading
import time
from typing import NamedTuple

from meshctl import entry, process_log, system
from meshctl.worker import own_address, reports

_QUORUM_TICK_MS = 20  # how often it looks for a quorum; torchft's default is 100

log = logging.getLogger("meshctl.worker.lighthouse")  # __name__ is __main__


class LighthouseArgs(NamedTuple):
    settings: str  # the fields of Settings, as a JSON object


class Settings(NamedTuple):
    min_replicas: int
    heartbeat_timeout: float
    join_timeout: float
    used_ids: int = 0  # quorum ids to skip
    expected: int = 0  # replicas to start together


class Roll(NamedTuple):
    """Whom the supervisor counts as members."""

    ids: list[str]
    hold: bool  # grant no quorum that lacks a member of the last one
    replicas: int  # the most that there can be
    valid_until: float  # on the monotonic clock; after that, hold


class _Rolls:
    """The latest from standard input. Until the first, the `expected` replicas are held."""

    def __init__(self, expected: int) -> None:
        self._roll = Roll([], hold=expected > 1, replicas=expected, valid_until=math.inf)
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        for line in sys.stdin:
            self._roll = Roll(*json.loads(line))
        self._roll = Roll([], hold=False, replicas=0, valid_until=math.inf)  # nobody supervises

    def to_count(self) -> list[str]:
        from meshctl.worker.compat import torchft

        roll = self._roll
        hold = roll.hold or time.monotonic() > roll.valid_until
        return [*roll.ids, *torchft.placeholders(roll.replicas if hold else 0)]


def main(arguments: LighthouseArgs) -> None:
    # Imported here, as clients and supervisors import this module only for its Settings.
    from meshctl.worker.compat import torchft

    system.ignore_user_signals()
    process_log.start()
    started = time.monotonic()
    settings = Settings(**json.loads(arguments.settings))
    log.info("starting with %s", settings)
    try:
        coordination = torchft.load_coordination()
    except ImportError as error:
        process_log.flush()  # so that the reason is the log's last line
        sys.exit(str(error))

    host = own_address()
    server = coordination.LighthouseServer(
        bind=f"{host}:0",
        min_replicas=settings.min_replicas,
        join_timeout_ms=round(settings.join_timeout * 1000),
        quorum_tick_ms=_QUORUM_TICK_MS,
        heartbeat_timeout_ms=round(settings.heartbeat_timeout * 1000),
    )
    # Its address holds the host name, whatever it is bound to.
    port = int(server.address().rpartition(":")[2])
    url = f"http://{host}:{port}"

    is_replacement = settings.used_ids > 0
    if is_replacement:
        log.info("skipping %d quorum ids", settings.used_ids)
        torchft.skip_quorum_ids(
            coordination, url, count=settings.used_ids, min_replicas=settings.min_replicas
        )
    log.info("ready at %s after %.2fs", url, time.monotonic() - started)
    reports.send("port", port, retry=True)
    beating = coordination, url, _Rolls(settings.expected).to_count, settings.heartbeat_timeout
    threading.Thread(target=torchft.send_heartbeats, args=beating, daemon=True).start()

    if not is_replacement and settings.expected > settings.min_replicas:
        log.info("holding the first quorum for %d replicas", settings.expected)
        torchft.hold_first_quorum(
            coordination,
            url,
            replicas=settings.expected,
            heartbeat_timeout=settings.heartbeat_timeout,
            join_timeout=settings.join_timeout,
        )
        log.info("released the first quorum")
    signal.pause()


if __name__ == "__main__":
    main(entry.parse(LighthouseArgs, sys.argv[1:]))
