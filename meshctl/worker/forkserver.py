"""A process that has imported torch, and forks workers that start with it loaded.

It only imports. After any torch operation or CUDA call here, its children could hang.

Usage: python -m meshctl.worker.forkserver FD MODULE,... LATER_MODULE,... [PADDING]
"""

import gc
import importlib
import json
import logging
import os
import select
import socket
import sys
import time
from collections.abc import Callable
from typing import Any

from meshctl import entry, process_log, system, variables
from meshctl.worker import (
    MAX_FORK_REQUEST,
    fork_protocol,
    frozen,
    set_up_fork,
    shim,
    title,
    with_boot_folder,
)
from meshctl.worker.compat import (  # noqa: F401 (saves each worker the import)
    launcher,
    optimizers,
    survivors,
    torch,
    torchft,
    waits,
)
from meshctl.worker.preload import Stamp, origins
from meshctl.worker.preload.template import Template

# Importing torch._dynamo sets this, after which a script's own `setdefault` would do nothing.
_COMPILE_CACHE = "TORCHINDUCTOR_CACHE_DIR"
_IDLE_SECONDS = 20  # without a request, before the imports that only a restart gains from

# Not from getLogger: a logger outside the hierarchy is one that no worker's script can come upon.
log = logging.Logger("meshctl.worker.forkserver")
_stamps: dict[str, Stamp] = {}  # of the files of the packages that the server has imported


def _start_log() -> logging.Handler:
    """Like `process_log.start`, but with no thread, which a process that forks should not have.

    Writing directly holds up no fork: stderr is a pipe, with room for all that is logged here.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(process_log.formatter())
    log.addHandler(handler)
    return handler


def _preload(modules: str) -> None:
    has_cache = _COMPILE_CACHE in os.environ
    for name in filter(None, modules.split(",")):
        started = time.monotonic()
        # A script that needs the module will meet the same error, and report it.
        with process_log.tolerate(log, f"preload {name}", Exception):
            importlib.import_module(name)
            log.info("preloaded %s in %.2fs", name, time.monotonic() - started)
    if not has_cache:
        os.environ.pop(_COMPILE_CACHE, None)
    # An installer replaces all of a package's files, so that one of them tells.
    _stamps.update(origins.stamps_of(n for n in list(sys.modules) if "." not in n) | _stamps)
    _prepare_to_fork()


def _prepare_to_fork() -> None:
    sys.stdout.flush()  # or each worker would print what the imports left in the buffer
    gc.freeze()  # or each worker's first collection would copy every page


def _serve(
    agent: socket.socket, later_modules: str, outdated_by: Callable[[], str | None]
) -> tuple[dict[str, Any], list[int]]:
    """Fork for each request. Returns only in a new worker, with its request and descriptors."""
    while True:
        if later_modules and _stays_idle(agent):
            _preload(later_modules)
            later_modules = ""
        message, fds, _, _ = socket.recv_fds(agent, MAX_FORK_REQUEST, fork_protocol.MAX_DESCRIPTORS)
        if not message:
            log.info("stopping, as the agent has closed its socket")
            os._exit(0)
        if file := origins.first_changed(_stamps) or outdated_by():
            log.info("stopping, as %s has changed", file)
            os._exit(0)
        if _fork_orphan():
            os.setsid()
            agent.send(str(os.getpid()).encode())
            agent.close()
            return json.loads(message), fds
        for fd in fds:
            os.close(fd)


def _stays_idle(agent: socket.socket) -> bool:
    readable, _, _ = select.select([agent], [], [], _IDLE_SECONDS)
    return not readable


def _fork_orphan() -> bool:
    """Fork twice, so that the agent adopts the new process and can wait for it. True in that one.

    If a fork fails the server ends, which tells the agent to start the worker cold.
    """
    intermediate = _fork_or_exit()
    if intermediate == 0:
        if _fork_or_exit() == 0:
            return True
        os._exit(0)
    _, status = os.waitpid(intermediate, 0)
    if status != 0:
        log.error("stopping, as no worker could be forked")
        os._exit(1)
    return False


def _fork_or_exit() -> int:
    with process_log.tolerate(log, "fork", OSError, level=logging.ERROR):
        return os.fork()
    os._exit(1)


def _take_place(request: dict[str, Any], output: int) -> None:
    set_up_fork(output, request["cwd"], request["env"])
    os.environ.update(with_boot_folder(os.environ))


def _become_template(
    request: dict[str, Any], fds: list[int], later_modules: str
) -> tuple[Template, socket.socket]:
    output, agent = fds[0], socket.socket(fileno=fds[1])
    agent.set_inheritable(False)
    title.set_name("meshctl-preload")
    _preload(",".join(name for name in later_modules.split(",") if name not in sys.modules))
    template, started = Template(request["record"], dict(os.environ), log), time.monotonic()
    _take_place(request, output)
    system.ignore_user_signals()
    if variables.SNAPSHOT in os.environ:
        frozen.import_from_the_copy()
    if not template.preload(request["unknown"], lambda: agent.send(fork_protocol.IMPORTED)):
        os._exit(1)
    _prepare_to_fork()
    log.info("template %d is ready after %.2fs", os.getpid(), time.monotonic() - started)
    agent.send(fork_protocol.READY + json.dumps(sorted(template.reads)).encode())
    return template, agent


def _set_up_worker(request: dict[str, Any], fds: list[int], template: Template | None) -> None:
    output, *listeners = fds
    _take_place(request, output)
    if listeners:
        os.environ[variables.LISTENER] = str(listeners[0])
    if "recorded" in request and not origins.first_changed(request["recorded"]):
        del os.environ[variables.WARM]  # to find again that nothing can be preloaded takes 0.1 s
    if template:
        template.become_worker(request["args"])
    elif variables.SNAPSHOT in os.environ:
        frozen.import_from_the_copy()
    # Python's own generator reseeds itself in a forked child. torch's and numpy's do not.
    torch.reseed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def main(arguments: fork_protocol.ForkServerArgs) -> None:
    system.die_with_parent()
    system.ignore_user_signals()
    title.set_name("meshctl-forks")
    title.set_command([word for word in sys.orig_argv if word != arguments.padding])
    handler, started = _start_log(), time.monotonic()
    log.info("starting as pid %d on %s", os.getpid(), socket.gethostname())
    agent = socket.socket(fileno=arguments.socket_fd)
    _preload(arguments.modules)
    log.info("ready after %.2fs", time.monotonic() - started)
    agent.send(fork_protocol.READY)
    request, fds = _serve(agent, arguments.later_modules, lambda: None)
    template = None
    if "record" in request:
        template, agent = _become_template(request, fds, arguments.later_modules)
        request, fds = _serve(agent, "", template.outdated_by)

    # From here on, this is a worker.
    log.removeHandler(handler)
    del handler  # logging forgets a handler that nothing refers to
    _set_up_worker(request, fds, template)
    shim.run(request["args"], template.main if template else None)


if __name__ == "__main__":
    main(entry.parse(fork_protocol.ForkServerArgs, sys.argv[1:]))
