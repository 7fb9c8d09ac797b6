"""What an agent and its fork server say to each other, over a socket pair that keeps messages.

The server sends READY once it has preloaded. Each request is then a JSON object of `args`, `cwd`
and `env`, with the descriptor for the worker's output, and perhaps that of a listening socket. The
new worker answers with its pid. An agent of an earlier release may be at the other end.

A request that also has a `record` and `unknown` is for a template, and its second descriptor is the
template's own socket. There it sends IMPORTED after each import, and then READY with a JSON list of
the variables that were read. From then on it serves as the server does. If it ends before that, the
import that it had reached is unsafe. Either ends when asked for a worker, if its code is outdated.
"""

from typing import NamedTuple

READY = b"ready"
IMPORTED = b"imported"
MAX_DESCRIPTORS = 2
MAX_REPLY = 1 << 16


class ForkServerArgs(NamedTuple):
    """Those of `meshctl.worker.forkserver`."""

    socket_fd: int
    modules: str  # to import before it is ready, with commas between
    later_modules: str  # to import once it is idle, likewise
    padding: str = ""  # makes room in its command line for its workers' own
