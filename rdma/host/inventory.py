"""Reading RDMA ports from sysfs. A file that is missing or garbled means unknown."""

import contextlib
import os
import re
from pathlib import Path
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meshctl import files, text
from meshctl.rdma.host import gids
from meshctl.rdma.host.gids import Gid

SYSFS = Path("/sys")
DEV = Path("/dev")
PCI_ADDRESS = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")

Fabric = Literal["infiniband", "roce", "efa", "iwarp", "unknown"]
_AMAZON = "0x1d0f"  # the PCI vendor of EFA
_IWARP_NODE_TYPE = 4  # RDMA_NODE_RNIC
_NVSWITCH_MARK = b"SMDL=SW_MNG"
_PKEY_PARTITION_BITS = 0x7FFF
_VERBS_MTUS = (4096, 2048, 1024, 512, 256)
_ROCE_HEADER_BYTES = 96


class Port(Struct, frozen=True, kw_only=True):
    device: str
    port: int = 1
    state: str | None = None
    link_layer: str | None = None
    rate_gbps: float | None = None
    selected: bool = False
    reason: str = ""
    gid_index: int | None = None
    pkey_index: int | None = 0  # None if the partition that was asked for is not in its table
    fabric: Fabric = "unknown"
    phys_state: str | None = None
    mtu: int | None = None
    gids: tuple[Gid, ...] | None = None
    subnet: str | None = None
    netdev: str | None = None
    netdev_up: bool | None = None
    bond: bool = False
    firmware: str | None = None
    board: str | None = None
    pci: str | None = None
    pcie_width: int | None = None
    pcie_max_width: int | None = None
    pcie_gts: float | None = None
    pcie_max_gts: float | None = None
    no_access: str | None = None  # why verbs cannot open it
    manages_nvswitch: bool = False  # so it leads to no other host

    @property
    def name(self) -> str:
        return f"{self.device}:{self.port}"

    @property
    def gid(self) -> Gid | None:
        return next((gid for gid in self.gids or () if gid.index == self.gid_index), None)


def _adapter_folder(device: str, sysfs: Path) -> Path:
    return sysfs / "class" / "infiniband" / device


def port_folder(device: str, port: int, sysfs: Path = SYSFS) -> Path:
    return _adapter_folder(device, sysfs) / "ports" / str(port)


def numa_node(device: str) -> int | None:
    return numa_node_of(_adapter_folder(device, SYSFS) / "device")


def numa_node_of(pci_folder: Path) -> int | None:
    """None if it is unknown, for which the kernel writes -1."""
    node = number_in(pci_folder / "numa_node")
    return None if node is None or node < 0 else int(node)


def has_adapters() -> bool:
    return bool(files.names(SYSFS / "class" / "infiniband"))


def read_ports(sysfs: Path = SYSFS, dev: Path | None = DEV) -> list[Port]:
    """Every port, in PCI order. With `dev` None, device nodes are not looked at."""
    verbs = sysfs / "class" / "infiniband_verbs"
    nodes = {files.read_text(verbs / name / "ibdev"): name for name in files.names(verbs)}
    ports = []
    for device in files.names(sysfs / "class" / "infiniband"):
        no_access = _no_access(nodes.get(device), dev) if dev or nodes else None
        numbers = files.names(_adapter_folder(device, sysfs) / "ports")
        ports += [_port(sysfs, device, int(n), no_access) for n in numbers if n.isdecimal()]
    ports = [replace(p, manages_nvswitch=_manages_nvswitch(sysfs, p, ports)) for p in ports]
    return sorted(ports, key=lambda port: (port.pci or "", text.natural(port.device), port.port))


def _manages_nvswitch(sysfs: Path, port: Port, ports: list[Port]) -> bool:
    """Whether the port only manages an NVSwitch, as four InfiniBand ports of an HGX B200 do.

    Their VPD says so, but may be readable only by root. They are then known by being four physical
    functions of one PCI device, where an InfiniBand adapter has two at most.
    """
    if port.fabric != "infiniband":
        return False
    pci = _adapter_folder(port.device, sysfs) / "device"
    with contextlib.suppress(OSError):
        return _NVSWITCH_MARK in (pci / "vpd").read_bytes()
    slot = port.pci and port.pci.rpartition(".")[0]
    siblings = [p for p in ports if p.fabric == "infiniband" and p.pci and p.pci[:-2] == slot]
    adapters = (_adapter_folder(p.device, sysfs) / "device" for p in siblings)
    is_virtual = any((adapter / "physfn").exists() for adapter in adapters)
    return sorted(str(p.pci)[-1] for p in siblings) == list("0123") and not is_virtual


