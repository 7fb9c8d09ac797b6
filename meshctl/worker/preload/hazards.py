"""Importing a library, and finding whether it did anything that a fork could not inherit."""

import builtins
import contextlib
import importlib
import importlib.machinery
import io
import os
import random
import signal
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import FrameType, FunctionType, ModuleType
from typing import Any

from meshctl import system
from meshctl.worker.preload import Stamp, origins, reads, surroundings

_FORK_SAFE_THREADS = ("jemalloc_bg_thd",)  # pyarrow's allocator does without it after a fork


class Unsafe(BaseException):
    """Why an import cannot be made ahead, worded to follow "it", as in "starts a thread".

    It is no Exception, so that no library's `except Exception` can swallow it.
    """


class Importer:
    """Raises Unsafe, or whatever the import does. The process is then of no more use."""

    def __init__(self, owners: origins.Owners) -> None:
        self._owners = owners
        self.written: set[str] = set()  # variables
        self.generators: list[random.Random] = []  # that libraries have seeded from entropy
        self.opened: dict[str, Stamp] = {}  # the files that they have read
        self._faults: list[str] = []
        self._asked_for_pid: set[str] = set()  # modules
        self._sees_forks = set(sys.stdlib_module_names)  # packages that may read the pid safely

    def load(self, module: str) -> set[str]:
        """Returns the variables that the outcome depends on."""
        before, known, read, written = _state(), set(sys.modules), set[str](), set[str]()
        with self._watching(), reads.traced(read, written):
            importlib.import_module(module)
        self._faults += _changes(before, _state())
        self._faults += _torch_generators(sys.modules.keys() - known)
        for asker in self._asked_for_pid:
            if origins.package_of(asker) not in self._sees_forks:
                self._faults.append(f"reads its process id, in {asker}")
        if self._faults:
            raise Unsafe(self._faults[0])
        files = origins.stamps_of(sys.modules.keys() - known)
        extensions = tuple(importlib.machinery.EXTENSION_SUFFIXES)
        if any(file.endswith(extensions) and "lib-dynload" not in file for file in files):
            read.update(reads.READ_BY_NATIVE_CODE)
        self.written |= written
        return read | written

    def find_spec(self, name: str, path: object = None, target: object = None) -> None:
        """As the first finder, it stops a library before that runs any of the user's code."""
        # A library may also just ask whether there is such a module.
        is_import = sys._getframe(2).f_code.co_name == "_find_and_load_unlocked"
        if is_import and self._owners.of(name) == "user":
            self._faults.append(f"imports {name}, which is the user's")
            raise Unsafe(self._faults[-1])

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        def note(fault: str, caller: FrameType) -> None:
            self._faults.append(f"{fault}, in {caller.f_globals.get('__name__')}")

        def asks_for_pid(caller: FrameType) -> None:
            self._asked_for_pid.add(caller.f_globals.get("__name__", ""))

        def prepares_for_forks(caller: FrameType, **_: object) -> None:
            self._sees_forks.add(origins.package_of(caller.f_globals.get("__name__", "")))

        def makes_folder(caller: FrameType, *_: object, **__: object) -> None:
            note("makes a temporary folder", caller)

        def seeded(_: FrameType, generator: Any, a: object = None, version: int = 2) -> None:
            if a is None:
                self.generators.append(generator)
            elif generator in self.generators:
                self.generators.remove(generator)

        def seeds_all(caller: FrameType, *_: object, **__: object) -> None:
            """To draw some is harmless, as long as the script has not seeded them yet."""
            note("seeds Python's random numbers", caller)

        def draws_entropy(system_random: FrameType, *_: object) -> None:
            """As numpy's generators do, of which we can seed anew only the global one."""
            caller = system_random.f_back or system_random
            package = origins.package_of(caller.f_globals.get("__name__", ""))
            if package not in (*sys.stdlib_module_names, "numpy"):
                note("seeds a random generator", caller)

        def opens(_: FrameType, file: Any = None, mode: str = "r", *__: Any, **___: Any) -> None:
            if isinstance(file, str | os.PathLike) and set(mode).isdisjoint("wax+"):
                path = os.path.abspath(os.fsdecode(file))  # noqa: PTH100
                if not path.startswith(("/proc/", "/sys/", "/dev/")):
                    self.opened[path] = origins.stamp(path)

        class Sys(ModuleType):
            def __getattribute__(self, name: str) -> Any:
                if name in ("argv", "orig_argv"):
                    note("reads sys.argv", sys._getframe(1))
                return super().__getattribute__(name)

        with (
            _spying(os, "getpid", asks_for_pid),
            _spying(os, "register_at_fork", prepares_for_forks),
            _spying(tempfile, "mkdtemp", makes_folder),
            _spying(random.Random, "seed", seeded),
            _spying(random, "seed", seeds_all),
            _spying(random, "_urandom", draws_entropy),
            _spying(builtins, "open", opens),
            _spying(io, "open", opens),
        ):
            sys.meta_path.insert(0, self)
            sys.__class__ = Sys
            try:
                yield
            finally:
                sys.__class__ = ModuleType
                sys.meta_path.remove(self)


