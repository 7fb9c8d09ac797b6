"""Running a snapshot's code, while the working folder stays the user's."""

import json
import os
import sys
from importlib import machinery
from pathlib import Path
from typing import Any

from meshctl import variables


def _folders() -> tuple[Path, Path]:
    root, copy = json.loads(os.environ[variables.SNAPSHOT])
    return Path(root), Path(copy)


def _in_the_copy(path: str, root: Path, copy: Path) -> str | None:
    """None for what was not frozen, to which the copy has only a link."""
    real = Path(os.path.realpath(path))
    if not real.is_relative_to(root) or real.is_relative_to(copy):
        return None
    twin = copy / real.relative_to(root)
    return str(twin) if twin.exists() and twin.resolve().is_relative_to(copy) else None


def restart_from_the_copy() -> None:
    """If a wrapper has started the user's own file."""
    script = sys.argv[0]
    if script and not script.startswith("-") and (twin := _in_the_copy(script, *_folders())):
        flags = sys.orig_argv[1 : -len(sys.argv)]
        os.execv(sys.executable, [sys.executable, *flags, twin, *sys.argv[1:]])


def import_from_the_copy() -> None:
    """However the user's folder gets onto the path: by `-m`, PYTHONPATH or an editable install."""
    folders = _folders()  # the variable may be gone by the time of an import
    in_a_folder = machinery.FileFinder.path_hook(
        (machinery.ExtensionFileLoader, machinery.EXTENSION_SUFFIXES),
        (machinery.SourceFileLoader, machinery.SOURCE_SUFFIXES),
        (machinery.SourcelessFileLoader, machinery.BYTECODE_SUFFIXES),
    )

    def finder_for(folder: str) -> Any:
        if twin := _in_the_copy(folder, *folders):
            return in_a_folder(twin)
        raise ImportError

    sys.path_hooks.insert(0, finder_for)
    sys.path_importer_cache.clear()
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools finds those by a table, not by the path
            table = getattr(module, "MAPPING", {})
            table |= {name: _in_the_copy(path, *folders) or path for name, path in table.items()}
