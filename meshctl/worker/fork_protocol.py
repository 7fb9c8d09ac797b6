"""What an agent and its fork server say to each other, over a socket pair that keeps messages.

The server sends READY once it has preloaded. Each request is then a JSON object of `args`, `cwd`
and `env`, with the descriptor for the worker's output, and perhaps that of a listening socket. The
new worker answers with its pid. An agent of an earlier release may be at the other end.
"""

from typing import NamedTuple

READY = b"ready"
MAX_DESCRIPTORS = 2
MAX_REPLY = 64


class ForkServerArgs(NamedTuple):
    """Those of `meshctl.worker.forkserver`."""

    socket_fd: int
    modules: str  # to import before it is ready, with commas between
    later_modules: str  # to import once it is idle, likewise
    padding: str = ""  # makes room in its command line for its workers' own
