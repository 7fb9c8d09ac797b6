"""Which of one host's ports to use, with a reason for each that is left out."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from meshctl.rdma.host import gids, nccl
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.verbs import subnets

_DEFAULT_FLID_GID_INDEX = 1  # as in NCCL
# For a port's physical state: why it is down, and the fix if that is not the usual one.
_DOWN = {
    "Polling": ("it finds no link partner", None),
    "Disabled": ("it is switched off or unplugged", "check the cable, and enable the port"),
}


def select(
    ports: Sequence[Port], devices: str | None, settings: Mapping[str, str]
) -> tuple[list[Port], list[Finding]]:
    """Mark the ports that `devices` names, or else the like ports with the most bandwidth."""
    ports = [with_gid(port, settings) for port in ports]
    adapters = [port for port in ports if not port.manages_nvswitch]
    asked = [p for p in adapters if devices is None or nccl.matches(devices, p.device, p.port)]
    usable = [port for port in asked if fault(port) is None]
    chosen = usable if devices else _best_group(usable)

    def reason(port: Port) -> str:
        if port.manages_nvswitch:
            return "it manages this host's NVSwitch"
        if port not in asked:
            return "not named by rdma.devices"
        if found := fault(port):
            return found.message
        if port in chosen:
            return "named by rdma.devices" if devices else "in the group with the most bandwidth"
        if port.fabric != chosen[0].fabric:
            return f"its link layer is {port.link_layer}, not {chosen[0].link_layer}"
        return f"runs at {_rate(port)}, not {_rate(chosen[0])}"

    findings = [remark for port in chosen for remark in _remarks(port, settings)]
    for found in filter(None, map(fault, asked)):
        # An unplugged port is common, and is a fault only if someone counts on it.
        unplugged = found.code == "port-down" and not devices
        findings.append(replace(found, severity="warn") if unplugged else found)
    if devices:
        findings += _filter_findings(devices, ports, asked)
    return [replace(p, selected=p in chosen, reason=reason(p)) for p in ports], findings


def with_gid(port: Port, settings: Mapping[str, str], family: int | None = None) -> Port:
    """The port with the GID that NCCL would use on it."""
    if port.fabric == "infiniband":
        routed = nccl.number(settings, "NCCL_IB_ROUTABLE_FLID_GID_INDEX")
        port = replace(port, gid_index=_DEFAULT_FLID_GID_INDEX if routed is None else routed)
        if port.gid and subnets.flid(port.gid.value):
            return port
    if port.fabric != "roce":
        return replace(port, gid_index=0)
    index = nccl.number(settings, "NCCL_IB_GID_INDEX")
    if index is None:
        family = family or nccl.ip_version(settings)
        version = nccl.roce_version(settings)
        gid = gids.best(port.gids or (), family, settings.get("NCCL_IB_ADDR_RANGE"), version)
        index = gid.index if gid else None
    return replace(port, gid_index=index)


def fault(port: Port) -> Finding | None:
    """Why this port cannot carry traffic, if it cannot."""

    def failure(code: str, message: str, fix: str | None = None) -> Finding:
        return finding(code, "fail", f"{port.name} {message}", device=port.device, fix=fix)

    if port.state in ("INIT", "ARMED") and port.fabric == "infiniband":
        return failure("no-subnet-manager", "has a link, but no subnet manager has set it up")
    if port.state != "ACTIVE":
        why, fix = _DOWN.get(port.phys_state or "", ("", None))
        state = f"is {port.state}" if port.state else "has no readable state"
        return failure("port-down", f"{state}: {why}" if why else state, fix)
    if port.no_access:
        return failure("no-device-node", f"is active, but {port.no_access}")
    if port.pkey_index is None:
        fix = "have the subnet manager add the port to that partition, or correct the variable"
        return failure("unreachable", "is not in the partition of NCCL_IB_PKEY_VALUE", fix)
    if port.fabric == "roce" and port.gids is not None and port.gid is None:
        if port.gid_index is None:
            return failure("bad-gid", "has no usable GID")
        better = gids.best(port.gids)
        hint = f"; its address is at {better.index}" if better else ""
        return failure("bad-gid", f"has nothing at NCCL_IB_GID_INDEX={port.gid_index}{hint}")
    return None


def _best_group(ports: Sequence[Port]) -> list[Port]:
    groups: dict[tuple[str, float | None], list[Port]] = defaultdict(list)
    for port in ports:
        groups[port.fabric, port.rate_gbps].append(port)

    def worth(group: list[Port]) -> tuple[float, bool, bool]:
        first = group[0]
        return len(group) * (first.rate_gbps or 1), first.fabric == "infiniband", not first.bond

    return max(groups.values(), key=worth, default=[])


def _rate(port: Port) -> str:
    return f"{port.rate_gbps:g} Gb/s" if port.rate_gbps else "an unknown rate"


def _remarks(port: Port, settings: Mapping[str, str]) -> Iterator[Finding]:
    def warning(code: str, message: str, fix: str | None = None) -> Finding:
        return finding(code, "warn", f"{port.name} {message}", device=port.device, fix=fix)

    gid = port.gid
    if port.fabric == "roce" and gid:
        source = "NCCL_IB_GID_INDEX" if "NCCL_IB_GID_INDEX" in settings else "its best GID"
        if not gid.routable:
            yield warning("bad-gid", f"uses a link-local address ({source} is {gid.index})")
        elif gid.version == 1 and nccl.roce_version(settings) != 1:
            fix = "enable RoCE v2 on the adapter, and leave NCCL_IB_GID_INDEX unset"
            yield warning("bad-gid", "uses RoCE v1, which cannot cross a router", fix)
    if port.pcie_width and port.pcie_width < (port.pcie_max_width or 0):
        yield warning("pcie-degraded", f"has {port.pcie_width} of {port.pcie_max_width} PCIe lanes")
    if port.pcie_gts and port.pcie_gts < (port.pcie_max_gts or 0):
        speeds = f"{port.pcie_gts:g} of {port.pcie_max_gts:g} GT/s"
        yield warning("pcie-degraded", f"has a PCIe link at {speeds}")
    if port.netdev_up is False:
        message = f"{port.name} is active but {port.netdev} is down; verbs do not need it"
        yield finding("netdev-down", "info", message, device=port.device)


def _filter_findings(devices: str, ports: Sequence[Port], asked: Sequence[Port]) -> list[Finding]:
    found = []
    if caught := nccl.caught_by_prefix(devices, ports):
        message = f"{devices} is a prefix, so it also matches {', '.join(caught)}"
        found.append(finding("nccl-setting", "warn", message, fix="put = in front of the names"))
    entries = [] if devices.startswith("^") else devices.removeprefix("=").split(",")
    exact = "=" if devices.startswith("=") else ""
    for entry in filter(None, entries):
        if not any(nccl.matches(exact + entry, port.device, port.port) for port in asked):
            fix = "correct rdma.devices; `meshctl devices` lists a host's ports"
            message = f"rdma.devices names {entry}, which is not there"
            found.append(finding("no-device", "fail", message, device=entry, fix=fix))
    return found
