"""Handing checked hosts to Monarch."""

import asyncio
import importlib.util
import secrets
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from meshctl import future, wire
from meshctl.errors import ConfigError, MeshError
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost

_START_SECONDS = 300
_POLL_SECONDS = 0.1
_TRUST = "trust_all_connections"  # the only choice that Monarch offers
_WORKER = (
    "import sys; from monarch.actor import run_worker_loop_forever as run; "
    f"run(address=sys.argv[1], ca={_TRUST!r})"
)


def attach(hosts: Sequence[RemoteHost]) -> Any:
    if not importlib.util.find_spec("monarch"):
        raise ConfigError("Monarch is not installed; install meshctl with its `monarch` extra")
    from monarch.actor import attach_to_workers

    addresses = future.start(future.together(map(_start_worker, hosts))).get()
    return attach_to_workers(name=f"meshctl_{secrets.token_hex(3)}", ca=_TRUST, workers=addresses)


async def _start_worker(host: RemoteHost) -> str:
    """Our agent runs it, so it ends with the run or with this process."""
    key = f"monarch.{secrets.token_hex(4)}"
    # Monarch binds for itself, so the port is only borrowed to learn that it is free.
    address = wire.Address(host.address.ip, await host.call(protocol.Reserve(key)))
    await host.stop([key], 0)
    argv = [sys.executable, "-c", _WORKER, f"tcp://{address}"]
    output = host.folder.log("monarch", host.name)
    spec = protocol.ProcSpec(key, argv, output.name, str(Path.cwd()), tied=True)
    await Proc(host, key).start(spec)
    ended = asyncio.ensure_future(host.call(protocol.Wait(key), _START_SECONDS))
    while not (await asyncio.wait([ended], timeout=_POLL_SECONDS))[0]:
        try:
            _, writer = await asyncio.open_connection(address.ip, address.port)
            writer.close()
        except OSError:  # it is not listening yet
            continue
        ended.cancel()
        return f"tcp://{address}"
    raise MeshError(f"Monarch's worker could not start on {host.name}: {ended.result().tail}")
