"""A fork of the fork server that imports what a worker has recorded, and then forks workers."""

import functools
import importlib.machinery
import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType

from meshctl import entry, system, variables
from meshctl.worker import reports, shim, steps
from meshctl.worker.preload import Import, Record, hazards, matching, origins, recorder


class Template:
    """It is made with a worker's folder and variables. `inherited` are the fork server's."""

    def __init__(self, record: Record, inherited: Mapping[str, str], log: logging.Logger) -> None:
        self._record, self._inherited, self._log = record, inherited, log
        self._importer = hazards.Importer(origins.Owners(record["args"]))
        self.main = ModuleType("__main__")  # the script's, since a library may keep it
        self.reads: set[str] = set()
        self._written: dict[str, str | None] = {}
        self._stamps = dict(record["files"])
        self._packages: set[str] = set()
        self._users_folders: list[str] = []

    def preload(self, unknown: list[str], done: Callable[[], object]) -> bool:
        """Whether all was safe. Nothing may read a variable in `unknown`. `done` follows each."""
        for name in (variables.REPORT, variables.PLACE):  # or a library's child would report
            os.environ.pop(name, None)
        shim.set_up_main(self._record["args"], self.main)
        scripts_folder, known = sys.path[0], set(sys.modules)
        self._stamps |= origins.stamps_of_package_folders()
        for each in self._record["imports"]:
            before, began = set(sys.modules), time.monotonic()
            try:
                self._load(each, unknown)
            except BaseException as error:
                why = error if isinstance(error, hazards.Unsafe) else f"fails with {error!r}"
                self._log.warning("not preloading %s, or what follows: it %s", each["module"], why)
                return False
            if new := sys.modules.keys() - before:
                self._stamps |= origins.stamps_of(new) | self._importer.opened
                self._log.info("preloaded %s in %.2fs", each["module"], time.monotonic() - began)
            done()
        self._packages = {name for name in sys.modules.keys() - known if "." not in name}
        added = {folder for each in self._record["imports"] for folder in each["folders"]}
        self._users_folders = [scripts_folder, *added, *_python_path()]
        sys.path.remove(scripts_folder)
        self._written = {name: os.environ.get(name) for name in self._importer.written}
        os.environ.clear()
        os.environ.update(self._inherited)
        return True

    def _load(self, recorded: Import, unknown: list[str]) -> None:
        sys.path[:0] = recorded["folders"]
        read = self._importer.load(recorded["module"])
        for folder in recorded["folders"]:
            sys.path.remove(folder)
        if names := matching(recorded["changed"], read):
            raise hazards.Unsafe(
                f"uses {names[0]}, which the script sets; move that to trainer.env"
            )
        if names := matching(unknown, read):
            raise hazards.Unsafe(f"reads {names[0]}, which is not known ahead of a start")
        self.reads |= read

    def outdated_by(self) -> str | None:
        """A file that has changed, or that would now be imported in place of a library."""
        for folder in self._users_folders:
            for name in self._packages & _names_in(folder):
                importlib.invalidate_caches()
                spec = importlib.machinery.PathFinder.find_spec(name, [folder])
                loaded = origins.globals_of(sys.modules.get(name)).get("__file__")
                if spec and spec.origin and spec.origin != loaded:
                    return spec.origin
        return origins.first_changed(self._stamps)

    def become_worker(self, args: list[str]) -> None:
        """In a fork, once that has its own variables."""
        start_cold = functools.partial(_start_cold, args, Path.cwd(), dict(os.environ))
        for name, value in self._written.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value
        for generator in self._importer.generators:
            generator.seed()

        def guard(name: str) -> None:
            """The script departs from the record, perhaps before it imports the reader."""
            if name not in self._record["sets"] and matching([name], self.reads):
                stop_guarding()
                reports.send("imports_outdated", retry=True)
                start_cold(name)

        stop_guarding = recorder.watch_variables(guard)
        steps.at_second_step += [stop_guarding, lambda: reports.send("preloaded")]


def _start_cold(args: list[str], cwd: Path, env: dict[str, str], variable: str) -> None:
    cause = f"the script changes {variable}, which a preloaded library has read"
    if threading.active_count() > 1 or system.children_of(os.getpid()):  # it is well under way
        reports.warn(f"{cause}, so the library may miss that. Fix: set it in trainer.env")
        return
    reports.warn(f"{cause}, so it starts over cold")
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.flush()
    os.chdir(cwd)
    os.execve(sys.executable, entry.command("meshctl.worker.shim", args, sys.executable), env)


def _python_path() -> list[str]:
    return list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))


def _names_in(folder: str) -> set[str]:
    try:
        return {origins.package_of(path.name) for path in Path(folder).iterdir()}
    except OSError:
        return set()
