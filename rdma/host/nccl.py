"""NCCL's settings: its filter syntax, the values that match a check, and where a user's differ."""

import ipaddress
import logging
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import files
from meshctl.rdma.host import gids, inventory
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.verbs.channel import LocalPort

log = logging.getLogger(__name__)

SETTINGS = frozenset(
    """NCCL_IB_HCA NCCL_IB_GID_INDEX NCCL_IB_ADDR_FAMILY NCCL_IB_ADDR_RANGE NCCL_IB_DISABLE NCCL_NET
    NCCL_IB_ROCE_VERSION_NUM NCCL_IB_ROUTABLE_FLID_GID_INDEX NCCL_IB_PKEY NCCL_IB_PKEY_VALUE
    NCCL_IB_SL NCCL_IB_TC NCCL_SOCKET_IFNAME NCCL_TOPO_FILE NCCL_NET_GDR_LEVEL
    NCCL_NET_PLUGIN NCCL_CROSS_NIC GLOO_SOCKET_IFNAME""".split()  # noqa: SIM905
)
"""The settings that bear on a check. No other variable leaves the host."""

_SEARCHES_GIDS_SINCE = (2, 21)


def settings(overrides: Mapping[str, str], *, conf_files: bool = True) -> dict[str, str]:
    """What NCCL would see here: its two files, beaten by the environment and `overrides`."""
    env = {**os.environ, **overrides}
    found: dict[str, str] = {}
    if conf_files:
        own = env.get("NCCL_CONF_FILE") or f"{env.get('HOME', '')}/.nccl.conf"
        for path in ("/etc/nccl.conf", own):
            found |= parse_conf(files.read_text(Path(path)) or "")
    return {name: value for name, value in (found | env).items() if name in SETTINGS and value}


def parse_conf(source: str) -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+)=(.*?)\s*$", source))


def number(chosen: Mapping[str, str], name: str) -> int | None:
    """A setting as a number, or None if it is unset, negative or no number."""
    if name not in chosen:
        return None
    try:
        value = int(chosen[name], 0)
    except ValueError:
        log.warning("ignoring %s=%s, which is not a number", name, chosen[name])
        return None
    return value if value >= 0 else None


def ip_version(chosen: Mapping[str, str]) -> int:
    """Whether NCCL looks for an IPv4 or an IPv6 GID."""
    return 6 if chosen.get("NCCL_IB_ADDR_FAMILY") == "AF_INET6" else 4


def roce_version(chosen: Mapping[str, str]) -> int:
    return number(chosen, "NCCL_IB_ROCE_VERSION_NUM") or 2


def with_pkeys(
    ports: Sequence[Port], chosen: Mapping[str, str], sysfs: Path = inventory.SYSFS
) -> list[Port]:
    """The ports, each in the partition that NCCL would use. A key's value beats an index."""
    value, index = number(chosen, "NCCL_IB_PKEY_VALUE"), number(chosen, "NCCL_IB_PKEY") or 0

    def slot(port: Port) -> int | None:
        folder = inventory.port_folder(port.device, port.port, sysfs)
        return index if value is None else inventory.pkey_index(folder, value)

    return [replace(port, pkey_index=slot(port)) for port in ports]


def local_port(port: Port, chosen: Mapping[str, str]) -> LocalPort:
    """How NCCL would send from `port` under the `chosen` settings."""
    return LocalPort(
        device=port.device,
        port=port.port,
        gid_index=port.gid_index or 0,
        gid=port.gid.value if port.gid else None,
        ethernet=port.fabric != "infiniband",
        pkey_index=port.pkey_index or 0,
        service_level=number(chosen, "NCCL_IB_SL") or 0,
        traffic_class=number(chosen, "NCCL_IB_TC") or 0,
    )


def matches(spec: str, name: str, port: int | None = None) -> bool:
    """Whether a filter such as `^=mlx5_0:1,mlx5_2` takes this device or interface."""
    exclude = spec.startswith("^")
    spec = spec.removeprefix("^")
    exact = spec.startswith("=")
    entries = [entry.split(":") for entry in spec.removeprefix("=").split(",") if entry]
    if not entries:
        return True

    def takes(entry: list[str]) -> bool:
        wanted_name = entry[0]
        wanted_port = entry[1] if len(entry) > 1 else ""
        name_fits = name == wanted_name if exact else name.startswith(wanted_name)
        return name_fits and (port is None or wanted_port in ("", str(port)))

    listed = any(map(takes, entries))
    return not listed if exclude else listed


