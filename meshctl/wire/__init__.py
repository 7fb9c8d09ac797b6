"""Typed calls between the processes of a run: msgpack frames over mutual TLS 1.3."""

from meshctl.wire import codec, tls
from meshctl.wire.codec import Handlers, Reply, Request, name_of
from meshctl.wire.connection import Connection, SilenceError, UnreachableError
from meshctl.wire.doorway import Doorway
from meshctl.wire.sockets import (
    Address,
    RefusedError,
    connect,
    host_is_silent,
    listening_socket,
    local_ip_towards,
    over,
    probe_host,
    reset_on_close,
    serve,
    watch_host,
)

__all__ = [
    "Address",
    "Connection",
    "Doorway",
    "Handlers",
    "RefusedError",
    "Reply",
    "Request",
    "SilenceError",
    "UnreachableError",
    "codec",
    "connect",
    "host_is_silent",
    "listening_socket",
    "local_ip_towards",
    "name_of",
    "over",
    "probe_host",
    "reset_on_close",
    "serve",
    "tls",
    "watch_host",
]
