"""The rules of a check's GPU stage: each host's readings by themselves, and beside the others'."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from meshctl import text
from meshctl.health import gpu_rules
from meshctl.health.gpu_readings import GpuReading, HostGpus
from meshctl.rdma.host.findings import FIXES, Finding, Severity, finding

_LARGE_SHARE = 0.1  # of a GPU's memory: a trainer that is sized for the GPU will miss it
_MAX_NAMED = 4  # processes in one message


def _about(host: str, gpu: GpuReading, code: str, severity: Severity, message: str) -> Finding:
    return finding(code, severity, message, hosts=[host], device=gpu.pci)


def judge(hosts: Mapping[str, HostGpus]) -> Iterator[Finding]:
    others_have_nvidia = any(host.driver == "working" for host in hosts.values())
    for name, host in hosts.items():
        yield from _of_the_driver(name, host, others_have_nvidia)
        for gpu in host.gpus:
            for fault in gpu_rules.faults(gpu):
                if fault.code != "gpu-ecc":  # which the survey reports
                    severity: Severity = "fail" if fault.is_fatal else "warn"
                    yield _about(name, gpu, fault.code, severity, fault.message)
            if gpu.index in host.throttled:
                message = f"{gpu.name} is slowed by heat or the power brake"
                yield _about(name, gpu, "gpu-throttled", "warn", message)
    yield from _of_nvlinks(hosts)


def has_large_leftovers(gpu: GpuReading) -> bool:
    if any(holder.is_ours for holder in gpu.holders or ()) or not gpu.memory_total:
        return False
    return (gpu.memory_used or 0) >= _LARGE_SHARE * gpu.memory_total


def judge_use(name: str, host: HostGpus, *, is_ours_alone: bool) -> Iterator[Finding]:
    """For a host where the run has started nothing."""
    for gpu in filter(gpu_rules.is_occupied, host.gpus):
        amount = text.size(gpu.memory_used) if gpu.memory_used else "memory"
        pids = [str(holder.pid) for holder in gpu.holders or ()]
        listed = ", ".join(pids[:_MAX_NAMED]) + (", ..." if len(pids) > _MAX_NAMED else "")
        noun = "processes" if len(pids) > 1 else "process"
        by = f" by {noun} {listed}" if pids else ""
        severity: Severity = "warn" if is_ours_alone else "info"
        if is_ours_alone and has_large_leftovers(gpu):
            severity = "fail"
        yield _about(name, gpu, "gpu-busy", severity, f"{gpu.name} has {amount} in use{by}")


def _of_the_driver(name: str, host: HostGpus, others_have_nvidia: bool) -> Iterator[Finding]:
    if host.driver == "broken":
        yield finding("gpu-driver", "fail", host.reason, hosts=[name])
    elif host.driver == "silent":
        fix = "look for Xid errors in dmesg, and reboot the host"
        yield finding("gpu-driver", "fail", host.reason, hosts=[name], fix=fix)
    elif host.driver == "unusable" or (host.driver == "absent" and others_have_nvidia):
        message, fix = f"the GPUs are not checked: {host.reason}", "see that nvidia-smi works there"
        yield finding("gpu-driver", "warn", message, hosts=[name], fix=fix)
    if host.hidden:
        message = f"has {text.count(host.hidden, 'NVIDIA GPU')}, but this job may use none"
        yield finding("gpu-hidden", "info", message, hosts=[name])
    if host.unmatched:
        message = f"CUDA_VISIBLE_DEVICES names {', '.join(host.unmatched)}, which NVML cannot find"
        fix = f"correct the variable, or {FIXES['gpu-missing']}"
        yield finding("gpu-missing", "warn", message, hosts=[name], fix=fix)


def _of_nvlinks(hosts: Mapping[str, HostGpus]) -> Iterator[Finding]:
    """NVML does not say how many links should be up, and bridges are optional on PCIe cards."""
    linked: dict[str | None, dict[str, list[GpuReading]]] = defaultdict(lambda: defaultdict(list))
    for name, host in hosts.items():
        for gpu in host.gpus:
            if gpu.nvlinks_up is not None and not gpu.is_divided:  # MIG turns NVLink off
                linked[gpu.model][name].append(gpu)
    for of_model in linked.values():
        fewest = {name: min(gpu.nvlinks_up or 0 for gpu in gpus) for name, gpus in of_model.items()}
        votes = Counter(fewest.values())
        for name, gpus in of_model.items():
            others = votes - Counter([fewest[name]])  # a host has no vote on itself
            usual, agreeing = others.most_common(1)[0] if others else (0, 0)
            is_agreed = agreeing > others.total() / 2
            most_here = max(gpu.nvlinks_up or 0 for gpu in gpus)
            for gpu in gpus:
                up = gpu.nvlinks_up or 0
                said = f"{gpu.name} has {text.count(up, 'NVLink')} up"
                if is_agreed and up < usual:
                    # A lone GPU may never use its links, and a host with none up may lack bridges.
                    severity: Severity = "fail" if len(gpus) > 1 and most_here else "warn"
                    yield _about(
                        name, gpu, "nvlink", severity, f"{said}, those of its peers {usual}"
                    )
                elif 0 < up < most_here:
                    yield _about(name, gpu, "nvlink", "warn", f"{said}, another there {most_here}")