@contextlib.contextmanager
def _spying(owner: object, name: str, before: Callable[..., None]) -> Iterator[None]:
    """`before` gets the caller's frame, and then the call's arguments."""
    original, is_on = getattr(owner, name), True

    def spy(*args: Any, **named: Any) -> Any:
        if is_on:  # a library may keep this function
            before(sys._getframe(1), *args, **named)
        return original(*args, **named)

    # Like a builtin, it must not turn into a method in a class that keeps it.
    placed = spy if isinstance(original, FunctionType) else staticmethod(spy)
    setattr(owner, name, placed)
    try:
        yield
    finally:
        is_on = False
        if getattr(owner, name) is placed:
            setattr(owner, name, original)


def _state() -> dict[str, object]:
    """Facts about this process, each under the fault of an import that changes it."""
    torch, numpy = sys.modules.get("torch"), sys.modules.get("numpy.random")
    state = {
        "initialises CUDA": bool(torch and torch.cuda.is_initialized()),
        "starts a thread": _threads(),
        "starts a process": set(system.children_of(os.getpid())),
        "keeps a file, a socket or a device open": _descriptors(),
        "handles a signal": [signal.getsignal(number) for number in signal.valid_signals()],
        "sets a timer": any(signal.getitimer(signal.ITIMER_REAL)),
        "changes the working folder": Path.cwd(),
    }
    if torch:
        state["changes torch's settings"] = surroundings.torch_settings()
        state["uses torch's random numbers"] = torch.default_generator.get_state().tolist()
    if numpy:
        state["uses numpy's random numbers"] = repr([*map(_listed, numpy.get_state())])
    return state


def _torch_generators(modules: Iterable[str]) -> list[str]:
    """A fault for each module that keeps one, as all workers would draw the same numbers."""
    kind = origins.globals_of(sys.modules.get("torch")).get("Generator")
    return [
        f"keeps a random generator, in {name}"
        for name in modules
        if origins.package_of(name) != "torch"
        if any(type(value) is kind for value in origins.globals_of(sys.modules[name]).values())
    ]


def _listed(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


def _changes(before: dict[str, object], after: dict[str, object]) -> list[str]:
    return [fault for fault, value in before.items() if after[fault] != value]


def _threads() -> tuple[int, set[str]]:
    """Those that a fork would lack. OpenBLAS ends its own at a fork, to start them anew later."""
    if len(os.listdir("/proc/self/task")) > 1:  # noqa: PTH208
        _fork_once()
    native = set()
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # it has ended
            if (task / "comm").read_text().strip() not in _FORK_SAFE_THREADS:
                native.add(task.name)
    return threading.active_count(), native


def _fork_once() -> None:
    if (pid := os.fork()) == 0:
        os._exit(0)
    os.waitpid(pid, 0)


def _descriptors() -> set[tuple[str, str]]:
    found = set()
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(OSError):  # the listing's own
            if (target := str(link.readlink())) not in ("/dev/urandom", "/dev/null"):
                found.add((link.name, target))
    return found
