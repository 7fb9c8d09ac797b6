"""What the workers' NCCL is like on each host, and the variables that fit it to the fabric."""

import asyncio
import dataclasses
import logging
from collections.abc import Mapping

import msgspec

from meshctl.config import launchers
from meshctl.config.spec import Config
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.analysis.fleet import Fleet
from meshctl.rdma.host import nccl, plugins
from meshctl.rdma.host.findings import Finding
from meshctl.rdma.host.plugins import Installation
from meshctl.rdma.host.survey import Survey
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import Interpreter

log = logging.getLogger(__name__)


async def look(
    hosts: Mapping[str, RemoteHost],
    surveys: Mapping[str, Survey],
    interpreter: Interpreter,
    timeout: float,
) -> dict[str, Installation]:
    """For the surveyed hosts that have GPUs. One that gives no answer is left out, as unknown."""
    found, cold = {}, interpreter.cold()  # a fork server would have to import torch first

    async def ask(name: str) -> None:
        wanted = surveys[name].settings.get("NCCL_NET_PLUGIN", "")
        with tolerate(log, f"look at NCCL on {name}", MeshError, msgspec.DecodeError):
            found[name] = await cold.run(
                hosts[name], "meshctl.worker.nccl_libraries", Installation, timeout, [wanted]
            )

    await asyncio.gather(*(ask(name) for name in surveys if hosts[name].gpus))
    return found


@dataclasses.dataclass(frozen=True)
class Networks:
    """Pure: the network that NCCL is to take on each host."""

    config: Config
    surveys: Mapping[str, Survey]
    fleet: Fleet
    installed: Mapping[str, Installation]
    lone: bool  # the run has one host, so NCCL needs no network

    def version(self, host: str) -> str | None:
        found = self.installed.get(host)
        return found.version if found else self.surveys[host].nccl

    def findings(self) -> list[Finding]:
        required = self.config.rdma.mode == "require"
        return [
            msgspec.structs.replace(problem, hosts=(host,))
            for host, found in self.installed.items()
            if not self.lone
            for problem in plugins.efa_findings(self.fleet.ports(host), found, required=required)
        ]

    def env(self, host: str) -> dict[str, str]:
        mode, survey, found = self.config.rdma.mode, self.surveys[host], self.installed.get(host)
        if not self.fleet.rails:
            if mode == "off" or any(port.fabric == "efa" for port in survey.ports):
                return plugins.tcp_only_env(found, has_adapters=survey.has_adapters)
            # Or some hosts would choose RDMA and the others TCP.
            return {"NCCL_IB_DISABLE": "1"} if survey.ports else {}
        ports = self.fleet.ports(host)
        env = nccl.fabric_env(ports, self.version(host), survey.settings)
        # A wrapper may put a plugin on the path that the look could not see.
        trainer = self.config.trainer
        is_wrapped = trainer and not launchers.is_python(trainer.command[0])
        if mode == "require" and found and not self.lone and not is_wrapped:
            env |= plugins.rdma_only_env(ports, found, survey.settings)
        return env
