"""A host's GPUs: their health by NVML, their nearest NICs, and whether GPUDirect RDMA is viable."""

import contextlib
import itertools
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from meshctl import files, process_log
from meshctl.rdma.host import affinity, inventory
from meshctl.rdma.host.affinity import Distance
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port

log = logging.getLogger(__name__)

DRIVER = Path("/proc/driver/nvidia")
_VIRTUAL_TOPOLOGY = "/var/run/nvidia-topologyd/virtualTopology.xml"
_PEER_MEMORY = (
    "module/nvidia_peermem",
    *(f"kernel/mm/memory_peers/{name}" for name in ("nv_mem", "nv_mem_nc", "nvidia-peermem")),
)
_FIRST_DMABUF_CUDA = 11070  # 11.7, as NVML writes it
_NVIDIA = "0x10de"
_GPU_CLASSES = ("0x0300", "0x0302")  # VGA and 3D, which leaves out NVSwitches and audio

# The agent's watch keeps this, and the fork that takes a survey inherits it.
_contained: set[str] = set()


class Health(Struct, frozen=True):
    """What NVML says of one GPU."""

    index: int
    uuid: str
    uncorrected_errors: int = 0
    bar1_covers_memory: bool = True
    exports_dmabuf: bool = False
    chip_to_chip: bool = False  # it hangs on its CPU by NVLink, as on Grace, and not by PCIe
    nvlink_domain: str | None = None  # where NVLink spans hosts, as on GB200: cluster and clique


class Gpu(Struct, frozen=True):
    pci: str
    numa: int | None
    nic: str | None
    distance: Distance
    gpudirect: Literal["likely", "no", "unknown"]  # only a transfer could prove more
    reason: str
    health: Health | None = None


def granted() -> list[str]:
    """The GPUs that this job may use, as CUDA_VISIBLE_DEVICES spells them."""
    for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"):
        if name in os.environ:
            listed = (gpu.strip() for gpu in os.environ[name].split(","))
            valid = itertools.takewhile(lambda gpu: gpu != "-1", listed)  # CUDA stops there
            return [gpu for gpu in valid if gpu not in ("", "NoDevFiles")]
    if "SLURM_JOB_ID" in os.environ:
        return []
    return [str(index) for index in range(len(files.names(DRIVER / "gpus")))]


def share_of(gpus: list[str], index: int, hosts: int) -> list[str]:
    """The GPUs of one of several hosts on one machine: a slice of its own, or one to share."""
    each = len(gpus) // hosts
    index %= hosts
    if not each:
        return [gpus[index % len(gpus)]]
    return gpus[index * each : (index + 1) * each]


def place_of(name: str, uuids: Sequence[str | None]) -> int | None:
    """Which of the GPUs that a process can open is meant by a number, or the start of a UUID."""
    if name.isdecimal():
        return int(name) if int(name) < len(uuids) else None
    return next((n for n, uuid in enumerate(uuids) if uuid and uuid.startswith(name)), None)


def on_pci() -> int:
    """How many of NVIDIA's GPUs the host has, whoever may use them."""
    folder = inventory.SYSFS / "bus" / "pci" / "devices"
    return sum(
        files.read_text(folder / address / "vendor") == _NVIDIA
        and (files.read_text(folder / address / "class") or "").startswith(_GPU_CLASSES)
        for address in files.names(folder)
    )


def may_have_nvml() -> bool:
    """Some containers and WSL have GPUs, but no /proc/driver/nvidia."""
    return DRIVER.exists() or bool(granted())


def note_contained(uuids: Collection[str]) -> None:
    """These GPUs have had only contained memory errors (Xid 94), so they are fit to go on."""
    _contained.clear()
    _contained.update(uuids)


def ask_nvml() -> dict[str, Health] | None:
    """Each GPU that answers, by PCI address. None where NVML does not start.

    The GPU stage of a check judges a driver or a GPU that does not answer.
    """
    if not may_have_nvml():
        return None
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        is_absent = error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND and not DRIVER.exists()
        log.log(logging.DEBUG if is_absent else logging.WARNING, "NVML does not start: %s", error)
        return None
    found = {}
    try:
        for index in range(pynvml.nvmlDeviceGetCount()):
            # A GPU that has fallen off the bus is still counted, but answers nothing.
            with process_log.tolerate(log, f"query GPU {index}", pynvml.NVMLError):
                handle = pynvml.nvmlDeviceGetHandleByIndex(index)
                address = pci_address(pynvml.nvmlDeviceGetPciInfo(handle))
                found[address] = _health(pynvml, handle, index)
    except pynvml.NVMLError as error:
        log.warning("NVML cannot count the GPUs: %s", error)
        return None
    finally:
        pynvml.nvmlShutdown()
    return found


def pci_address(info: Any) -> str:
    return f"{info.domain:04x}:{info.bus:02x}:{info.device:02x}.0"


def uncorrected_errors(nvml: Any, handle: Any) -> int:
    """Since the driver was loaded, or the GPU reset."""
    kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    return int(nvml.nvmlDeviceGetTotalEccErrors(handle, kind, nvml.NVML_VOLATILE_ECC))


