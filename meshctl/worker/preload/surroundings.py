"""What a script may change before an import, so that to import ahead of it is not the same."""

import os
import sys
from typing import Any

from meshctl.worker.preload.origins import Owners, globals_of, package_of


class Surroundings:
    """The globals of all modules but the user's, and the process's settings, as last noted."""

    def __init__(self, owners: Owners) -> None:
        self._owners = owners
        self._entries: dict[str, object] = {}
        self._globals: dict[str, tuple[dict[str, Any], list[object]]] = {}
        self._settings: dict[str, object] = {}
        self.note()

    def note(self) -> None:
        self._entries, self._globals = {}, {}
        self.note_new_modules()
        self._settings = _settings()

    def note_new_modules(self) -> None:
        for name in sys.modules.keys() - self._entries.keys():
            self._entries[name] = module = sys.modules.get(name)
            if self._owners.of(name) in ("python", "library"):
                found = globals_of(module)
                self._globals[name] = found, list(found.values())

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
        return None


def _settings() -> dict[str, object]:
    root = getattr(sys.modules.get("logging"), "root", None)
    is_configured = root and (root.handlers or root.level != sys.modules["logging"].WARNING)
    default_dtype = globals_of(sys.modules.get("torch")).get("get_default_dtype")
    return {
        "the working folder": os.getcwd(),  # noqa: PTH109
        "sys.meta_path": list(sys.meta_path),
        "the root logger": (root.level, list(root.handlers)) if root and is_configured else None,
        "torch's default dtype": default_dtype and default_dtype(),
    }


def _has_logger(package: str) -> bool:
    """One that has been given settings, which the package's import might override."""
    root = getattr(sys.modules.get("logging"), "root", None)
    loggers = root.manager.loggerDict.copy() if root else {}
    return any(
        package_of(name) == package and (getattr(each, "level", 0) or getattr(each, "handlers", ()))
        for name, each in loggers.items()
    )
