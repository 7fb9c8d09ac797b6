"""torchft's lighthouse, without importing torch.

Usage: python -m meshctl.worker.lighthouse SETTINGS_AS_JSON
"""

import importlib.machinery
import importlib.util
import json
import math
import re
import signal
import sys
import time
from datetime import timedelta
from typing import Any, NamedTuple

from meshctl.worker import own_address, reports

_TICK_MS = 20


class Settings(NamedTuple):
    min_replicas: int
    heartbeat_timeout: float
    join_timeout: float
    used_ids: int = 0  # quorum ids to skip
    expected: int = 0  # replicas to start together


def _native() -> Any:
    """torchft's Rust module alone: 13 MiB and 0.1 s, against 226 MiB and seconds with torch."""
    package = importlib.util.find_spec("torchft")
    if package is None:
        sys.exit(f"torchft is not installed for {sys.executable}; install the `train` extra")
    spec = importlib.machinery.PathFinder.find_spec(
        "torchft._torchft", package.submodule_search_locations
    )
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _skip_quorum_ids(native: Any, address: str, count: int, members: int) -> None:
    """Use up the ids that an earlier lighthouse gave out.

    A manager rebuilds its process group only when the id changes, and finds its peers under the
    id, so a repeated one would pair it with the dead. Each failed commit moves the id on by one.
    The stand-ins' last heartbeats then hold back the first real quorum, which gives every live
    replica time to reconnect before one of them can go on alone.
    """
    from concurrent.futures import ThreadPoolExecutor

    wait = timedelta(seconds=30)

    def stand_in(index: int) -> None:
        beat = timedelta(milliseconds=100)
        manager = native.ManagerServer(
            f"warm-up-{index}", address, "127.0.0.1", "127.0.0.1:0", "", 1, beat, wait, 0
        )
        client = native.ManagerClient(manager.address(), wait)
        for _ in range(count):
            client._quorum(
                group_rank=0,
                step=0,
                checkpoint_metadata="",
                shrink_only=False,
                timeout=wait,
                commit_failures=1,
                init_sync=False,
            )
        manager.shutdown()

    with ThreadPoolExecutor(members) as pool:
        list(pool.map(stand_in, range(members)))


def _hold_first_quorum(native: Any, host: str, port: int, settings: Settings) -> None:
    """Keep the quickest replica from training alone, by outnumbering it until all have come."""
    import http.client

    expected = settings.expected
    client = native.LighthouseClient(f"http://{host}:{port}", timedelta(seconds=30))
    dashboard, deadline = http.client.HTTPConnection(host.strip("[]"), port, timeout=30), math.inf
    while time.monotonic() < deadline:
        for index in range(expected):
            client.heartbeat(f"placeholder-{index}")
        dashboard.request("GET", "/status")
        seen = re.search(rb"\[(\d+) heartbeating", dashboard.getresponse().read())
        if not seen or int(seen[1]) >= 2 * expected:
            return
        if int(seen[1]) > expected:
            deadline = min(deadline, time.monotonic() + settings.join_timeout)
        time.sleep(settings.heartbeat_timeout / 5)


def main(settings: Settings) -> None:
    native, host = _native(), own_address()
    server = native.LighthouseServer(
        bind=f"{host}:0",
        min_replicas=settings.min_replicas,
        join_timeout_ms=round(settings.join_timeout * 1000),
        quorum_tick_ms=_TICK_MS,
        heartbeat_timeout_ms=round(settings.heartbeat_timeout * 1000),
    )
    port = int(server.address().rpartition(":")[2])
    if settings.used_ids:
        _skip_quorum_ids(native, f"http://{host}:{port}", settings.used_ids, settings.min_replicas)
    reports.send("port", port, patient=True)
    if not settings.used_ids and settings.expected > settings.min_replicas:
        _hold_first_quorum(native, host, port, settings)
    signal.pause()


if __name__ == "__main__":
    main(Settings(**json.loads(sys.argv[1])))
