"""Starting a lighthouse on a host."""

import json

from meshctl import entry, future, wire
from meshctl.errors import MeshError
from meshctl.future import Future
from meshctl.lighthouse.rule import Settings
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost

_START_SECONDS = 120


class Lighthouse:
    """A running torchft lighthouse. Give workers `address` as TORCHFT_LIGHTHOUSE."""

    def __init__(self, proc: Proc) -> None:
        self._proc = proc
        self.address = f"http://{wire.Address(proc.host.address.ip, proc.port)}"

    def stop(self) -> Future[None]:
        return future.start(self._proc.host.stop([self._proc.key], 0))

    def __repr__(self) -> str:
        return f"Lighthouse({self.address})"


async def start(host: RemoteHost, key: str, settings: Settings) -> Proc:
    argv = entry.command("meshctl.worker.lighthouse", [json.dumps(settings._asdict())])
    log, quiet = host.folder.log("lighthouse", host.name).name, {"RUST_LOG": "warn"}
    proc = Proc(host, key)
    # A supervisor's lighthouse outlives it, and reads the roll. A client's ends with the client.
    is_supervised = bool(host.epoch)
    spec = protocol.ProcSpec(
        key, argv, log, "/", quiet, tied=not is_supervised, reads_lines=is_supervised
    )
    await proc.start(spec)
    state = await host.call(protocol.Wait(key, for_port=True), _START_SECONDS)
    if not state.port:
        await host.stop([key], 0)
        raise MeshError(f"the lighthouse could not start on {host.name}: {state.tail.strip()}")
    proc.port = state.port
    return proc
