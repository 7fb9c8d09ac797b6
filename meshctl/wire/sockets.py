"""Listening and dialling. Nothing is decoded until the peer has shown the run's key."""

import asyncio
import contextlib
import os
import socket
import ssl
import struct
from pathlib import Path

import msgspec

from meshctl import forks, text
from meshctl.wire import tls
from meshctl.wire.codec import Handlers
from meshctl.wire.connection import Connection, SilenceError, UnreachableError
from meshctl.wire.doorway import Doorway

_BACKLOG = 4096
_PROBES_PER_TIMEOUT = 10
_GIVE_UP_SHARE = 0.7  # of the timeout; the kernel looks only at its next probe or retransmission
_TCP_INFO = struct.Struct("2xBB52xI")  # tcpi_retransmits, tcpi_probes and tcpi_last_ack_recv


class RefusedError(UnreachableError):
    """The host is up, but nothing listens at the address."""


class Address(msgspec.Struct, frozen=True):
    ip: str
    port: int

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.ip else socket.AF_INET

    def __str__(self) -> str:
        return f"[{self.ip}]:{self.port}" if ":" in self.ip else f"{self.ip}:{self.port}"


def listening_socket(*, loopback: bool, port: int = 0) -> socket.socket:
    """On `port`, or a free one: on loopback alone, or on every address of both families."""
    if loopback:
        return socket.create_server(("127.0.0.1", port), backlog=_BACKLOG)
    if socket.has_dualstack_ipv6():
        return socket.create_server(
            ("::", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=_BACKLOG
        )
    return socket.create_server(("0.0.0.0", port), backlog=_BACKLOG)


async def serve(
    listener: socket.socket, key: Path, handlers: Handlers, *, always_reads: bool = False
) -> asyncio.Task[None]:
    """Answer members until the task is cancelled."""
    loop, context = asyncio.get_running_loop(), tls.context(key, server=True)

    async def shake_hands(sock: socket.socket) -> None:
        await loop.connect_accepted_socket(
            lambda: Connection("a client", handlers, always_reads=always_reads), sock, ssl=context
        )

    return loop.create_task(Doorway(listener, shake_hands).keep())


async def connect(
    address: Address, key: Path, peer: str, timeout: float, *, keepalive: float | None = None
) -> Connection:
    """Dial `peer`, or raise UnreachableError.

    With `keepalive`, the kernel breaks the connection once the peer's host has been silent for
    that many seconds, or its socket has been full for as long. So it is for peers that always read.
    """
    loop = asyncio.get_running_loop()
    with contextlib.ExitStack() as stack:
        try:
            sock = stack.enter_context(forks.withhold(socket.socket(address.family)))
            sock.setblocking(False)
            if keepalive:
                watch_host(sock, keepalive)
            async with asyncio.timeout(timeout):
                await loop.sock_connect(sock, (address.ip, address.port))
                stack.pop_all()
                _, connection = await loop.create_connection(
                    lambda: Connection(peer),
                    sock=sock,
                    ssl=tls.context(key, server=False),
                    server_hostname="",
                    ssl_handshake_timeout=timeout + 1,
                )
                return connection
        except TimeoutError:
            why = f"no answer within {text.duration(timeout)}"
            raise SilenceError(f"cannot reach {peer} at {address}: {why}") from None
        except ConnectionRefusedError:
            raise RefusedError(f"{peer} is gone from {address}") from None
        except ssl.SSLError:
            why = "it does not hold this run's key"
        except OSError as error:
            why = os.strerror(error.errno).lower() if error.errno else "the connection broke"
    raise UnreachableError(f"cannot reach {peer} at {address}: {why}")


def local_ip_towards(address: Address) -> str:
    """The address that this host would send from. No packet is sent to find out."""
    with socket.socket(address.family, socket.SOCK_DGRAM) as sock:
        sock.connect((address.ip, address.port))
        return str(sock.getsockname()[0])


def probe_host(sock: socket.socket, timeout: float) -> None:
    """Have the kernel ask after the peer's host while `sock` is idle."""
    tick = max(1, int(timeout / _PROBES_PER_TIMEOUT))
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, tick)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, tick)


def watch_host(sock: socket.socket, timeout: float) -> None:
    """Have the kernel fail `sock` within `timeout` of its peer's host falling silent."""
    probe_host(sock, timeout)
    sock.setsockopt(
        socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(timeout * _GIVE_UP_SHARE * 1000)
    )


def host_is_silent(sock: socket.socket, timeout: float) -> bool:
    """Unlike `watch_host`, this tells a dead host from a process that only does not read."""
    info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
    resent, unanswered_probes, silent_ms = _TCP_INFO.unpack(info)
    return bool(resent or unanswered_probes > 1) and silent_ms > timeout * _GIVE_UP_SHARE * 1000


def reset_on_close(sock: socket.socket) -> None:
    """Have `close` drop what is still queued, so that it cannot arrive once a link has healed."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


async def over(sock: socket.socket, peer: str, handlers: Handlers | None = None) -> Connection:
    """A connection over one end of a socket pair, which needs no key."""
    loop = asyncio.get_running_loop()
    _, connection = await loop.create_connection(lambda: Connection(peer, handlers), sock=sock)
    return connection
