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

BEAT_SECONDS = 0.5
STACKS_SIGNAL = signal.SIGRTMIN + 8
FAULT_SIGNALS = {name: STACKS_SIGNAL + i for i, name in enumerate(("hang", "gil", "abort"), 1)}

_MAX_TEXT = 8000
_WAITS_FOR_PEERS = ("torchft", "torch.distributed")
_socket: socket.socket | None = None
_beating_in: int | None = None


def send(kind: str, *values: object, patient: bool = False) -> None:
    """Only a `patient` report waits, briefly, for an agent that is behind."""
    global _socket
    name, _, token = os.environ.get(variables.REPORT, "").partition(":")
    if not token:
        return
    message = json.dumps([token, kind, *values]).encode()
    for _ in range(50 if patient else 1):
        with contextlib.suppress(OSError):
            _socket = _socket or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            _socket.sendto(message, socket.MSG_DONTWAIT, f"\0{name}")
            return
        if patient:
            time.sleep(0.02)


def error(text: str) -> None:
    send("error", text[-_MAX_TEXT:], patient=True)


def step(number: int | None, quorum: int | None = None) -> None:
    """Report a finished step, or with None one that was tried and discarded."""
    global _beating_in
    send("step", number, quorum)
    if _beating_in != os.getpid() and variables.REPORT in os.environ:
        _beating_in = os.getpid()
        threading.Thread(target=_beat, name="meshctl-beat", daemon=True).start()


def progress(step_number: int, /) -> None:
    """Tell meshctl that this worker has finished a step.

    From the first call on, a worker that goes `recovery.hang_timeout` without another counts as
    hung. A torchft script needs no call. Outside a run it does nothing.
    """
    step(int(step_number))


def _beat() -> None:
    while True:
        send("beat", _main_thread_waits())
        time.sleep(BEAT_SECONDS)


def _main_thread_waits() -> bool:
    """Whether the main thread is blocked on other workers, and so is not the one that is stuck."""
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    while frame:
        module = frame.f_globals.get("__name__", "")
        # Locks and futures say nothing by themselves: ask who called them.
        if not module.startswith(("threading", "concurrent.futures", "torch.futures")):
            return bool(module.startswith(_WAITS_FOR_PEERS))
        frame = frame.f_back
    return False
