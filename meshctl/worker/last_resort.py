"""Giving the agent a stack where no thread can: under a held GIL, or in a data loader's process.

The agent finds the file among this process's descriptors, and sends the signal.
"""

import contextlib
import faulthandler
import os
import signal

FILE_NAME = "meshctl-stack"
SIGNAL = signal.SIGURG  # which a process without a handler ignores

_WITHDRAWN = -1  # in place of a descriptor, so that no offer is made again

_descriptor: int | None = None


def offer() -> None:
    """Safe to repeat. Forks inherit the offer."""
    global _descriptor
    if _descriptor is None:
        with contextlib.suppress(OSError):
            _descriptor = _file_without_a_name()
            # Other threads run on meanwhile, so that reading their frames could crash.
            faulthandler.register(SIGNAL, _descriptor, all_threads=False)


def withdraw() -> None:
    """The script has a use of its own for the signal."""
    global _descriptor
    if _descriptor is not None and _descriptor != _WITHDRAWN:
        faulthandler.unregister(SIGNAL)
        os.close(_descriptor)
    _descriptor = _WITHDRAWN


def _file_without_a_name() -> int:
    """Not memfd_create, which conda's builds of Python lack."""
    path = f"/dev/shm/{FILE_NAME}-{os.urandom(8).hex()}"
    descriptor = os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY | os.O_APPEND, 0o600)
    os.unlink(path)  # noqa: PTH108
    return descriptor
