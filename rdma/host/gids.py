"""A port's GID table, and which entry to use."""

import ipaddress
import logging
from collections.abc import Sequence
from pathlib import Path

from msgspec import Struct

from meshctl import files, process_log

log = logging.getLogger(__name__)

_EMPTY = (0, 0xFE80 << 112)  # an unused slot reads as :: or as fe80::
_LONG_HOLE = 64  # this many empty slots after a routable entry are taken for the table's end

IP = ipaddress.IPv4Address | ipaddress.IPv6Address


class Gid(Struct, frozen=True):
    index: int
    value: str
    version: int | None = None  # of RoCE
    netdev: str | None = None

    @property
    def ip(self) -> IP:
        address = ipaddress.IPv6Address(self.value)
        return address.ipv4_mapped or address

    @property
    def routable(self) -> bool:
        return not self.ip.is_link_local


def read_table(port: Path) -> tuple[Gid, ...] | None:
    """The filled slots, or None if the port shows no table."""
    slots = sorted(int(name) for name in files.names(port / "gids") if name.isdecimal())
    table: list[Gid] = []
    unreadable = 0
    for slot in slots:
        # Tables have holes, but also up to 1,024 slots that each cost a call into the driver.
        if table and slot - table[-1].index > _LONG_HOLE and any(g.routable for g in table):
            break
        try:
            address = ipaddress.IPv6Address(files.read_text(port / "gids" / str(slot)))
        except ValueError:  # some kernels refuse to read an empty slot
            unreadable += 1
            continue
        if int(address) not in _EMPTY:
            kind = files.read_text(port / "gid_attrs" / "types" / str(slot)) or ""
            version = _roce_version(kind)
            netdev = files.read_text(port / "gid_attrs" / "ndevs" / str(slot))
            table.append(Gid(slot, address.exploded, version, netdev))
    if unreadable:
        log.debug("%d GID slots of %s could not be read", unreadable, port)
    return tuple(table) if slots else None


def _roce_version(gid_type: str) -> int | None:
    """The kernel writes `RoCE v2` or `IB/RoCE v1`."""
    if "v2" in gid_type:
        return 2
    return 1 if "v1" in gid_type else None


def _address_range(within: str | None) -> ipaddress.IPv4Network | ipaddress.IPv6Network | None:
    """NCCL_IB_ADDR_RANGE as a network. As in NCCL, one without a length is ignored."""
    if within and "/" in within:
        with process_log.tolerate(log, "use NCCL_IB_ADDR_RANGE", ValueError):
            return ipaddress.ip_network(within, strict=False)
    return None


def found_by_nccl(table: Sequence[Gid], family: int, within: str, version: int) -> int:
    """The index that NCCL's own search ends on. It starts at 0, and stays there if nothing fits."""
    network = _address_range(within)

    def is_valid(gid: Gid) -> bool:
        return int(gid.ip) != 0 and (gid.ip.version == 4 or gid.routable)

    held = next((gid for gid in table if gid.index == 0), Gid(0, "::"))
    for gid in table:
        if gid.ip.version != family or (network and gid.ip not in network):
            continue
        improves = gid.version == version and (held.version != version or not is_valid(held))
        if held.ip.version != family or (is_valid(gid) and improves):
            held = gid
    return held.index


def best(
    table: Sequence[Gid], family: int = 4, within: str | None = None, version: int = 2
) -> Gid | None:
    """The entry for RoCE: routable, then of `version`, of `family`, with an interface, and first.

    `within` is a CIDR range that it must lie in.
    """
    if network := _address_range(within):
        table = [gid for gid in table if gid.ip in network]

    def rank(gid: Gid) -> tuple[bool, ...]:
        other_version = gid.version not in (version, None)
        return not gid.routable, other_version, gid.ip.version != family, not gid.netdev

    return min(table, key=rank, default=None)
