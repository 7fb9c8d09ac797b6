"""Printing, with labels, what the processes that this one spawned write."""

import atexit
import contextlib
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from meshctl.store.logs import FILES_PER_TURN, Follower

_followers: dict[tuple[Path, str], Follower] = {}
_lock = threading.Lock()


def watch(run_dir: Path, key: str, log: Path, label: str) -> None:
    with _lock:
        _followers.setdefault((run_dir, key), Follower()).add(log, label)
        if _printer.ident is None:
            _printer.start()
            atexit.register(finish)


def finish(run_dir: Path | None = None, key: str | None = None) -> None:
    """Print the rest for one process, one run or all, and stop watching them."""
    with _lock:
        for watched in list(_followers):
            if run_dir in (None, watched[0]) and key in (None, watched[1]):
                _show(_followers.pop(watched).rest())


def _print() -> None:
    turn = 0
    while True:
        time.sleep(0.2)
        with _lock:
            followers = list(_followers.values())
            for _ in range(min(len(followers), FILES_PER_TURN)):
                turn += 1
                _show(followers[turn % len(followers)].lines())


def _show(lines: Iterator[tuple[str, str]]) -> None:
    with contextlib.suppress(OSError, ValueError):  # our own stdout has been closed
        sys.stdout.write("".join(f"[{label}] {line}\n" for label, line in lines))
        sys.stdout.flush()


_printer = threading.Thread(target=_print, name="meshctl-logs", daemon=True)
