"""Everything that one host can tell about itself without sending a packet."""

import ipaddress
import resource
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field
from msgspec.structs import replace

from meshctl import text
from meshctl.rdma import verbs
from meshctl.rdma.host import addresses, counters, gpus, inventory, nccl, selection
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.gpus import Gpu
from meshctl.rdma.host.inventory import Port


class Survey(Struct, frozen=True, kw_only=True):
    ports: Sequence[Port] = ()
    gpus: Sequence[Gpu] = ()
    findings: Sequence[Finding] = ()
    settings: Mapping[str, str] = field(default_factory=dict)  # the user's own, for NCCL
    memlock: int | None = None  # bytes; None if unlimited or unknown
    binding: str | None = None  # how verbs are reached; None if they are not
    nccl: str | None = None  # the version in the run's image
    has_adapters: bool = False  # also when RDMA is off, and no port was read

    @property
    def selected(self) -> list[Port]:
        return [port for port in self.ports if port.selected]


def has_drivers() -> bool:
    """Whether a survey would call into a driver, which may block for ever if it is sick."""
    return inventory.has_adapters() or gpus.may_have_nvml()


def this_host(devices: str | None, overrides: Mapping[str, str], *, rdma: bool = True) -> Survey:
    settings = nccl.settings(overrides)
    ports = inventory.read_ports() if rdma else []
    binding = verbs.binding() if ports else None
    dmabuf_nics: set[str] = set()
    if binding:
        ports = [_as_verbs_sees(port, binding, dmabuf_nics) for port in ports]
    survey = _judge(inventory.SYSFS, ports, devices if rdma else None, settings)
    chosen = survey.selected
    described = gpus.describe(inventory.SYSFS, chosen, settings, gpus.ask_nvml(), dmabuf_nics)
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    memlock = None if limit == resource.RLIM_INFINITY else limit
    found = [*survey.findings, *gpus.findings(described)]
    if chosen:
        found += memlock_findings(memlock)
    if chosen and not binding:
        found.append(finding("no-verbs", "warn", "libibverbs is missing or lists no device"))
    known = addresses.interfaces() if chosen else []
    return replace(
        survey,
        ports=[replace(port, subnet=_subnet(port, known)) for port in survey.ports],
        gpus=described,
        findings=found,
        memlock=memlock,
        has_adapters=inventory.has_adapters(),
        binding=binding.NAME if binding else None,
    )


def from_capture(sysfs: Path, devices: str | None, dev: Path | None = None) -> Survey:
    """A survey of a copy of /sys. Nothing of this machine but its NCCL variables is judged."""
    settings = nccl.settings({}, conf_files=False)
    survey = _judge(sysfs, inventory.read_ports(sysfs, dev), devices, settings)
    described = gpus.describe(sysfs, survey.selected, {"NCCL_TOPO_FILE": "", **settings})
    return replace(survey, gpus=described, findings=[*survey.findings, *gpus.findings(described)])


def memlock_findings(limit: int | None) -> list[Finding]:
    # A probe locks little, so it can pass under a limit that training will hit.
    if limit is None:
        return []
    return [finding("memlock", "warn", f"locked memory is limited to {text.size(limit)}")]


def _judge(
    sysfs: Path, ports: Sequence[Port], devices: str | None, settings: Mapping[str, str]
) -> Survey:
    ports, found = selection.select(nccl.with_pkeys(ports, settings, sysfs), devices, settings)
    found += nccl.audit_fabric(settings, ports)
    for port in (port for port in ports if port.selected):
        counts = counters.read(inventory.port_folder(port.device, port.port, sysfs))
        for name in counters.saturated(counts):
            message = f"{port.name} has {name} at its maximum, so new errors cannot be seen"
            fix = "reset the port's counters with perfquery -R"
            found.append(finding("link-errors", "info", message, device=port.device, fix=fix))
    return Survey(ports=ports, findings=found, settings=settings)


def _as_verbs_sees(port: Port, binding: verbs.Binding, dmabuf_nics: set[str]) -> Port:
    if port.state != "ACTIVE" or port.no_access:
        return port
    try:
        device = binding.open(port.device)
    except verbs.VerbsError as error:
        return replace(port, no_access=f"verbs cannot open it ({error})")
    try:
        if gpus.DRIVER.exists() and verbs.takes_dmabuf(device):
            dmabuf_nics.add(port.device)
        return replace(port, mtu=device.port(port.port).mtu)
    except verbs.VerbsError as error:
        return replace(port, no_access=f"verbs cannot query it ({error})")
    finally:
        device.close()


def _subnet(port: Port, known: Sequence[addresses.Interface]) -> str | None:
    gid = port.gid
    if port.fabric != "roce" or not gid or not gid.routable:
        return None
    return next((i.network for i in known if ipaddress.ip_address(i.ip) == gid.ip), None)
