"""Findings: what is wrong, on which hosts, and what to do about it."""

from collections.abc import Iterable
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from meshctl import text

Severity = Literal["info", "warn", "fail"]
StageName = Literal["host", "gpu", "fabric", "collective"]
_ORDER = ("fail", "warn", "info")

FIXES = {
    "no-device": "check that the adapter shows in lspci and its driver is loaded",
    "no-device-node": "load ib_uverbs, and let the job read and write /dev/infiniband; "
    "or set rdma.mode: off",
    "no-verbs": "install rdma-core's libibverbs and the provider library for this adapter",
    "port-down": "check the cable and the switch port",
    "no-subnet-manager": "start a subnet manager (opensm), or have it sweep this port",
    "bad-gid": "give the port's interface a routable address, and leave NCCL_IB_GID_INDEX unset",
    "memlock": "set LimitMEMLOCK=infinity in slurmd's unit; in Docker, --ulimit memlock=-1",
    "mtu-mismatch": "give every interface on the rail the same MTU",
    "mtu-black-hole": "raise the MTU of the switch ports on the path, or lower the hosts' MTU",
    "unreachable": "check the cable, the switch port, and the rail's VLAN, P_Key and routes",
    "slow-link": "reseat or replace the cable, and check the port's negotiated rate",
    "corrupt-data": "take the host out of service, and have its adapter and memory tested",
    "link-errors": "clean or replace the cable or optics; on RoCE also check PFC and ECN",
    "host-timeout": "check that the host is up and not overloaded, and read its kernel log",
    "verbs-error": "read the host's kernel log; reload the driver or reboot",
    "untested": "prove this fabric with its own tools, such as perftest or nccl-tests",
    "pcie-degraded": "reseat the adapter, and check the slot's settings in the BIOS",
    "firmware-mismatch": "bring the adapters to one firmware version",
    "netdev-down": "bring the interface up if anything needs IP over this port",
    "extra-port": "name the ports that training should use in rdma.devices",
    "image-verbs": "install libibverbs and its providers (rdma-core) in the image",
    "nccl-setting": "unset it, and meshctl gives each host the value that passed there",
    "gpu-missing": "compare nvidia-smi -L with the other hosts, and look for Xid errors in dmesg",
    "gpu-ecc": "reset the GPU, and replace it if the errors come back",
    "no-gpudirect": "load nvidia-peermem, or use NVIDIA's open kernel driver for dma-buf",
    "slow-rail": "check the rail's switches, and the adapters' slots, NUMA nodes and PCIe settings",
    "cross-rail": "route between the rails, or set NCCL_CROSS_NIC=0",
    "no-efa-plugin": "install aws-ofi-nccl and libfabric, and put them on LD_LIBRARY_PATH",
    "gpu-driver": "make NVIDIA's kernel module and libraries one version, or reboot",
    "gpu-hidden": "ask for the GPUs, as with slurm.gpus_per_node",
    "gpu-lost": "reboot the host, and have the GPU reseated or replaced if it happens again",
    "gpu-reset": "reset the GPU (nvidia-smi --gpu-reset), or reboot the host",
    "gpu-remap": "reset the GPU to apply a pending remap; replace it if one has failed",
    "gpu-throttled": "check the host's cooling and power supply",
    "nvlink": "reset the GPUs, and check the fabric manager and nvidia-smi nvlink -s",
    "gpu-busy": "end the processes that nvidia-smi lists on it",
    "gpu-wrong-result": "take the host out of service, and have the GPU tested (dcgmi diag)",
    "gpu-slow": "compare its clocks, power limit and temperature with the others' in nvidia-smi",
    "gpu-test-failed": "read the host's gpu-test log, and look for Xid errors in dmesg",
    "disk-full": "delete files there, or raise the quota",
    "path-stalled": "check the mount and its server; remount it, or reboot the host",
    "path-missing": "make it, mount it on this host, or correct health.paths",
    "small-shm": "clear or enlarge /dev/shm; in Docker, --shm-size",
    "low-memory": "end what an earlier job has left on this host",
    "stray-load": "end those processes, or ask for whole nodes with slurm.exclusive",
    "clock-skew": "check the host's time service (chronyc tracking)",
    "site-check": "run health.command on that host to see why",
    "collective-failed": "read the host's collective log; check its firewall, driver and NCCL",
    "collective-sockets": "read the collective log for why NCCL found no RDMA device or plugin",
}
"""Every finding code, with its usual fix."""


class Finding(Struct, frozen=True):
    code: str
    severity: Severity
    hosts: tuple[str, ...]
    device: str | None
    message: str
    fix: str
    between: bool = False  # the fault lies between the hosts, so giving up one of them avoids it
    stage: StageName = "fabric"


def finding(
    code: str,
    severity: Severity,
    message: str,
    *,
    hosts: Iterable[str] = (),
    device: str | None = None,
    fix: str | None = None,
    between: bool = False,
) -> Finding:
    return Finding(code, severity, tuple(hosts), device, message, fix or FIXES[code], between)


def merged(findings: Iterable[Finding]) -> list[Finding]:
    """Worst first, with findings that differ only in their hosts made one."""
    hosts: dict[Finding, set[str]] = {}
    for found in findings:
        key = found if found.between else replace(found, hosts=())
        hosts.setdefault(key, set()).update(found.hosts)
    whole = [replace(f, hosts=tuple(sorted(h, key=text.natural))) for f, h in hosts.items()]
    return sorted(whole, key=lambda found: _ORDER.index(found.severity))


def verdict(findings: Iterable[Finding]) -> Literal["pass", "warn", "fail"]:
    severities = {found.severity for found in findings}
    if "fail" in severities:
        return "fail"
    return "warn" if "warn" in severities else "pass"
