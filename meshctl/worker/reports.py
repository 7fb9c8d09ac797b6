"""Telling this host's agent how a worker is doing. Outside a run, every report is dropped."""

import contextlib
import faulthandler
import json
import os
import signal
import socket
import time

from meshctl import variables
from meshctl.worker import STDERR

# Real-time signals, well past the first few, which libraries tend to take.
STACKS_SIGNAL = signal.SIGRTMIN + 8
FAULT_SIGNALS = {"hang": STACKS_SIGNAL + 1, "gil": STACKS_SIGNAL + 2, "abort": STACKS_SIGNAL + 3}
SIGNS = ("python", "torch", "steps")  # that a process is the script, the surest last
MAX_ERROR_CHARACTERS = 8000
MAX_STEP = 2**53  # which any reader of JSON can hold
MAX_NUMBERS, MAX_NAME_CHARACTERS = 16, 64  # of those that `progress` takes by keyword

_RETRY_ATTEMPTS = 50
_RETRY_SECONDS = 0.02

_encode = json.JSONEncoder(ensure_ascii=False).encode
_socket: socket.socket | None = None


def send(kind: str, *values: object, retry: bool = False) -> None:
    """Send a report. If the agent's queue is full, drop it, or with `retry` try for a second."""
    global _socket
    socket_name, _, token = os.environ.get(variables.REPORT, "").partition(":")
    if not token:
        return
    # Escaped, a character could take 12 bytes. A surrogate's backslash form is also its JSON.
    message = _encode([token, kind, *values]).encode(errors="backslashreplace")
    for _ in range(_RETRY_ATTEMPTS if retry else 1):
        with contextlib.suppress(OSError):
            _socket = _socket or socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
            _socket.sendto(message, socket.MSG_DONTWAIT, f"\0{socket_name}")  # an abstract address
            return
        if retry:
            time.sleep(_RETRY_SECONDS)


def address_of(agents_socket: str, pid: int) -> str:
    """Where a process's watcher takes its agent's questions."""
    return f"\0{agents_socket}-{pid}"


def mark_for(token: str) -> int:
    """The number by which the agent knows the processes of the worker with this token."""
    return int(token, 16) >> 2 | 1 << 61  # positive in 64 bits, and far above any real limit


def script(sign: str) -> None:
    """This process may be the worker's script, as against a wrapper or a helper. See SIGNS."""
    send("script", os.getpid(), sign, retry=sign != "python")


def dump_stacks_on_signal() -> None:
    """To the stderr of the worker's first process, since a wrapper may be capturing our own."""
    output = STDERR
    if os.getsid(0) != os.getpid():
        with contextlib.suppress(OSError):
            output = os.open(
                f"/proc/{os.getsid(0)}/fd/{STDERR}", os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK
            )
    faulthandler.register(STACKS_SIGNAL, output)


def error(text: str, *, is_final: bool = True) -> None:
    """One that is not final counts only if the worker then fails: a wrapper may carry on."""
    send("error" if is_final else "raised", text[-MAX_ERROR_CHARACTERS:], retry=True)


def warn(text: str) -> None:
    """Say it in one line, on stderr and to the agent. It never raises."""
    line = " ".join(text.split())
    # Not sys.stderr, which a script may have closed, or be writing to when a signal handler warns.
    with contextlib.suppress(OSError):
        os.write(STDERR, f"meshctl: warning: {line}\n".encode(errors="backslashreplace"))
    send("warning", line, retry=True)
