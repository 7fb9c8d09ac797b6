"""torchft's lighthouse, without importing torch.

Usage: python -m meshctl.worker.lighthouse IP MIN_REPLICAS HEARTBEAT_S JOIN_S USED_IDS EXPECTED
"""

import importlib.machinery
import importlib.util
import math
import re
import signal
import sys
import time
from datetime import timedelta
from typing import Any

from meshctl.worker import reports

_TICK_MS = 20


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


def _hold_first_quorum(
    native: Any, host: str, port: int, expected: int, heartbeat: float, patience: float
) -> None:
    """Keep the quickest replica from training alone, by outnumbering it until all have come."""
    import http.client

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
            deadline = min(deadline, time.monotonic() + patience)
        time.sleep(heartbeat / 5)


def main(ip: str, min_replicas: str, heartbeat: str, join: str, used: str, expected: str) -> None:
    native = _native()
    host = f"[{ip}]" if ":" in ip else ip
    server = native.LighthouseServer(
        bind=f"{host}:0",
        min_replicas=int(min_replicas),
        join_timeout_ms=round(float(join) * 1000),
        quorum_tick_ms=_TICK_MS,
        heartbeat_timeout_ms=round(float(heartbeat) * 1000),
    )
    port = int(server.address().rpartition(":")[2])
    if int(used):
        _skip_quorum_ids(native, f"http://{host}:{port}", int(used), int(min_replicas))
    reports.send("port", port, patient=True)
    if not int(used) and int(expected) > int(min_replicas):
        _hold_first_quorum(native, host, port, int(expected), float(heartbeat), float(join))
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
