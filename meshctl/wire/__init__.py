"""Typed calls between the processes of a run: msgpack frames over mutual TLS 1.3."""

from meshctl.wire import tls
from meshctl.wire.connection import (
    Connection,
    Handlers,
    Reply,
    Request,
    SilenceError,
    UnreachableError,
    check_size,
    name_of,
    reply_type,
)
from meshctl.wire.sockets import (
    Address,
    RefusedError,
    connect,
    listening_socket,
    local_ip_towards,
    over,
    reset_on_close,
    serve,
    watch_host,
)

__all__ = [
    "Address",
    "Connection",
    "Handlers",
    "RefusedError",
    "Reply",
    "Request",
    "SilenceError",
    "UnreachableError",
    "check_size",
    "connect",
    "listening_socket",
    "local_ip_towards",
    "name_of",
    "over",
    "reply_type",
    "reset_on_close",
    "serve",
    "tls",
    "watch_host",
]
