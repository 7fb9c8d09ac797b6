"""Serves a replica group's store for a command that is not Python, and so has no shim."""

import os
import select
import signal
import socket

from meshctl import variables
from meshctl.worker import hooks

if __name__ == "__main__":
    listener = socket.socket(fileno=int(os.environ[variables.LISTENER]))
    select.select([listener], [], [])  # torch is imported only if somebody calls
    hooks.serve_store(listener)
    signal.pause()
