"""Trying whether other hosts can be reached from this one."""

import socket

from meshctl import future
from meshctl.remote.protocol import Reach
from meshctl.wire import Address


async def reach(request: Reach) -> list[bool]:
    tries = (future.in_thread(_answers, each, request.patience) for each in request.addresses)
    return await future.together(tries)


def _answers(address: Address, patience: float) -> bool:
    """A refusal counts too. The kernels do the handshake, so a busy host still answers."""
    try:
        socket.create_connection((address.ip, address.port), patience).close()
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return True
