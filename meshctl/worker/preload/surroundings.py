"""What a script may change before an import, so that to import ahead of it is not the same."""

import contextlib
import operator
import os
import random
import sys
import warnings
from typing import Any

from meshctl.worker.preload.origins import Owners, globals_of, package_of

_SMALL = 64  # items in a dict or a list that may be a library's configuration
_TORCH_GETTERS = (
    "get_default_dtype",
    "get_num_threads",
    "is_grad_enabled",
    "_get_deterministic_algorithms",
    "_get_cudnn_benchmark",
    "_get_cudnn_deterministic",
    "_get_cudnn_enabled",
)


class Surroundings:
    """The globals of all modules but the user's, and the process's settings, as last noted."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._entries: dict[str, object] = {}
        self._globals: dict[str, tuple[dict[str, Any], list[object]]] = {}
        self._containers: dict[str, tuple[Any, list[object]]] = {}
        self._settings: dict[str, object] = {}
        self.note()

    def note(self) -> None:
        self._entries, self._globals, self._containers = {}, {}, {}
        self.note_new_modules()
        self._settings = _settings()

    def note_new_modules(self) -> None:
        for name in sys.modules.keys() - self._entries.keys():
            self._entries[name] = module = sys.modules.get(name)
            if self._owners.of(name) in ("python", "library"):
                found = globals_of(module)
                self._globals[name] = found, list(found.values())
                if self._owners.of(name) == "library" and package_of(name) != "torch":
                    self._note_containers(name, found)

    def _note_containers(self, module: str, found: dict[str, Any]) -> None:
        for key, value in list(found.items()):
            if type(value) in (dict, list) and len(value) <= _SMALL and str(key)[:1] != "_":
                self._containers[f"{module}.{key}"] = value, _items_of(value)

    def change(self, next_import: str) -> str | None:
        """What has been changed since."""
        for name, value in _settings().items():
            if value != self._settings.get(name):
                return name
        if _has_logger(package := package_of(next_import)) and package not in self._entries:
            return f"the logger {package}"
        for name, module in sys.modules.copy().items():
            is_stub = name not in self._entries and not globals_of(module).get("__spec__")
            if is_stub or (name in self._globals and module is not self._entries[name]):
                return f"sys.modules[{name!r}]"
        for name, (found, values) in self._globals.items():
            for (key, new), old in zip(list(found.items()), values, strict=False):
                # Libraries fill their own private globals as they are used.
                if new is not old and (callable(old) or not str(key).startswith("_")):
                    return f"{name}.{key}"
        for name, (container, before) in self._containers.items():
            now = _items_of(container)
            if len(now) != len(before) or any(map(operator.is_not, now, before)):
                return name
        return None


def _settings() -> dict[str, object]:
    root = getattr(sys.modules.get("logging"), "root", None)
    is_configured = root and (root.handlers or root.level != sys.modules["logging"].WARNING)
    return {
        "the working folder": os.getcwd(),  # noqa: PTH109
        "sys.meta_path": list(sys.meta_path),
        "the root logger": (root.level, list(root.handlers)) if root and is_configured else None,
        "the state of Python's random numbers": random.getstate(),
        "a setting of torch": torch_settings(),
        # A library's own filters would come before such a one, and not after.
        "a filter that makes warnings errors": [f for f in warnings.filters if f[0] == "error"],
    }


def torch_settings() -> list[object]:
    """None of these calls starts a thread, or CUDA."""
    native = globals_of(sys.modules.get("torch._C"))
    found = [native[name]() for name in _TORCH_GETTERS if name in native]
    for name in ("_get_float32_matmul_precision", "_get_cudnn_allow_tf32"):
        with contextlib.suppress(KeyError, RuntimeError):  # if the newer switches were used too
            found.append(native[name]())
    return found


def _items_of(container: Any) -> list[object]:
    return [*container, *container.values()] if type(container) is dict else list(container)


def _has_logger(package: str) -> bool:
    """One that has been given settings, which the package's import might override."""
    root = getattr(sys.modules.get("logging"), "root", None)
    loggers = root.manager.loggerDict.copy() if root else {}
    return any(
        package_of(name) == package and (getattr(each, "level", 0) or getattr(each, "handlers", ()))
        for name, each in loggers.items()
    )
