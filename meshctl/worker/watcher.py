"""The thread that shows the agent that this process lives, and answers its questions."""

import contextlib
import os
import socket
import sys
import threading
import time
from collections.abc import Callable, Collection
from types import FrameType, ModuleType

from meshctl import variables
from meshctl.worker import reports

BEAT_SECONDS = 0.5

_MAX_QUESTION = 1 << 16
_MAX_FRAMES = 100
_MAX_THREADS, _MAX_OTHER_FRAMES = 16, 20  # besides the one that trains; an answer is one datagram
# Public package names, which tests/worker/test_compat.py holds against real waits.
_BACKWARD = "_engine_run_backward"  # where a thread waits for those of a GPU's backward pass
_COLLECTIVE_PACKAGES = ("torchft", "torch.distributed")
_LOCK_AND_FUTURE_PACKAGES = ("threading", "concurrent.futures", "torch.futures")
_STREAM_PACKAGES = ("torch.cuda", "torch.accelerator")  # where NCCL's waits are
_WRAPPERS = (f"{__package__}.compat", "torch._compile", "torch._dynamo.eval_frame")  # of waits

at_each_beat: list[Callable[[], None]] = []
on_lost_replicas: list[Callable[[Collection[str]], None]] = []  # each takes torchft's ids
training_thread: int | None = None  # the one that takes the steps, once there are any
has_stepped = False  # since the last beat
_pid: int | None = None  # a forked child inherits this, but not the thread


def start() -> None:
    """Safe to repeat. Not before it is needed, since a script that forks should have no thread."""
    global _pid
    if _pid != os.getpid() and variables.REPORT in os.environ:
        from meshctl.worker.compat import collectives

        _pid = os.getpid()
        threading.Thread(
            target=_watch, name="meshctl-watcher", args=[collectives], daemon=True
        ).start()


def _watch(collectives: ModuleType) -> None:
    global has_stepped
    agents_socket, _, token = os.environ[variables.REPORT].partition(":")
    questions = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    with contextlib.suppress(OSError):  # the agent can still ask for our stack by a signal
        questions.bind(reports.address_of(agents_socket, os.getpid()))
    questions.settimeout(BEAT_SECONDS)
    counters = None
    while True:
        reports.send("beat", _main_thread_waits_for_peers())
        before = counters
        counters = None if has_stepped else collectives.counters()  # a step shows motion enough
        has_stepped = False
        has_moved = before is not None and counters is not None and counters != before
        reports.send("watcher", os.getpid(), has_moved)
        for duty in at_each_beat:
            duty()
        try:
            given, *lost = questions.recv(_MAX_QUESTION).decode(errors="replace").split("\n")
            if given == token and lost:
                for tell in on_lost_replicas:
                    tell(lost)
            elif given == token:
                reports.send("sight", {**_stacks(), **collectives.standing()}, retry=True)
        except TimeoutError:
            pass
        except OSError:  # the script has closed our descriptor
            time.sleep(BEAT_SECONDS)


def _stacks() -> dict[str, object]:
    """Innermost first. On a GPU, a backward pass goes on in a thread of torch's own."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    ident = training_thread if training_thread in frames else threading.main_thread().ident
    stack = _walk(frames.pop(ident or 0, None), _MAX_FRAMES)
    innermost_function = stack[0][2] if stack else None
    if innermost_function == _BACKWARD:
        for ident in _torchs_threads(frames)[:1]:
            stack = _walk(frames.pop(ident), _MAX_FRAMES) + stack
    others = dict.fromkeys(tuple(_walk(frame, _MAX_OTHER_FRAMES)) for frame in frames.values())
    return {"stack": stack, "threads": list(others)[:_MAX_THREADS]}


def _torchs_threads(frames: dict[int, FrameType]) -> list[int]:
    """Those that run Python code, such as a hook, though Python has not started them."""
    started = (t for t in threading.enumerate() if not t.name.startswith("Dummy"))
    return list(frames.keys() - {thread.ident for thread in started})


def _walk(frame: FrameType | None, limit: int) -> list[tuple[str, int, str]]:
    stack: list[tuple[str, int, str]] = []
    while frame and len(stack) < limit:
        stack.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return stack


def _main_thread_waits_for_peers() -> bool:
    """Whether the main thread is blocked on other workers, and so is not the one that is stuck."""
    frames = sys._current_frames()
    main = frames.get(threading.main_thread().ident or 0)
    if main and main.f_code.co_name == _BACKWARD:
        return any(_waits_for_peers(frames[ident]) for ident in _torchs_threads(frames))
    return _waits_for_peers(main)


def _waits_for_peers(frame: FrameType | None) -> bool:
    while frame:
        module = frame.f_globals.get("__name__", "")
        # Locks, futures and streams serve every kind of wait, so their caller decides.
        if not _is_within(module, _LOCK_AND_FUTURE_PACKAGES + _STREAM_PACKAGES + _WRAPPERS):
            return _is_within(module, _COLLECTIVE_PACKAGES)
        frame = frame.f_back
    return False


def _is_within(module: str, packages: tuple[str, ...]) -> bool:
    return any(f"{module}.".startswith(f"{package}.") for package in packages)
