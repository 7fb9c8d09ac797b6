"""Serves a replica's store, which must outlive each of its workers. It inherits its socket."""

import logging
import os
import select
import signal
import socket
import sys
import time
from typing import NamedTuple

from meshctl import entry, process_log, system, variables
from meshctl.worker import reports
from meshctl.worker.compat import torch

log = logging.getLogger("meshctl.worker.store")  # __name__ is __main__


class StoreArgs(NamedTuple):
    is_needed: int = 0  # if not known, torch is imported only once a client connects


def main(arguments: StoreArgs) -> None:
    system.ignore_user_signals()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # workers that have had it may need us to save
    process_log.start()
    listener = socket.socket(fileno=int(os.environ[variables.LISTENER]))
    port = listener.getsockname()[1]
    log.info("starting on port %d", port)
    if not arguments.is_needed:
        select.select([listener], [], [])
    began = time.monotonic()
    if not torch.serve_store(listener):
        reports.error(f"{sys.executable} could not serve it on port {port}; does it have torch?")
        sys.exit(1)
    log.info("ready on port %d after %.2fs", port, time.monotonic() - began)
    while True:
        signal.pause()


if __name__ == "__main__":
    main(entry.parse(StoreArgs, sys.argv[1:]))
