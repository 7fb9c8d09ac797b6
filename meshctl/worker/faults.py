"""The faults that `meshctl inject` can ask a worker to bring on itself."""

import gc
import signal
import sys
import time

from meshctl.worker import reports


def accept() -> None:
    for name, handler in {"hang": _hang, "gil": _hold_gil, "abort": _abort}.items():
        signal.signal(reports.FAULT_SIGNALS[name], handler)


def _hang(*_: object) -> None:
    while True:
        time.sleep(3600)


def _hold_gil(*_: object) -> None:
    import ctypes

    while True:
        ctypes.PyDLL(None).pause()


def _abort(*_: object) -> None:
    """Abort the communicator: torchft's if there is one, else torch.distributed's."""
    kind = getattr(sys.modules.get("torchft"), "Manager", None)
    managers = [found for found in gc.get_objects() if kind and issubclass(type(found), kind)]
    for manager in managers:
        manager._pg.abort()
    dist = sys.modules.get("torch.distributed")
    if not managers and dist and dist.is_initialized():
        dist.distributed_c10d._abort_process_group()
