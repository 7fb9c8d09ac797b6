"""Runs a script as `python` would, and tells the agent at once how it fails.

Usage: python -m meshctl.worker.shim (SCRIPT | -m MODULE | -c CODE) [ARG...]
"""

import builtins
import contextlib
import importlib.machinery
import io
import os
import pkgutil
import runpy
import socket
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import NamedTuple

from meshctl import entry, system, variables
from meshctl.worker import attach, exit_status, hooks, leaving, place, reports, title


class ShimArgs(NamedTuple):
    """The words are those that `python` takes, so no field can be added."""

    target: str  # a script, a folder, a zip file, "-m" or "-c"
    module_or_code: str = ""  # after "-m" or "-c"; otherwise this word is the script's own


def run(args: list[str], preloaded_for: ModuleType | None = None) -> None:
    """Run `python ARGS` in this process. A template gives the `__main__` that its imports saw."""
    _take_mark()
    title.show(args)
    is_store = place.own() and variables.LISTENER in os.environ
    if not is_store:  # a store needs no patches, and a restarted worker waits for its start
        attach.attach()
    # A supervisor of release 0.1.0 has the first worker serve the store.
    if not place.own() and (fd := os.environ.pop(variables.LISTENER, None)):
        listener = socket.socket(fileno=int(fd))
        listener.set_inheritable(False)
        hooks.serve_store_on_import(listener)
    pid = os.getpid()
    try:
        run_script = set_up_main(args, preloaded_for or ModuleType("__main__"))
        if not preloaded_for:
            _record_imports(args)
        run_script()
        leaving.status = 0
    except SystemExit as exit:
        leaving.status = exit_status(exit)
        raise
    except Exception as error:
        leaving.status = 1
        error.with_traceback(_without_our_frames(error.__traceback__))
        try:
            sys.excepthook(type(error), error, error.__traceback__)
        finally:  # the script's own hook may fail
            if os.getpid() == pid:  # and not a child that the script forked
                reports.error("".join(traceback.format_exception(error)))
        sys.exit(1)


def _take_mark() -> None:
    """The agent marks a warm worker too, but the script may have started a process by then."""
    _, _, token = os.environ.get(variables.REPORT, "").partition(":")
    with contextlib.suppress(ValueError):  # there is no agent
        system.mark(reports.mark_for(token))


def _record_imports(args: list[str]) -> None:
    if variables.WARM in os.environ and place.own():
        from meshctl.worker.preload import recorder

        recorder.start(args)


def set_up_main(args: list[str], main: ModuleType) -> Callable[[], object]:
    """Set `__main__`, `sys.argv` and `sys.path` as Python would. Returns what runs the script."""
    # runpy.run_path would put our own __main__ back before atexit handlers and threads end.
    sys.modules["__main__"] = main
    vars(main)["__builtins__"] = builtins
    sys.orig_argv = [sys.executable, *args]
    target, module_or_code = entry.parse(ShimArgs, args)
    # The function that the interpreter itself calls for -m.
    run_module = runpy._run_module_as_main  # type: ignore[attr-defined]
    if target == "-m":
        sys.argv = ["-m", *args[2:]]
        sys.path.insert(0, str(Path.cwd()))
        return lambda: run_module(module_or_code)
    if target == "-c":
        sys.argv = ["-c", *args[2:]]
        sys.path.insert(0, "")
        return lambda: exec(compile(module_or_code, "<string>", "exec"), vars(main))
    sys.argv = list(args)
    if pkgutil.get_importer(target):  # a folder or a zip file
        sys.path.insert(0, str(Path(target).absolute()))
        return lambda: run_module("__main__", alter_argv=False)
    script = Path(target).absolute()
    sys.path.insert(0, str(script.resolve().parent))
    main.__file__ = str(script)
    main.__loader__ = importlib.machinery.SourceFileLoader("__main__", str(script))
    return lambda: exec(_compiled(script), vars(main))


def _compiled(script: Path) -> CodeType:
    with io.open_code(str(script)) as source:  # which adds no frames to an error's traceback
        return compile(source.read(), script, "exec")


def _without_our_frames(trace: TracebackType | None) -> TracebackType | None:
    while trace and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return trace


if __name__ == "__main__":
    run(sys.argv[1:])