def caught_by_prefix(spec: str, ports: Sequence[Port]) -> list[str]:
    """Devices that `spec` names only by accident, as `mlx5_1` does `mlx5_11`."""
    spec = spec.removeprefix("^")
    if spec.startswith("="):
        return []
    devices = {port.device for port in ports}
    written = {entry.partition(":")[0] for entry in spec.split(",")}
    full_names = tuple(written & devices)
    return sorted(device for device in devices - written if device.startswith(full_names))


def fabric_env(
    ports: Sequence[Port], version: str | None = None, chosen: Mapping[str, str] | None = None
) -> dict[str, str]:
    """The settings that make NCCL `version` use exactly these ports and their GIDs.

    A GID's index can move when its link flaps, so the addresses are described if that is sure to
    work. An NCCL of unknown version may be too old for it, and would then take index 0.
    """
    ports = [port for port in ports if port.fabric != "efa"]  # EFA goes through a plugin
    if not ports:
        return {}
    env = {"NCCL_IB_HCA": "=" + ",".join(port.name for port in ports)}
    roce = [port for port in ports if port.fabric == "roce" and port.gid]
    if not roce:
        return env
    env |= _describe_gids([port.gid for port in roce if port.gid])
    searches = version and tuple(map(int, version.split(".")[:2])) >= _SEARCHES_GIDS_SINCE
    is_found = searches and all(_finds_its_gid(port, {**env, **(chosen or {})}) for port in roce)
    if not is_found and len({port.gid_index for port in roce}) == 1:  # one index serves all ports
        env["NCCL_IB_GID_INDEX"] = str(roce[0].gid_index)
    return env


def _describe_gids(wanted: Sequence[gids.Gid]) -> dict[str, str]:
    first = wanted[0].ip
    if any(gid.ip.version != first.version for gid in wanted):
        return {}
    differing = max((int(first) ^ int(gid.ip)).bit_length() for gid in wanted)
    cover = ipaddress.ip_network((first, first.max_prefixlen - differing), strict=False)
    return {
        "NCCL_IB_ADDR_FAMILY": "AF_INET6" if first.version == 6 else "AF_INET",
        "NCCL_IB_ADDR_RANGE": str(cover),
        "NCCL_IB_ROCE_VERSION_NUM": str(wanted[0].version or 2),
    }


def _finds_its_gid(port: Port, env: Mapping[str, str]) -> bool:
    family, version = ip_version(env), roce_version(env)
    within = env.get("NCCL_IB_ADDR_RANGE", "")
    return gids.found_by_nccl(port.gids or (), family, within, version) == port.gid_index


def socket_env(interface: str, for_nccl: str | None = None) -> dict[str, str]:
    return {"NCCL_SOCKET_IFNAME": f"={for_nccl or interface}", "GLOO_SOCKET_IFNAME": interface}


def audit_fabric(chosen: Mapping[str, str], ports: Sequence[Port]) -> list[Finding]:
    """Where the user's settings would have NCCL use something other than the selected ports."""
    selected = [port.name for port in ports if port.selected]
    if not selected:
        return []
    problems = []
    if number(chosen, "NCCL_IB_DISABLE"):
        problems.append("NCCL_IB_DISABLE is set, so NCCL will fall back to TCP")
    net = chosen.get("NCCL_NET", "").lower()
    if net == "socket":
        problems.append("NCCL_NET=Socket makes NCCL use TCP")
    if net == "ib" and any(p.selected and p.fabric == "efa" for p in ports):
        problems.append("NCCL_NET=IB shuts out the plugin that EFA needs")
    if spec := chosen.get("NCCL_IB_HCA"):
        taken = [p.name for p in ports if p.state == "ACTIVE" and matches(spec, p.device, p.port)]
        if not taken:
            problems.append(f"NCCL_IB_HCA={spec} takes no active port: NCCL will fall back to TCP")
        elif taken != selected:
            problems.append(
                f"NCCL_IB_HCA={spec} takes {', '.join(taken)}, "
                f"but the check chose {', '.join(selected)}"
            )
    return [finding("nccl-setting", "warn", problem) for problem in problems]


def audit_sockets(chosen: Mapping[str, str], interface: str) -> list[Finding]:
    fits = {
        "NCCL_SOCKET_IFNAME": matches(chosen.get("NCCL_SOCKET_IFNAME", ""), interface),
        "GLOO_SOCKET_IFNAME": interface in chosen.get("GLOO_SOCKET_IFNAME", interface).split(","),
    }
    problem = f"leaves out {interface}, the interface that was checked"
    return [
        finding("nccl-setting", "warn", f"{name}={chosen[name]} {problem}")
        for name, fit in fits.items()
        if not fit
    ]
