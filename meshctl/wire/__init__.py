"""Typed calls between the processes of a run: msgpack frames over mutual TLS 1.3."""

from meshctl.wire.connection import Connection, Handlers, Request, check_size
from meshctl.wire.sockets import (
    Address,
    RefusedError,
    connect,
    listening_socket,
    over,
    serve,
    watch_host,
)

__all__ = [
    "Address",
    "Connection",
    "Handlers",
    "RefusedError",
    "Request",
    "check_size",
    "connect",
    "listening_socket",
    "over",
    "serve",
    "watch_host",
]
