"""This host's IP addresses, ranked by how likely other hosts are to reach them."""

import ipaddress
import logging
import re
import socket
from collections.abc import Collection, Iterable

from msgspec import Struct

log = logging.getLogger(__name__)

_VIRTUAL = re.compile(r"docker|br-|virbr|veth|cni|flannel|cali|kube|lxc|lxd|podman|tun|tap|usb")
_IPOIB = "ib"  # left to itself, NCCL looks for this prefix first


class Interface(Struct, frozen=True):
    name: str
    ip: str
    network: str
    mbps: int = 0  # 0 if unknown


LOOPBACK = Interface("lo", "127.0.0.1", "127.0.0.0/8")


def interfaces() -> list[Interface]:
    """Every address on an interface that is up."""
    import psutil

    running = {name: stats.speed for name, stats in psutil.net_if_stats().items() if stats.isup}
    found = []
    for name, entries in psutil.net_if_addrs().items():
        for entry in entries:
            if name in running and entry.family in (socket.AF_INET, socket.AF_INET6):
                ip = ipaddress.ip_address(entry.address.partition("%")[0])
                length = int(ipaddress.ip_address(entry.netmask or "0.0.0.0")).bit_count()
                network = ipaddress.ip_network((ip, length), strict=False)
                found.append(Interface(name, str(ip), str(network), running[name]))
    return found


def own_name_resolves_to() -> set[str]:
    try:
        return {str(info[4][0]) for info in socket.getaddrinfo(socket.gethostname(), None)}
    except OSError as error:
        log.debug("this host's own name does not resolve: %s", error)
        return set()


def better_than(name: str, offered: Iterable[Interface]) -> list[Interface]:
    """The interfaces that are faster than `name`, or that NCCL would prefer to it. Best first."""
    first: dict[str, Interface] = {}  # NCCL takes an interface's first address, IPv4 before IPv6
    for interface in sorted(offered, key=lambda interface: ":" in interface.ip):
        first.setdefault(interface.name, interface)
    usual_mbps = first.pop(name).mbps if name in first else 0

    def is_better(other: Interface) -> bool:
        if usual_mbps and other.mbps and other.mbps != usual_mbps:
            return other.mbps > usual_mbps
        return other.name.startswith(_IPOIB) and not name.startswith(_IPOIB)

    def rank(other: Interface) -> tuple[int, ...]:
        # Hosts may name one network's interface differently, but their addresses sort alike.
        return not other.name.startswith(_IPOIB), -other.mbps, int(ipaddress.ip_address(other.ip))

    real = (interface for interface in first.values() if not _VIRTUAL.match(interface.name))
    return sorted(filter(is_better, real), key=rank)


def ranked(found: Iterable[Interface], named: Collection[str] = ()) -> list[Interface]:
    """The addresses worth offering to peers. `named` are those that the host's name has."""

    def rank(interface: Interface) -> tuple[bool, ...]:
        is_virtual = bool(_VIRTUAL.match(interface.name))
        is_ipv6 = ":" in interface.ip
        return is_virtual, interface.ip not in named, is_ipv6

    def reachable(interface: Interface) -> bool:
        ip = ipaddress.ip_address(interface.ip)
        return not (ip.is_loopback or ip.is_link_local)

    return sorted(filter(reachable, found), key=rank) or [LOOPBACK]
