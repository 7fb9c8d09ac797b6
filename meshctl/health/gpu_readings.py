"""What NVML says of a job's GPUs on one host. A reading that a GPU does not offer is None."""

from typing import Literal

from msgspec import Struct

from meshctl.wire import Request

Driver = Literal[
    "working",
    "unneeded",  # the job has no GPUs here
    "absent",  # there is nothing of NVIDIA's, as with AMD's GPUs
    "unusable",  # NVML cannot tell us, though the GPUs may be sound
    "broken",
    "silent",
]


class Holder(Struct, frozen=True):
    pid: int  # perhaps of another PID namespace
    memory: int | None
    is_ours: bool = False  # a process of this run


class GpuReading(Struct, frozen=True, omit_defaults=True):
    """One GPU, or a MIG instance with the health of the GPU that it is part of."""

    index: int  # NVML's
    pci: str | None = None
    uuid: str | None = None
    mig: str | None = None  # the instance's UUID
    model: str | None = None
    is_divided: bool = False  # MIG is on
    lost: bool = False
    reset_required: bool = False  # some call has said so
    recovery_action: int | None = None
    remap_pending: bool | None = None
    remap_failed: bool | None = None
    uncorrected_errors: int | None = None
    contained: bool = False  # each memory error of it that the watch saw was contained
    clock_reasons: int | None = None
    nvlinks_up: int | None = None
    nvlinks_down: int = 0
    nvlink_replays: int | None = None
    nvlink_recoveries: int | None = None
    memory_total: int | None = None
    memory_used: int | None = None  # without what the driver reserves
    holders: tuple[Holder, ...] | None = None  # compute processes, so not a desktop's

    @property
    def name(self) -> str:
        return f"GPU {self.pci or self.index}"


class HostGpus(Struct, frozen=True, omit_defaults=True):
    driver: Driver
    reason: str = ""  # unless the driver is working
    gpus: tuple[GpuReading, ...] = ()
    unmatched: tuple[str, ...] = ()  # granted, but NVML knows none by that name
    hidden: int = 0  # NVIDIA GPUs in sysfs, where the job has none
    throttled: tuple[int, ...] = ()  # the indices of those that have been so for a while


class TrialResult(Struct, frozen=True):
    """What `meshctl.worker.gpu_test` found on one GPU."""

    had_room: bool = True  # if not, it found nothing
    wrong: tuple[str, ...] = ()
    setup: str = ""  # only GPUs of one model with the same setup can be compared
    digest: int = 0
    tflops: float = 0
    memory: int = 0


class Xid(Struct, frozen=True):
    number: int
    gpu: GpuReading  # only what names it


class ReadGpus(Request[HostGpus], frozen=True):
    seconds: float = 0  # that an agent gives the driver to answer


class AwaitXid(Request[Xid], frozen=True):
    """Between an agent and its fork."""
