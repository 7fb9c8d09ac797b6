"""Which NIC is nearest each GPU, from sysfs or from an NCCL topology file."""

import logging
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, get_args

from msgspec import Struct

from meshctl import files
from meshctl.rdma.host.inventory import PCI_ADDRESS, numa_node_of

log = logging.getLogger(__name__)

# As `nvidia-smi topo` names them: through one PCI switch, several, one CPU, or across CPUs.
Distance = Literal["PIX", "PXB", "PHB", "SYS", "unknown"]
_NEAREST_FIRST = get_args(Distance)
# NCCL counts the two levels inside one of these Broadcom switches as one.
_TWO_LEVEL_SWITCHES = {("0x1000", "0xc010"), ("0x1000", "0xc030")}
_GPU_VENDORS = ("0x10de", "0x1002")  # NVIDIA and AMD
_GPU_CLASSES = ("0x0300", "0x0302", "0x0380", "0x1200")  # VGA, 3D, other display, accelerator
_NETWORK_CLASS = "0x02"


class PciSlot(Struct, frozen=True):
    """Where a PCI device sits."""

    kind: Literal["gpu", "nic"]
    numa: int | None
    switches: tuple[str, ...]  # from the CPU down


def from_sysfs(sysfs: Path, nics: Sequence[str]) -> dict[str, PciSlot]:
    """The slots of every GPU and of the given NICs, by PCI address."""
    folder = sysfs / "bus" / "pci" / "devices"
    slots = {}
    for address in sorted(files.names(folder)):
        path = Path(os.path.realpath(folder / address))
        is_gpu = _is_gpu(files.read_text(path / "class") or "")
        if address in nics or (is_gpu and files.read_text(path / "vendor") in _GPU_VENDORS):
            bridges = [up for up in reversed(path.parents) if PCI_ADDRESS.fullmatch(up.name)]
            # Below the root port, each switch shows as an upstream and a downstream port.
            models = [
                (up.name, files.read_text(up / "vendor"), files.read_text(up / "device"))
                for up in bridges[1::2]
            ]
            numa = numa_node_of(path)
            slots[address] = PciSlot("nic" if address in nics else "gpu", numa, _merged(models))
    return slots


def from_topology(path: Path) -> dict[str, PciSlot]:
    """The slots in an NCCL topology file. One that cannot be read has none."""
    content = files.read_text(path)
    if not content:
        return {}
    from xml.etree import ElementTree

    def walk(
        node: ElementTree.Element, numa: int | None, above: list[tuple[str, str | None, str | None]]
    ) -> Iterator[tuple[str, PciSlot]]:
        for child in node.findall("pci"):
            address, kind = child.get("busid", "").lower(), child.get("class", "")
            if _is_gpu(kind) or kind.startswith(_NETWORK_CLASS):
                yield address, PciSlot("gpu" if _is_gpu(kind) else "nic", numa, _merged(above))
            else:
                model = (address, child.get("vendor"), child.get("device"))
                yield from walk(child, numa, [*above, model])

    try:
        slots: dict[str, PciSlot] = {}
        for cpu in ElementTree.fromstring(content).findall("cpu"):
            slots.update(walk(cpu, int(cpu.get("numaid", "0")), []))
        return slots
    except (ElementTree.ParseError, ValueError) as error:
        log.warning("ignoring the NCCL topology file %s: %s", path, error)
        return {}


def _is_gpu(pci_class: str) -> bool:
    return pci_class.startswith(_GPU_CLASSES)


def _merged(switches: Sequence[tuple[str, str | None, str | None]]) -> tuple[str, ...]:
    """The switches' addresses, without the inner level of each two-level switch."""
    kept, outer = [], None
    for address, vendor, device in switches:
        if (vendor, device) == outer:
            outer = None
            continue
        outer = (vendor, device) if (vendor, device) in _TWO_LEVEL_SWITCHES else None
        kept.append(address)
    return tuple(kept)


def distance(a: PciSlot, b: PciSlot) -> Distance:
    if a.switches and a.switches[:1] == b.switches[:1]:
        return "PIX" if a.switches == b.switches else "PXB"
    if a.numa is None or b.numa is None:
        return "unknown"
    return "PHB" if a.numa == b.numa else "SYS"


def nearest(
    slots: Mapping[str, PciSlot], rates: Mapping[str, float]
) -> dict[str, tuple[str, Distance]]:
    """For each GPU, a NIC from `rates`: the nearest, then the fastest, then the least used."""
    nics = [address for address in sorted(rates) if address in slots]
    used: Counter[str] = Counter()
    chosen = {}
    for gpu, slot in sorted(slots.items(), key=lambda item: item[0]):
        if slot.kind == "gpu" and nics:
            away = {nic: distance(slot, slots[nic]) for nic in nics}
            nic = min(nics, key=lambda n: (_NEAREST_FIRST.index(away[n]), -rates[n], used[n]))
            used[nic] += 1
            chosen[gpu] = (nic, away[nic])
    return chosen
