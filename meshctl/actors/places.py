"""Where a mesh's processes are, for handles that other processes hold."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import msgspec

from meshctl import files, wire
from meshctl.remote.host import Proc, RemoteHost
from meshctl.store.runfolder import RunFolder

_VERSION = 1


class Whereabouts(msgspec.Struct, frozen=True):
    host: str
    ip: str
    agent_port: int
    key: str
    local_rank: int
    pid: int
    port: int

    @classmethod
    def of(cls, proc: Proc) -> Self:
        host, agent = proc.host.name, proc.host.address
        return cls(host, agent.ip, agent.port, proc.key, proc.local_rank, proc.pid, proc.port)

    def proc(self, run_dir: Path, host_timeout: float) -> Proc:
        host = _host(self.host, wire.Address(self.ip, self.agent_port), run_dir, host_timeout)
        return Proc(host, self.key, self.local_rank, self.pid, self.port)


class _MeshFile(msgspec.Struct):
    version: int
    ranks: dict[int, Whereabouts]


@functools.cache
def _host(name: str, address: wire.Address, run_dir: Path, timeout: float) -> RemoteHost:
    """One connection to an agent, however many handles lead there."""
    return RemoteHost(name, address, RunFolder(run_dir), timeout)


def write(folder: RunFolder, mesh: str, ranks: Mapping[int, Whereabouts]) -> None:
    path = folder.mesh_file(mesh)
    path.parent.mkdir(exist_ok=True)
    draft = path.with_suffix(".new")
    draft.write_bytes(msgspec.json.encode(_MeshFile(_VERSION, dict(ranks))))
    draft.replace(path)


def read(folder: RunFolder, mesh: str) -> dict[int, Whereabouts]:
    """Empty for a mesh that has never been mended."""
    path = folder.mesh_file(mesh)
    is_there = path.name in files.names(path.parent)  # a listing, as NFS remembers a missing name
    content = files.read_text(path) if is_there else None
    return msgspec.json.decode(content, type=_MeshFile).ranks if content else {}
