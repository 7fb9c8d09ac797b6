"""Serving metrics over HTTP. prometheus_client's own server bounds neither threads nor waits."""

import errno
import re
import socket
import socketserver
import sys
import threading
from typing import Any

from prometheus_client import CollectorRegistry, MetricsHandler
from prometheus_client.registry import Collector

from meshctl.errors import ConfigError

_ADDRESS = re.compile(r"(?:(?:\[(?P<ipv6>[^\[\]]+)\]|(?P<host>[\w.-]*)):)?(?P<port>[0-9]{1,5})")
_MAX_PORT = 65535
_MAX_CONNECTIONS = 64  # further ones wait in the kernel's queue
_IDLE_SECONDS = 5  # after which a client that neither sends nor reads is dropped
_FIXES = {
    errno.EADDRINUSE: "choose another port, or 0 for any free one",
    errno.EACCES: "choose a port above 1023",
}
_HOST_FIX = "give an address of this machine, or only a port"


def parse_address(address: str) -> tuple[str, int]:
    """`PORT` is on loopback, and `:PORT` on every IPv4 interface."""
    match = _ADDRESS.fullmatch(address)
    if not match or int(match["port"]) > _MAX_PORT:
        raise ConfigError(
            f"--listen is {address!r}; write PORT, :PORT, HOST:PORT or [::1]:PORT, "
            f"with a port from 0 to {_MAX_PORT}"
        )
    host = match["ipv6"] or match["host"]
    if host is None:
        host = "127.0.0.1"
    return host or "0.0.0.0", int(match["port"])


class _ScrapeHandler(MetricsHandler):
    timeout = _IDLE_SECONDS


class MetricsServer(socketserver.ThreadingTCPServer):
    allow_reuse_address = daemon_threads = True
    request_queue_size = _MAX_CONNECTIONS

    def __init__(self, family: socket.AddressFamily, address: Any, collector: Collector) -> None:
        self.address_family = family
        self._slots = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        registry = CollectorRegistry()
        registry.register(collector)
        super().__init__(address, _ScrapeHandler.factory(registry))

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        shown = f"[{host}]" if ":" in host else host
        return f"http://{shown}:{port}/metrics"

    def process_request(self, request: Any, client_address: Any) -> None:
        self._slots.acquire()
        super().process_request(request, client_address)

    def process_request_thread(self, request: Any, client_address: Any) -> None:
        try:
            super().process_request_thread(request, client_address)
        finally:
            self._slots.release()

    def handle_error(self, request: Any, client_address: Any) -> None:
        if not isinstance(sys.exception(), ConnectionError):  # a client may leave at any time
            super().handle_error(request, client_address)


def listen(address: str, collector: Collector) -> MetricsServer:
    """A server that is bound, and yet to `serve_forever`. Raises ConfigError."""
    host, port = parse_address(address)
    try:
        family, _, _, _, resolved = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return MetricsServer(family, resolved, collector)
    except UnicodeError:
        raise ConfigError(f"cannot listen on {address}: no such host; {_HOST_FIX}") from None
    except OSError as error:
        fix = _FIXES.get(error.errno or 0, _HOST_FIX)
        raise ConfigError(f"cannot listen on {address}: {error.strerror}; {fix}") from None
