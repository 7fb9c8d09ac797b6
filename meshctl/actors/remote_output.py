"""Printing, with labels, what the processes that this one spawned write."""

import atexit
import contextlib
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

from meshctl.store.logs import FILES_PER_TURN, Follower

_POLL_SECONDS = 0.2

_followers: dict[tuple[Path, str], Follower] = {}
_notices: deque[tuple[str, str]] = deque(maxlen=1000)
_lock: threading.Lock
_printer: threading.Thread


def watch(run_dir: Path, key: str, log: Path, label: str) -> None:
    with _lock:
        _followers.setdefault((run_dir, key), Follower()).add(log, label)
        if _printer.ident is None:
            _printer.start()
            atexit.register(finish)


def say(label: str, line: str) -> None:
    """A line of ours about a process. It never blocks."""
    _notices.append((label, f"meshctl: {line}"))


def finish(run_dir: Path | None = None, key: str | None = None) -> None:
    """Print the rest for one process, one run or all, and stop watching them."""
    with _lock:
        for watched in list(_followers):
            if run_dir in (None, watched[0]) and key in (None, watched[1]):
                _show(_followers.pop(watched).rest())
        _show_notices()


def _print() -> None:
    turn = 0
    while True:
        time.sleep(_POLL_SECONDS)
        with _lock:
            followers = list(_followers.values())
            for _ in range(min(len(followers), FILES_PER_TURN)):
                turn += 1
                _show(followers[turn % len(followers)].lines())
            _show_notices()


def _show_notices() -> None:
    if _notices:
        _show(_notices.popleft() for _ in range(len(_notices)))


def _show(lines: Iterator[tuple[str, str]]) -> None:
    with contextlib.suppress(OSError, ValueError):  # our own stdout has been closed
        text = "".join(f"[{label}] {line}\n" for label, line in lines)
        encoding = sys.stdout.encoding or "utf-8"  # a StringIO has none
        sys.stdout.write(text.encode(encoding, errors="replace").decode(encoding))
        sys.stdout.flush()


def _begin() -> None:
    """A forked child prints nothing for its parent."""
    global _lock, _printer
    _followers.clear()
    _notices.clear()
    _lock = threading.Lock()
    _printer = threading.Thread(target=_print, name="meshctl-logs", daemon=True)


_begin()
os.register_at_fork(after_in_child=_begin)