def _no_access(node: str | None, dev: Path | None) -> str | None:
    if node is None:
        return "the kernel offers no uverbs device for it"
    if dev is None:
        return None
    path = dev / "infiniband" / node
    if not path.exists():
        return f"{path} is missing"
    return None if os.access(path, os.R_OK | os.W_OK) else f"{path} is not readable and writable"


def _port(sysfs: Path, device: str, number: int, no_access: str | None) -> Port:
    folder = port_folder(device, number, sysfs)
    adapter = _adapter_folder(device, sysfs)
    pci = adapter / "device"
    link_layer = files.read_text(folder / "link_layer")
    fabric = _fabric(adapter, link_layer)
    table = gids.read_table(folder)
    netdev = _netdev(adapter, number, table)
    net = _first(sysfs / "class" / "net" / netdev, pci / "net" / netdev) if netdev else None
    operstate = files.read_text(net / "operstate") if net else None
    state = read_state(folder)
    address = Path(os.path.realpath(pci)).name
    return Port(
        device=device,
        port=number,
        state=state,
        phys_state=_label(folder / "phys_state"),
        link_layer=link_layer,
        fabric=fabric,
        rate_gbps=number_in(folder / "rate") if state == "ACTIVE" else None,
        mtu=_roce_mtu(number_in(net / "mtu")) if net and fabric == "roce" else None,
        gids=table,
        netdev=netdev,
        netdev_up={"up": True, "down": False}.get(operstate or ""),
        bond="bond" in device or bool(net and (net / "bonding").exists()),
        firmware=files.read_text(adapter / "fw_ver"),
        board=files.read_text(adapter / "board_id"),
        pci=address if PCI_ADDRESS.fullmatch(address) else None,
        pcie_width=int(number_in(pci / "current_link_width") or 0) or None,
        pcie_max_width=int(number_in(pci / "max_link_width") or 0) or None,
        pcie_gts=number_in(pci / "current_link_speed"),
        pcie_max_gts=number_in(pci / "max_link_speed"),
        no_access=no_access,
    )


def pkey_index(port: Path, pkey: int) -> int | None:
    """The slot of a partition's key. The top bit is the kind of membership, and may differ."""
    for slot in sorted(int(name) for name in files.names(port / "pkeys") if name.isdecimal()):
        found = files.read_text(port / "pkeys" / str(slot)) or ""
        if not re.fullmatch("0x[0-9a-f]{4}", found):
            continue
        if int(found, 16) & _PKEY_PARTITION_BITS == pkey & _PKEY_PARTITION_BITS:
            return slot
    return None


def read_state(port: Path) -> str | None:
    return _label(port / "state")


def _fabric(adapter: Path, link_layer: str | None) -> Fabric:
    if files.read_text(adapter / "device" / "vendor") == _AMAZON:
        return "efa"
    if number_in(adapter / "node_type") == _IWARP_NODE_TYPE:
        return "iwarp"
    layers: dict[str | None, Fabric] = {"InfiniBand": "infiniband", "Ethernet": "roce"}
    return layers.get(link_layer, "unknown")


def _netdev(adapter: Path, number: int, table: tuple[Gid, ...] | None) -> str | None:
    gid = gids.best(table or ())
    if gid and gid.netdev:
        return gid.netdev
    net = adapter / "device" / "net"
    for name in sorted(files.names(net)):
        if (number_in(net / name / "dev_port") or 0) == number - 1:
            return name
    return files.read_text(adapter / "parent")


def _roce_mtu(netdev_mtu: float | None) -> int | None:
    """The largest verbs MTU that leaves room for RoCE's headers."""
    room = (netdev_mtu or 0) - _ROCE_HEADER_BYTES
    return next((mtu for mtu in _VERBS_MTUS if mtu <= room), None)


def _first(*paths: Path) -> Path | None:
    return next((path for path in paths if files.names(path)), None)


def _label(path: Path) -> str | None:
    """`ACTIVE` from a file that holds `4: ACTIVE`."""
    match = re.fullmatch(r"[0-9]+: *([\w <>]+)", files.read_text(path) or "")
    return match[1] if match else None


def number_in(path: Path) -> float | None:
    """The number that a file starts with."""
    match = re.match(r"-?[0-9]{1,20}(\.[0-9]+)?", files.read_text(path) or "")
    return float(match[0]) if match else None
