"""A process that has imported torch, and forks workers that start with it loaded.

It only imports. After any torch operation or CUDA call here, its children could hang.

Usage: python -m meshctl.worker.forkserver FD MODULE,... LATER_MODULE,...
"""

import gc
import importlib
import json
import os
import select
import socket
import sys
from typing import Any

from meshctl import system, variables
from meshctl.worker import MAX_FORK_REQUEST, set_up_fork, shim

_LATER_SECONDS = 20  # idle time before the imports that only a restart gains from


def _preload(modules: str) -> None:
    for name in filter(None, modules.split(",")):
        try:
            importlib.import_module(name)
        except Exception as error:  # a script that needs it will report this itself
            print(f"cannot preload {name}: {error!r}", file=sys.stderr)
    gc.freeze()  # or each child's first collection would copy every page


def _serve(agent: socket.socket, later: str) -> dict[str, Any]:
    """Fork for each request. Returns only in a new worker."""
    agent.send(b"ready")
    while True:
        if later and not select.select([agent], [], [], _LATER_SECONDS)[0]:
            _preload(later)
            later = ""
        message, fds, _, _ = socket.recv_fds(agent, MAX_FORK_REQUEST, 2)
        if not message:
            os._exit(0)
        # Forking twice leaves the worker an orphan, which the agent adopts and can wait for.
        if (middle := os.fork()) == 0:
            if os.fork():
                os._exit(0)
            os.setsid()
            agent.send(str(os.getpid()).encode())
            agent.close()
            return {**json.loads(message), "fds": fds}
        os.waitpid(middle, 0)
        for fd in fds:
            os.close(fd)


def _become(request: dict[str, Any]) -> None:
    output, *listener = request["fds"]
    set_up_fork(output, request["cwd"], request["env"])
    if listener:
        os.environ[variables.LISTENER] = str(listener[0])
    # Python's own generator reseeds itself in a forked child. These two do not.
    if torch := sys.modules.get("torch"):
        torch.default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def main() -> None:
    fd, modules, later = sys.argv[1:]
    system.die_with_parent()
    _preload(modules)
    request = _serve(socket.socket(fileno=int(fd)), later)
    _become(request)
    shim.run(request["args"])


if __name__ == "__main__":
    main()
