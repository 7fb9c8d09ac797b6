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
from meshctl.worker.compat import launcher, torch, torchft  # noqa: F401 (saves each worker the import)

_IDLE_SECONDS = 20  # without a request, before the imports that only a restart gains from

# Not from getLogger: a logger outside the hierarchy is one that no worker's script can come upon.
log = logging.Logger("meshctl.worker.forkserver")


def _start_log() -> logging.Handler:
    """Like `process_log.start`, but with no thread, which a process that forks should not have.

    Writing directly holds up no fork: stderr is a pipe, with room for all that is logged here.
    """
    handler = logging.StreamHandler()
    handler.setFormatter(process_log.formatter())
    log.addHandler(handler)
    return handler


def _preload(modules: str) -> None:
    for name in filter(None, modules.split(",")):
        started = time.monotonic()
        # A script that needs the module will meet the same error, and report it.
        with process_log.tolerate(log, f"preload {name}", Exception):
            importlib.import_module(name)
            log.info("preloaded %s in %.2fs", name, time.monotonic() - started)
    sys.stdout.flush()  # or each worker would print what the imports left in the buffer
    gc.freeze()  # or each worker's first collection would copy every page


def _serve(agent: socket.socket, later_modules: str) -> tuple[dict[str, Any], list[int]]:
    """Fork for each request. Returns only in a new worker, with its request and descriptors."""
    while True:
        if later_modules and _stays_idle(agent):
            _preload(later_modules)
            later_modules = ""
        message, fds, _, _ = socket.recv_fds(agent, MAX_FORK_REQUEST, fork_protocol.MAX_DESCRIPTORS)
        if not message:
            log.info("stopping, as the agent has closed its socket")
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


def _set_up_worker(request: dict[str, Any], fds: list[int]) -> None:
    output, *listeners = fds
    set_up_fork(output, request["cwd"], request["env"])
    os.environ.update(with_boot_folder(os.environ))
    if listeners:
        os.environ[variables.LISTENER] = str(listeners[0])
    if variables.SNAPSHOT in os.environ:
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
    request, fds = _serve(agent, arguments.later_modules)

    # From here on, this is a worker.
    log.removeHandler(handler)
    del handler  # logging forgets a handler that nothing refers to
    _set_up_worker(request, fds)
    shim.run(request["args"])


if __name__ == "__main__":
    main(entry.parse(fork_protocol.ForkServerArgs, sys.argv[1:]))
