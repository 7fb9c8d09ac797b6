"""Recording which libraries a worker imports, for as long as they could be imported ahead."""

import contextlib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any

from meshctl.worker import reports, steps
from meshctl.worker.preload import MAX_IMPORTS, Import, Record, Stamp, origins
from meshctl.worker.preload.surroundings import Surroundings

# The interpreter looks `_find_and_load` up there for each module that it has yet to import.
_MACHINERY: Any = importlib._bootstrap


def start(args: list[str]) -> None:
    """The agent gets the record at the second step, when the start has no more use for the CPU."""
    if hasattr(_MACHINERY, "_find_and_load"):
        steps.at_second_step.append(_Recorder(args).finish)


def watch_variables(hear: Callable[[str], None]) -> Callable[[], None]:
    """Call `hear` before a variable is changed or removed. Returns what ends that."""
    put, unset, pid = os.putenv, os.unsetenv, os.getpid()
    is_on = True

    def tell(name: Any, value: str | None) -> None:
        if is_on and os.getpid() == pid and os.environ.get(os.fsdecode(name)) != value:
            hear(os.fsdecode(name))

    def putenv(name: Any, value: Any, /) -> None:
        tell(name, os.fsdecode(value))
        put(name, value)

    def unsetenv(name: Any, /) -> None:
        tell(name, None)
        unset(name)

    def end() -> None:
        nonlocal is_on
        is_on = False

    os.putenv, os.unsetenv = putenv, unsetenv
    return end


class _Recorder:
    def __init__(self, args: list[str]) -> None:
        self._record = Record(args=args, imports=[], files={}, sets=[])
        self._owners, self._pid = origins.Owners(args), os.getpid()
        self._files: dict[str, Stamp] = {}
        self._waiting: list[Import] = []  # Python's own; recorded only if a library follows
        self._changed: set[str] = set()  # by the script, as against by an import
        self._sets: set[str] = set()
        self._path, self._path_before = set(sys.path), list(sys.path)
        self._is_in_a_library = False
        self._ending = ""
        self._stop_watching = watch_variables(self._hear_variable)
        self._surroundings: Surroundings | None = Surroundings(self._owners)
        self._original = original = _MACHINERY._find_and_load

        def find_and_load(name: str, *more: Any) -> Any:
            with self._importing(name):
                return original(name, *more)

        # Warnings and tracebacks leave out the frames of that file.
        machinery = original.__code__.co_filename
        find_and_load.__code__ = find_and_load.__code__.replace(co_filename=machinery)
        self._hook = _MACHINERY._find_and_load = find_and_load

    def finish(self) -> None:
        self._end("")
        self._stop_watching()
        if os.getpid() == self._pid:
            if not self._record["imports"]:  # a change to any of them may bring the first
                with self._never_failing():
                    self._note_users_files()
                self._record["files"] = self._files
            self._record["sets"] = sorted(self._sets)
            reports.send("imports", self._record, self._ending)

    def _hear_variable(self, name: str) -> None:
        self._sets.add(name)
        if not self._is_in_a_library:
            self._changed.add(name)

    def _end(self, reason: str) -> None:
        if self._surroundings:
            self._surroundings, self._ending = None, reason
            _MACHINERY._find_and_load = self._original

    @contextlib.contextmanager
    def _never_failing(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._end(f"recording failed with {error!r}")

    def _importing(self, name: str) -> "_Around":
        """Nothing is recorded of what a library's import imports in its turn."""
        is_main = threading.current_thread() is threading.main_thread()
        if is_main and self._surroundings and name not in sys.modules:
            _MACHINERY._find_and_load = self._original
            with self._never_failing():
                owner = self._owners.of(name)
                if owner == "library":
                    self._check(name)
                if owner in ("python", "library"):
                    self._is_in_a_library = True
                    return _Around(lambda error: self._after_library(name, owner, error))
                self._resume()
        return _Around(lambda _: None)

    def _resume(self) -> None:
        if self._surroundings:
            _MACHINERY._find_and_load = self._hook

    def _check(self, name: str) -> None:
        assert self._surroundings
        if change := self._surroundings.change(name):
            self._end(f"{change} was changed before {name} was imported")
        elif len(self._record["imports"]) + len(self._waiting) >= MAX_IMPORTS:
            self._end(f"it made over {MAX_IMPORTS} imports")
        else:
            self._note_users_files()
            self._path_before = list(sys.path)

    def _after_library(self, name: str, owner: origins.Owner, error: BaseException | None) -> None:
        self._is_in_a_library = False
        if error and owner == "library" and getattr(error, "name", None) != name:
            self._end(f"the import of {name} failed")
        if not self._surroundings:
            return
        with self._never_failing():
            if not error:
                self._waiting.append(Import(module=name, changed=sorted(self._changed), folders=[]))
            if owner == "python":
                self._surroundings.note_new_modules()
            else:
                self._commit()
                self._surroundings.note()
        self._resume()

    def _commit(self) -> None:
        self._path |= set(sys.path) - set(self._path_before)  # the library's own additions
        folders = [str(folder) for folder in self._path_before if folder not in self._path]
        for each in self._waiting:
            each["folders"] = folders
        self._record["imports"] += self._waiting
        self._record["files"] = dict(self._files)
        self._waiting = []

    def _note_users_files(self) -> None:
        """Those too that are half run, since they are what imports."""
        theirs = [name for name in list(sys.modules) if self._owners.of(name) == "user"]
        script = origins.globals_of(sys.modules.get("__main__")).get("__file__")
        stamps = origins.stamps_of(theirs) | ({script: origins.stamp(script)} if script else {})
        self._files = stamps | self._files


class _Around:
    """Unlike a generator's, this context adds no frame to the traceback of an error within."""

    def __init__(self, after: Callable[[BaseException | None], None]) -> None:
        self._after = after

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._after(error)
