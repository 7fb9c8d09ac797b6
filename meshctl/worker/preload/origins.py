"""Where modules come from: whose they are, and whether their files are as they were."""

import contextlib
import functools
import importlib.util
import json
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

from meshctl.worker.preload import Stamp

_PACKAGE_FOLDERS = ("site-packages", "dist-packages")
_ABSENT = (0, -1)

Owner = Literal["python", "library", "user", "meshctl", "nobody"]


def package_of(module: str) -> str:
    return module.partition(".")[0]


def globals_of(module: object) -> dict[str, Any]:
    """Without waking a lazy module. Anything at all may stand in sys.modules."""
    if issubclass(type(module), ModuleType):
        return object.__getattribute__(module, "__dict__")  # type: ignore[no-any-return]
    return {}


class Owners:
    """Tells libraries from the user's code, for the script that `python ARGS` runs."""

    def __init__(self, args: list[str]) -> None:
        self._known: dict[str, Owner] = {"__main__": "user", "meshctl": "meshctl"}
        self._projects = [Path.cwd(), Path.cwd() / "src"]
        if args[0] == "-m":
            self._known.setdefault(package_of(args[1]), "user")

    def of(self, module: str) -> Owner:
        package = package_of(module)
        if package not in self._known:
            if (owner := self._find(package)) == "nobody":
                return owner  # for now: sys.path may grow
            self._known[package] = owner
        return self._known[package]

    def _find(self, package: str) -> Owner:
        if package in sys.modules:
            spec = globals_of(sys.modules[package]).get("__spec__")
        else:
            spec = importlib.util.find_spec(package)
        if spec is None:
            return "nobody"
        places = list(spec.submodule_search_locations or ())
        if not places and spec.has_location:  # a single file, and not a built-in module
            places = [spec.origin]
        folders = {Path(place).parent for place in places}
        if folders and all(folder.name in _PACKAGE_FOLDERS for folder in folders):
            has_source = any((each / package / "__init__.py").exists() for each in self._projects)
            is_own = has_source or any(package in _installed_by_hand(each) for each in folders)
            return "user" if is_own else "library"
        python = Path(os.__file__).parent
        return "python" if all(folder.is_relative_to(python) for folder in folders) else "user"


@functools.cache
def _installed_by_hand(folder: Path) -> set[str]:
    """The packages there that came from a folder, a file or a repository, and not from an index."""
    packages = set()
    for note in folder.glob("*.dist-info/direct_url.json"):
        with contextlib.suppress(OSError, ValueError):
            source = json.loads(note.read_text())
            is_own = "vcs_info" in source or source.get("url", "").startswith("file:")
            installer = note.with_name("INSTALLER")
            # conda's packages carry the note of the machine that built them.
            if is_own and not (installer.exists() and installer.read_text().strip() == "conda"):
                for line in note.with_name("RECORD").read_text().splitlines():
                    packages.add(package_of(line.partition("/")[0]))
    return packages


def stamp(path: str) -> Stamp:
    try:
        found = os.stat(path)  # noqa: PTH116 (thousands of them, at each fork)
    except OSError:
        return _ABSENT
    return found.st_mtime_ns, found.st_size


def stamps_of(modules: Iterable[str]) -> dict[str, Stamp]:
    """Of those modules' files. Ours are left out, as a live run outlasts an upgrade of meshctl."""
    theirs = (name for name in modules if package_of(name) not in ("meshctl", "__main__"))
    files = (globals_of(sys.modules.get(name)).get("__file__") for name in theirs)
    return {file: stamp(file) for file in files if isinstance(file, str)}


def stamps_of_package_folders() -> dict[str, Stamp]:
    """They change with each installation, and a library may have noted which others there are."""
    return {path: stamp(path) for path in sys.path if Path(path).name in _PACKAGE_FOLDERS}


def first_changed(stamps: Mapping[str, Stamp]) -> str | None:
    return next((path for path, old in stamps.items() if stamp(path) != tuple(old)), None)
