"""Serves a replica group's store for a command that is not Python, and so has no shim.

It takes no arguments: the socket to serve on is inherited.
"""

import logging
import os
import select
import signal
import socket
import sys
import time

from meshctl import process_log, variables
from meshctl.worker.compat import torch

log = logging.getLogger("meshctl.worker.store")  # __name__ is __main__


def main() -> None:
    process_log.start()
    listener = socket.socket(fileno=int(os.environ[variables.LISTENER]))
    port = listener.getsockname()[1]
    log.info("starting; torch is imported when a client connects to port %d", port)
    select.select([listener], [], [])
    connected = time.monotonic()
    if not torch.serve_store(listener):
        log.error("could not serve the store on port %d", port)
        sys.exit(1)
    log.info("ready on port %d, %.2fs after the first client", port, time.monotonic() - connected)
    signal.pause()


if __name__ == "__main__":
    main()
