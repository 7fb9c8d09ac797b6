"""What one reading says of one GPU. The check and the watch judge alike."""

from collections.abc import Iterator
from typing import NamedTuple

from meshctl import text
from meshctl.health.gpu_readings import GpuReading

_IDLE_BYTES = 64 << 20  # a display server with no screen holds less, and a desktop more
_DRAIN_AND_RESET = 4  # some memory is out of use, and the rest works
_RECOVERY_ACTIONS = {
    1: "a reset",
    2: "a reboot of the host",
    3: "an end to its peer-to-peer traffic",
    _DRAIN_AND_RESET: "a reset once its work has ended",
}
# Not 0x4, the power cap, nor 0x20, the driver's own thermal control: a busy GPU lives with those.
_SLOWDOWNS = 0x8 | 0x40 | 0x80  # by the hardware: any, for heat, and by the power brake


class Fault(NamedTuple):
    code: str
    message: str
    is_fatal: bool = True
    follows_containment: bool = False  # a contained memory error leaves this behind too


def faults(gpu: GpuReading) -> Iterator[Fault]:
    """Worst first."""
    if gpu.lost:
        yield Fault("gpu-lost", f"{gpu.name} has fallen off the bus, or cannot be reached")
        return
    if gpu.remap_failed:
        yield Fault("gpu-remap", f"{gpu.name} has failed to remap a bad row of memory")
    if gpu.reset_required:
        yield Fault("gpu-reset", f"{gpu.name} needs a reset, says its driver")
    elif action := gpu.recovery_action:
        needed = _RECOVERY_ACTIONS.get(action, f"recovery action {action}")
        message = f"{gpu.name} needs {needed}, says its driver"
        is_mild = action == _DRAIN_AND_RESET
        yield _of_memory(gpu, "gpu-reset", message) if is_mild else Fault("gpu-reset", message)
    if gpu.remap_pending and not gpu.remap_failed:
        message = f"{gpu.name} has a bad row of memory that waits to be remapped"
        yield _of_memory(gpu, "gpu-remap", message)
    if gpu.uncorrected_errors:
        errors = text.count(gpu.uncorrected_errors, "uncorrectable ECC error")
        yield _of_memory(gpu, "gpu-ecc", f"{gpu.name} has {errors}")


def _of_memory(gpu: GpuReading, code: str, message: str) -> Fault:
    if gpu.contained:
        message += ", after a contained error"
    return Fault(code, message, is_fatal=not gpu.contained, follows_containment=True)


def is_throttled(gpu: GpuReading) -> bool:
    return bool((gpu.clock_reasons or 0) & _SLOWDOWNS)


def is_occupied(gpu: GpuReading) -> bool:
    return bool(gpu.holders) or (gpu.memory_used or 0) >= _IDLE_BYTES


def is_known_idle(gpu: GpuReading) -> bool:
    return not is_occupied(gpu) and (gpu.holders is not None or gpu.memory_used is not None)
