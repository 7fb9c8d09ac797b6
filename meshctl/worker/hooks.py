"""What meshctl adds to torch and torchft in a worker, as the script imports them."""

import functools
import importlib.util
import logging
import os
import socket
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from meshctl.worker import own_address, reports

_stores: list[object] = []


def when_imported(name: str, action: Callable[[], None]) -> None:
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """A finder. It does without importlib.abc, whose import costs every start 8 ms."""

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action, self._searching = name, action, False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self._name or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_then_act(module: ModuleType) -> None:
                execute(module)
                sys.meta_path.remove(self)
                self._action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec


def serve_store(listener: socket.socket) -> None:
    """Serve a replica group's TCPStore on a socket where early clients are already waiting."""
    from torch.distributed import TCPStore  # type: ignore[attr-defined]

    port = listener.getsockname()[1]
    _stores[:] = [
        TCPStore(
            os.environ["MASTER_ADDR"],
            port,
            is_master=True,
            wait_for_workers=False,
            master_listen_fd=listener.detach(),
        )
    ]


class _Commits(logging.Handler):
    def emit(self, record: Any) -> None:
        reports.step(record.step + 1 if record.commit_result else None, record.quorum_id)


def attend_torchft() -> None:
    """Report commits, and have torchft advertise the address that was checked."""
    import torchft
    from torchft.checkpointing.http_transport import HTTPTransport

    commits = logging.getLogger("torchft_commits")
    if not commits.isEnabledFor(logging.INFO):
        commits.setLevel(logging.INFO)
        commits.propagate = False  # the script did not ask for an empty line at every step
    commits.addHandler(_Commits())
    # torchft warns of this at every change of quorum, when torch has no NCCL to record.
    manager_log = logging.getLogger("torchft.manager")
    manager_log.addFilter(lambda record: "NCCL flight recorder" not in record.getMessage())

    # torchft advertises gethostname(), which peers may resolve wrongly or not at all.
    name, host = socket.gethostname(), own_address()
    construct = torchft.Manager.__init__
    construct.__defaults__ = tuple(
        host if isinstance(value, str) and value == name else value
        for value in construct.__defaults__
    )
    address = HTTPTransport.address

    @functools.wraps(address)
    def checked_address(transport: Any) -> str:
        return str(address(transport)).replace(f"//{name}:", f"//{host}:", 1)

    HTTPTransport.address = checked_address