def _health(nvml: Any, handle: Any, index: int) -> Health:
    def optional(what: str, *also: type[Exception]) -> contextlib.AbstractContextManager[None]:
        doing = f"read the {what} of GPU {index}"
        return process_log.tolerate(log, doing, nvml.NVMLError, *also, level=logging.DEBUG)

    errors, bar1_covers_memory, chip_to_chip, domain = 0, True, False, None
    with optional("ECC errors"):  # not every GPU has ECC memory
        errors = uncorrected_errors(nvml, handle)
    with optional("BAR1 size"):
        bar1_bytes = nvml.nvmlDeviceGetBAR1MemoryInfo(handle).bar1Total
        bar1_covers_memory = bar1_bytes >= nvml.nvmlDeviceGetMemoryInfo(handle).total
    with optional("chip-to-chip mode", AttributeError):  # older drivers and bindings lack the call
        chip_to_chip = bool(nvml.nvmlDeviceGetC2cModeInfoV(handle).isC2cEnabled)
    with optional("NVLink fabric", AttributeError):
        domain = _nvlink_domain(nvml, handle)
    open_driver = "Open Kernel Module" in (files.read_text(DRIVER / "version") or "")
    dmabuf = open_driver and nvml.nvmlSystemGetCudaDriverVersion() >= _FIRST_DMABUF_CUDA
    uuid = nvml.nvmlDeviceGetUUID(handle)
    return Health(index, uuid, errors, bar1_covers_memory, dmabuf, chip_to_chip, domain)


def _nvlink_domain(nvml: Any, handle: Any) -> str | None:
    import ctypes

    fabric = nvml.c_nvmlGpuFabricInfo_t()
    nvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(fabric))
    # Not through the field, which some bindings declare as text that ends at the first zero.
    cluster = ctypes.string_at(ctypes.addressof(fabric), nvml.NVML_GPU_FABRIC_UUID_LEN)
    has_joined = fabric.state == nvml.NVML_GPU_FABRIC_STATE_COMPLETED and not fabric.status
    # NVSwitches within one host form a fabric too, but its cluster's UUID is all zeros.
    return f"{cluster.hex()}.{fabric.cliqueId}" if has_joined and any(cluster) else None


def has_peer_memory(sysfs: Path) -> bool:
    return any((sysfs / module / "version").exists() for module in _PEER_MEMORY)


def describe(
    sysfs: Path,
    ports: Sequence[Port],
    settings: Mapping[str, str],
    health: Mapping[str, Health] | None = None,
    dmabuf_nics: Collection[str] = (),
) -> list[Gpu]:
    """Every GPU, with the nearest of `ports`. With `health`, only those that NVML answers for."""
    nics = {port.pci: port for port in reversed(ports) if port.pci}
    slots = affinity.from_sysfs(sysfs, list(nics))
    # A virtual machine hides its PCI switches, and its vendor's file tells the truth.
    slots |= affinity.from_topology(Path(settings.get("NCCL_TOPO_FILE", _VIRTUAL_TOPOLOGY)))
    nearest = affinity.nearest(slots, {pci: port.rate_gbps or 0 for pci, port in nics.items()})
    gpus = []
    for pci in sorted(health if health is not None else slots):
        slot = slots.get(pci, affinity.PciSlot("gpu", None, ()))
        if slot.kind != "gpu":
            continue
        nic, distance = nearest.get(pci, ("", "unknown"))
        device = nics[nic].device if nic else None
        state = health[pci] if health else None
        route = None
        if has_peer_memory(sysfs):
            route = "peer memory"
        elif state and state.exports_dmabuf and device in dmabuf_nics:
            route = "dma-buf"
        viable = _gpudirect(device, distance, route, state, "NCCL_NET_GDR_LEVEL" in settings)
        gpus.append(Gpu(pci, slot.numa, device, distance, *viable, health=state))
    return gpus


def _gpudirect(
    nic: str | None, distance: Distance, route: str | None, health: Health | None, forced: bool
) -> tuple[Literal["likely", "no", "unknown"], str]:
    if nic is None:
        return "no", "no RDMA adapter on PCI"
    if route is None and health is None:
        return "unknown", "no peer memory module, and dma-buf cannot be judged without NVML"
    if route is None:
        return "no", "neither peer memory nor dma-buf is available"
    if health and health.chip_to_chip and distance == "PHB":  # NCCL calls this path P2C
        return "likely", f"by {route}, through the CPU's link to the GPU"
    if health and not health.bar1_covers_memory:
        return "no", "the GPU's BAR1 is smaller than its memory"
    if distance == "unknown" and not forced:
        return "unknown", f"{route} is available, but the PCI layout is hidden"
    if distance in ("PHB", "SYS") and not forced:
        return "no", f"the nearest NIC is {distance}, and NCCL wants PXB or nearer"
    return "likely", f"by {route}"


def findings(gpus: Sequence[Gpu]) -> Iterator[Finding]:
    for gpu in gpus:
        if gpu.health and gpu.health.uncorrected_errors:
            message = f"GPU {gpu.pci} has {gpu.health.uncorrected_errors} uncorrectable ECC errors"
            if gpu.health.uuid in _contained:
                yield finding("gpu-ecc", "warn", f"{message}, which were contained")
            elif _is_anothers(gpu.health, gpus):
                yield finding("gpu-ecc", "info", f"{message}, but is not this job's")
            else:
                yield finding("gpu-ecc", "fail", message)
    for reason in sorted({gpu.reason for gpu in gpus if gpu.nic and gpu.gpudirect == "no"}):
        yield finding("no-gpudirect", "warn", f"GPU traffic will go through host memory: {reason}")


def _is_anothers(health: Health, gpus: Sequence[Gpu]) -> bool:
    """Where no cgroup hides them, NVML lists other jobs' GPUs too. False if we cannot tell."""
    uuids = {gpu.health.index: gpu.health.uuid for gpu in gpus if gpu.health}
    places = [place_of(name, [uuids.get(n) for n in range(len(uuids))]) for name in granted()]
    is_complete = max(uuids) < len(uuids)
    return is_complete and bool(places) and None not in places and health.index not in places
