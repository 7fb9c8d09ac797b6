"""Acting on torch and torchft at the moment a script imports them, if it ever does."""

import importlib.util
import socket
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType


def serve_store_on_import(listener: socket.socket) -> None:
    """Serve a replica group's TCPStore on `listener`, once torch is imported."""

    def serve() -> None:
        from meshctl.worker.compat import torch

        torch.serve_store(listener)

    when_imported("torch", serve)


def patch_rendezvous_on_import() -> None:
    name = "torch.distributed.rendezvous"

    def patch() -> None:
        from meshctl.worker.compat import torch

        torch.patch_rendezvous(sys.modules[name])

    when_imported(name, patch)


def patch_launcher_on_import() -> None:
    name = "torch.distributed.launcher.api"

    def patch() -> None:
        from meshctl.worker.compat import launcher

        launcher.patch(sys.modules[name])

    when_imported(name, patch)


def patch_torchft_on_import() -> None:
    def patch() -> None:
        from meshctl.worker.compat import survivors, torchft

        torchft.patch_worker()
        survivors.patch()

    when_imported("torchft", patch)


def when_imported(name: str, action: Callable[[], None]) -> None:
    """Call `action` as soon as the module has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AfterImport(name, action))


class _AfterImport:
    """A finder that lets the others find a module, and adds an action to the end of its loading.

    It does not derive from importlib.abc, whose import would cost every start 8 ms.
    """

    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._searching = False  # the search below asks every finder, this one included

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
                # One loader can serve many modules, as a zip file's does.
                if module.__name__ == name and self in sys.meta_path:
                    sys.meta_path.remove(self)
                    self._action()

            spec.loader.exec_module = execute_then_act  # type: ignore[method-assign]
        return spec
