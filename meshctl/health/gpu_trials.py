"""Judging the GPU test: each GPU against the known answer, and against the others of its model.

When no GPU passes, the software is a likelier cause than the GPUs, so that is only a warning.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from meshctl.health.gpu_readings import GpuReading, TrialResult
from meshctl.rdma.host.findings import Finding, Severity, finding

_SLOW, _VERY_SLOW = 0.75, 0.5  # of the median; sound GPUs differ by a tenth under a power cap
_MAJORITY = 2  # at least, to outvote a GPU


class PlacedGpu(NamedTuple):
    hosts: tuple[str, ...]  # more than one where the hosts are processes of one machine
    gpu: GpuReading


Results = Mapping[PlacedGpu, TrialResult]


def judge(results: Results, errors: Mapping[PlacedGpu, str]) -> Iterator[Finding]:
    sound = _sound(results)
    proven = {each.gpu.model for each in sound}
    for each, error in errors.items():
        severity: Severity = "fail" if each.gpu.model in proven else "warn"
        yield _about(each, "gpu-test-failed", severity, f"did not finish its test: {error}")
    tried = Counter(each.gpu.model for each, result in results.items() if result.had_room)
    for each, result in results.items():
        if result.wrong:
            is_general = each.gpu.model not in proven and tried[each.gpu.model] > _MAJORITY
            message = f"computes wrongly: {'; '.join(result.wrong)}"
            yield _about(each, "gpu-wrong-result", "warn" if is_general else "fail", message)
    for alike in _comparable(sound):
        yield from _odd_digests(alike)
    for each, (usual, peers) in slow(results).items():
        tflops = results[each].tflops
        severity = "fail" if tflops < _VERY_SLOW * usual and peers >= _MAJORITY else "warn"
        message = f"multiplies at {tflops:.3g} TFLOP/s, the others of its model at {usual:.3g}"
        yield _about(each, "gpu-slow", severity, message)


def slow(results: Results) -> dict[PlacedGpu, tuple[float, int]]:
    """Each with the usual speed of its peers, and how many they are."""
    unshared = {each: result for each, result in _sound(results).items() if len(each.hosts) == 1}
    found = {}
    for alike in _comparable(unshared):
        ranked = sorted(alike, key=lambda each: alike[each].tflops)
        speeds = [alike[each].tflops for each in ranked]
        for place, each in enumerate(ranked[:-1]):
            usual = statistics.median_low(speeds[:place] + speeds[place + 1 :])
            if speeds[place] >= _SLOW * usual:
                break
            found[each] = (usual, len(speeds) - 1)
    return found


def _sound(results: Results) -> Results:
    return {each: got for each, got in results.items() if got.had_room and not got.wrong}


def _comparable(results: Results) -> list[Results]:
    groups: dict[tuple[str | None, str], dict[PlacedGpu, TrialResult]] = defaultdict(dict)
    for each, result in results.items():
        groups[each.gpu.model, result.setup][each] = result
    return list(groups.values())


def _odd_digests(alike: Results) -> Iterator[Finding]:
    ((usual, agreeing),) = Counter(result.digest for result in alike.values()).most_common(1)
    has_majority = agreeing >= _MAJORITY and 2 * agreeing > len(alike)
    if agreeing == len(alike):
        return
    # Another host may have another cuBLAS, but the GPUs of one host do not.
    witnesses = {each.hosts for each, result in alike.items() if result.digest == usual}
    for each, result in alike.items():
        if result.digest != usual or not has_majority:
            severity: Severity = "fail" if has_majority and each.hosts in witnesses else "warn"
            message = "gives other bits for a product than others of its model do"
            yield _about(each, "gpu-wrong-result", severity, message)


def _about(each: PlacedGpu, code: str, severity: Severity, message: str) -> Finding:
    gpu = each.gpu
    return finding(code, severity, f"{gpu.name} {message}", hosts=each.hosts, device=gpu.pci)
