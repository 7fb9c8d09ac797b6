"""Which of NCCL's networks the workers would get, and NCCL_NET to hold them to it."""

from collections.abc import Mapping, Sequence

from msgspec import Struct, field

from meshctl.rdma.host import nccl
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port

_EFA_NETWORKS = ("libfabric", "aws libfabric", "ofi")  # aws-ofi-nccl's names; NCCL ignores case


class Installation(Struct, frozen=True):
    """What `meshctl.worker.nccl_libraries` found in the workers' environment."""

    version: str | None = None
    networks: list[str] = field(default_factory=list)  # of the plugins that NCCL would load
    errors: list[str] = field(default_factory=list)  # from those that are there, but do not load
    unnamed_efa_plugin: str | None = None  # is there, but only NCCL_NET_PLUGIN would get it loaded

    @property
    def efa_network(self) -> str | None:
        return next((name for name in self.networks if name.lower() in _EFA_NETWORKS), None)


def efa_findings(ports: Sequence[Port], found: Installation, *, required: bool) -> list[Finding]:
    """NCCL's own transport skips EFA, and falls back to TCP without a word."""
    if found.efa_network or not any(port.fabric == "efa" for port in ports):
        return []
    fix = None
    if found.errors:
        problem = f"its plugin does not load: {found.errors[0]}"
    elif found.unnamed_efa_plugin:
        problem = f"it is not told to load {found.unnamed_efa_plugin}"
        fix = f"set NCCL_NET_PLUGIN={found.unnamed_efa_plugin} in trainer.env"
    elif found.networks:
        problem = f"the plugin that it finds is {found.networks[0]}, not aws-ofi-nccl"
    else:
        problem = "it finds no aws-ofi-nccl plugin"
    message = f"NCCL would take TCP and not EFA, as {problem}"
    return [finding("no-efa-plugin", "fail" if required else "warn", message, fix=fix)]


def rdma_only_env(
    ports: Sequence[Port], found: Installation, chosen: Mapping[str, str]
) -> dict[str, str]:
    """Have NCCL fail rather than fall back to TCP, if the network that it will take is certain."""
    fabrics = {port.fabric for port in ports}
    if fabrics == {"efa"}:
        return {"NCCL_NET": found.efa_network} if found.efa_network else {}
    # NCCL_NET takes one name. Whether a vendor's plugin or IB is the right one shows only when the
    # plugin starts, and naming either could shut out the one that works.
    may_have_plugin = found.networks or found.errors or "NCCL_NET_PLUGIN" in chosen
    if chosen.get("NCCL_NET_PLUGIN", "").lower() == "none":
        may_have_plugin = False
    is_native = bool(fabrics) and fabrics <= {"infiniband", "roce"}
    if not is_native or may_have_plugin or not found.version:
        return {}
    return {} if nccl.number(chosen, "NCCL_IB_DISABLE") else {"NCCL_NET": "IB"}


def tcp_only_env(found: Installation | None, *, has_adapters: bool) -> dict[str, str]:
    """NCCL_IB_DISABLE alone leaves a plugin on. Without adapters, that can be a faster TCP."""
    keeps_plugin = found and found.networks and not has_adapters
    return {"NCCL_IB_DISABLE": "1"} | ({} if keeps_plugin else {"NCCL_NET": "Socket"})
