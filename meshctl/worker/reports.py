"""Telling this host's agent how a worker is doing. Outside a run, every report is dropped."""

import contextlib
import json
import os
import signal
import socket
import sys
import threading
import time

from meshctl import variables

BEAT_SECONDS = 0.5  # between heartbeats
# Real-time signals, well past the first few, which libraries tend to take.
STACKS_SIGNAL = signal.SIGRTMIN + 8
FAULT_SIGNALS = {"hang": STACKS_SIGNAL + 1, "gil": STACKS_SIGNAL + 2, "abort": STACKS_SIGNAL + 3}
MAX_ERROR_CHARACTERS = 8000
MAX_STEP = 2**53  # which any reader of JSON can hold

_ODD_STEP = -1  # stands for any number out of range, as Python refuses to print a huge one
_RETRY_ATTEMPTS = 50
_RETRY_SECONDS = 0.02
# Public package names, which tests/worker/test_compat.py holds against real waits.
_COLLECTIVE_PACKAGES = ("torchft", "torch.distributed")
_LOCK_AND_FUTURE_PACKAGES = ("threading", "concurrent.futures", "torch.futures")

_socket: socket.socket | None = None
_heartbeat_pid: int | None = None  # a forked child inherits this, but not the thread


def send(kind: str, *values: object, retry: bool = False) -> None:
    """Send a report. If the agent's queue is full, drop it, or with `retry` try for a second."""
    global _socket
    socket_name, _, token = os.environ.get(variables.REPORT, "").partition(":")
    if not token:
        return
    # Escaped, a character could take 12 bytes. A surrogate's backslash form is also its JSON.
    text = json.dumps([token, kind, *values], ensure_ascii=False)
    message = text.encode(errors="backslashreplace")
    for _ in range(_RETRY_ATTEMPTS if retry else 1):
        with contextlib.suppress(OSError):
            _socket = _socket or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            _socket.sendto(message, socket.MSG_DONTWAIT, f"\0{socket_name}")  # an abstract address
            return
        if retry:
            time.sleep(_RETRY_SECONDS)


def mark_for(token: str) -> int:
    """The number by which the agent knows the processes of the worker with this token."""
    return int(token, 16) >> 2 | 1 << 61  # positive in 64 bits, and far above any real limit


def error(text: str) -> None:
    send("error", text[-MAX_ERROR_CHARACTERS:], retry=True)


def step(number: int | None, quorum: int | None = None) -> None:
    """Report a finished step, or with None one that was tried and discarded."""
    global _heartbeat_pid
    if number is not None and not 0 <= number <= MAX_STEP:
        number = _ODD_STEP
    send("step", number, quorum)
    if _heartbeat_pid != os.getpid() and variables.REPORT in os.environ:
        _heartbeat_pid = os.getpid()
        threading.Thread(target=_send_heartbeats, name="meshctl-heartbeat", daemon=True).start()


def progress(step_number: int, /) -> None:
    """Tell meshctl that this worker has finished a step.

    From the first call on, a worker that goes `recovery.hang_timeout` without another counts as
    hung. A torchft script needs no call. Outside a run it does nothing.
    """
    step(int(step_number))


def _send_heartbeats() -> None:
    while True:
        send("beat", _main_thread_waits_for_peers())
        time.sleep(BEAT_SECONDS)


def _main_thread_waits_for_peers() -> bool:
    """Whether the main thread is blocked on other workers, and so is not the one that is stuck."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        module = frame.f_globals.get("__name__", "")
        # Locks and futures serve every kind of wait, so their caller decides.
        if not _is_within(module, _LOCK_AND_FUTURE_PACKAGES):
            return _is_within(module, _COLLECTIVE_PACKAGES)
        frame = frame.f_back
    return False


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
