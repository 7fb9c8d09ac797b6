"""Making a Python process below a worker visible to its agent."""

import contextlib
import faulthandler
import functools
import os
import signal
import sys
import threading
from pathlib import PurePath
from typing import Any

from meshctl import variables
from meshctl.worker import STDERR, faults, hooks, last_resort, leaving, place, reports, steps

_is_attached = False


def at_interpreter_start() -> None:
    if variables.SNAPSHOT in os.environ:
        from meshctl.worker import frozen

        frozen.restart_from_the_copy()
        frozen.import_from_the_copy()
    if variables.REPORT in os.environ:
        last_resort.offer()
    if not place.own():
        return
    attach()
    is_deepspeed = PurePath(sys.argv[0]).name in ("deepspeed", "ds")
    if is_deepspeed or "deepspeed.launcher.runner" in sys.orig_argv[:4]:
        from meshctl.worker.compat import launcher

        launcher.refuse_unless_alone("deepspeed", sys.argv[1:])


def attach() -> None:
    """Safe to repeat."""
    global _is_attached
    if _is_attached:
        return
    _is_attached = True
    os.environ.setdefault(variables.SCRIPT, str(os.getpid()))
    with contextlib.suppress(OSError):  # a daemon may have closed stderr
        faulthandler.enable(STDERR)
        faulthandler.register(reports.STACKS_SIGNAL, STDERR)
    last_resort.offer()
    if threading.current_thread() is threading.main_thread():
        faults.install_handlers()
    _watch_signal_handlers()
    if not _is_multiprocessing_helper():
        reports.script("python")
        hooks.when_imported("torch", _saw_torch)
    if place.own():
        hooks.patch_rendezvous_on_import()
        hooks.patch_launcher_on_import()
    hooks.patch_torchft_on_import()
    if variables.ON_TRIAL in os.environ:
        hooks.when_imported("torchft", _check_shapes)
    leaving.watch()


def _watch_signal_handlers() -> None:
    """A child that handles SIGTERM means to save. A data loader does so in C++, and just ends."""
    original = signal.signal

    @functools.wraps(original)
    def set_handler(signalnum: Any, handler: Any) -> Any:
        if signalnum == signal.SIGTERM and callable(handler):
            reports.send("handler", os.getpid())
        elif signalnum == last_resort.SIGNAL:
            last_resort.withdraw()
        return original(signalnum, handler)

    signal.signal = set_handler


def _saw_torch() -> None:
    reports.send("torch")
    reports.script("torch")
    if variables.PATIENCE in os.environ:  # which only workers have
        from meshctl.worker.compat import optimizers, waits

        optimizers.count_steps()
        if variables.TIME_WAITS in os.environ:
            steps.at_second_step.append(waits.time_waits)


def _check_shapes() -> None:
    from meshctl.worker.compat import shapes

    shapes.patch()


def _is_multiprocessing_helper() -> bool:
    """Such as a data loader's, which must live on while its script saves."""
    return sys.argv[:1] == ["-c"] and any("multiprocessing" in word for word in sys.orig_argv)
