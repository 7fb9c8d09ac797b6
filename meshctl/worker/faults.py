"""The faults that `meshctl inject` can ask a worker to bring on itself."""

import signal
import sys

from meshctl.worker import reports


def install_handlers() -> None:
    for name, handler in {"hang": _hang, "gil": _hold_gil, "abort": _abort}.items():
        signal.signal(reports.FAULT_SIGNALS[name], handler)


def _hang(*_: object) -> None:
    while True:
        signal.pause()


def _hold_gil(*_: object) -> None:
    import ctypes

    while True:
        ctypes.PyDLL(None).pause()  # libc's; a call through PyDLL keeps the GIL


def _abort(*_: object) -> None:
    """Abort the communicator: torchft's if there is one, else torch.distributed's."""
    from meshctl.worker.compat import torch, torchft

    if "torchft" in sys.modules and torchft.abort_communicators():
        return
    if not torch.abort_process_groups():
        reports.warn("`meshctl inject abort` had no effect: the worker has no communicator yet")
