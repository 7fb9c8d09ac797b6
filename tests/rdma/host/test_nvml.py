"""Asking NVML about GPUs, through a fake that takes its names and types from the real pynvml."""

import inspect
import logging
import sys
from dataclasses import dataclass, field

import pynvml
import pytest

from meshctl.rdma.host import gpus
from meshctl.rdma.host.gpus import Health

GIB = 1 << 30
OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15"
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01"
FIRST, SECOND = "0000:1b:00.0", "0000:9a:00.0"


def structure(kind, **values):
    """One of pynvml's structures. ctypes by itself would accept a field that it does not have."""
    assert values.keys() <= {name for name, *_ in kind._fields_}
    return kind(**values)


@dataclass
class FakeGpu:
    bus: int = 0x1B
    ecc_errors: int = 0
    bar1: int = 128 * GIB
    chip_to_chip: bool = False
    failing: dict = field(default_factory=dict)  # NVML's error code, by function

    def answer(self, function, value):
        assert hasattr(pynvml, function)
        if function in self.failing:
            raise pynvml.NVMLError(self.failing[function])
        return value


class FakeNvml:
    """Stands in for the module. A GPU is its own handle."""

    NVMLError = pynvml.NVMLError
    NVML_MEMORY_ERROR_TYPE_UNCORRECTED = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    NVML_VOLATILE_ECC = pynvml.NVML_VOLATILE_ECC

    def __init__(self):
        self.gpus, self.cuda, self.init_error, self.sessions = [FakeGpu()], 12040, None, 0

    def nvmlInit(self):
        if self.init_error:
            raise pynvml.NVMLError(self.init_error)
        self.sessions += 1

    def nvmlShutdown(self):
        self.sessions -= 1

    def nvmlSystemGetCudaDriverVersion(self):
        return self.cuda

    def nvmlDeviceGetCount(self):
        assert self.sessions
        return len(self.gpus)

    def nvmlDeviceGetHandleByIndex(self, index):
        return self.gpus[index].answer("nvmlDeviceGetHandleByIndex", self.gpus[index])

    def nvmlDeviceGetPciInfo(self, handle):
        info = structure(pynvml.nvmlPciInfo_t, domain=0, bus=handle.bus, device=0)
        return handle.answer("nvmlDeviceGetPciInfo", info)

    def nvmlDeviceGetUUID(self, handle):
        return handle.answer("nvmlDeviceGetUUID", f"GPU-{handle.bus:x}")

    def nvmlDeviceGetTotalEccErrors(self, handle, errorType, counterType):
        assert errorType == pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
        assert counterType == pynvml.NVML_VOLATILE_ECC
        return handle.answer("nvmlDeviceGetTotalEccErrors", handle.ecc_errors)

    def nvmlDeviceGetBAR1MemoryInfo(self, handle):
        info = structure(pynvml.c_nvmlBAR1Memory_t, bar1Total=handle.bar1)
        return handle.answer("nvmlDeviceGetBAR1MemoryInfo", info)

    def nvmlDeviceGetMemoryInfo(self, handle):
        info = structure(pynvml.c_nvmlMemory_t, total=80 * GIB)
        return handle.answer("nvmlDeviceGetMemoryInfo", info)

    def nvmlDeviceGetC2cModeInfoV(self, handle):
        info = structure(pynvml.c_nvmlC2cModeInfo_v1_t, isC2cEnabled=handle.chip_to_chip)
        return handle.answer("nvmlDeviceGetC2cModeInfoV", info)


@pytest.fixture
def nvml(tmp_path, monkeypatch, caplog):
    fake = FakeNvml()
    (tmp_path / "version").write_text(OPEN_DRIVER)
    monkeypatch.setattr(gpus, "DRIVER", tmp_path)
    monkeypatch.setitem(sys.modules, "pynvml", fake)
    caplog.set_level(logging.DEBUG, gpus.__name__)
    yield fake
    assert fake.sessions == 0


def levels(caplog):
    return [record.levelname for record in caplog.records]


@pytest.mark.parametrize("name", [name for name in vars(FakeNvml) if name.startswith("nvml")])
def test_the_fake_takes_the_arguments_that_pynvml_requires(name):
    real = inspect.signature(getattr(pynvml, name)).parameters.values()
    required = [parameter.name for parameter in real if parameter.default is parameter.empty]
    assert list(inspect.signature(getattr(FakeNvml(), name)).parameters) == required


def test_healthy_gpus(nvml, caplog):
    nvml.gpus.append(FakeGpu(0x9A, chip_to_chip=True))
    assert gpus.ask_nvml() == {
        FIRST: Health(0, "GPU-1b", exports_dmabuf=True),
        SECOND: Health(1, "GPU-9a", exports_dmabuf=True, chip_to_chip=True),
    }
    assert levels(caplog) == []


def test_ecc_errors_become_a_finding_and_a_small_bar1_is_noted(nvml, tmp_path):
    nvml.gpus = [FakeGpu(ecc_errors=2, bar1=256 << 20)]
    health = gpus.ask_nvml()
    assert not health[FIRST].bar1_covers_memory
    (found,) = gpus.findings(gpus.describe(tmp_path, [], {"NCCL_TOPO_FILE": ""}, health))
    assert (found.code, found.message) == ("gpu-ecc", f"GPU {FIRST} has 2 uncorrectable ECC errors")


@pytest.mark.parametrize(
    "function", ["nvmlDeviceGetHandleByIndex", "nvmlDeviceGetPciInfo", "nvmlDeviceGetUUID"]
)
def test_a_gpu_that_has_fallen_off_the_bus_is_left_out(nvml, caplog, function):
    nvml.gpus = [FakeGpu(failing={function: pynvml.NVML_ERROR_GPU_IS_LOST}), FakeGpu(0x9A)]
    assert gpus.ask_nvml() == {SECOND: Health(1, "GPU-9a", exports_dmabuf=True)}
    assert levels(caplog) == ["WARNING"]
    assert "GPU 0: GPU is lost" in caplog.text


def test_a_gpu_without_ecc_is_healthy(nvml, caplog):
    nvml.gpus[0].failing = {"nvmlDeviceGetTotalEccErrors": pynvml.NVML_ERROR_NOT_SUPPORTED}
    assert gpus.ask_nvml() == {FIRST: Health(0, "GPU-1b", exports_dmabuf=True)}
    assert levels(caplog) == ["DEBUG"]


@pytest.mark.parametrize(
    ("driver", "cuda", "dmabuf"),
    [(CLOSED_DRIVER, 12040, False), (OPEN_DRIVER, 11060, False), (OPEN_DRIVER, 11070, True)],
)
def test_an_old_driver(nvml, caplog, driver, cuda, dmabuf):
    (gpus.DRIVER / "version").write_text(driver)
    nvml.cuda = cuda
    nvml.gpus[0].failing = {"nvmlDeviceGetC2cModeInfoV": pynvml.NVML_ERROR_FUNCTION_NOT_FOUND}
    assert gpus.ask_nvml() == {FIRST: Health(0, "GPU-1b", exports_dmabuf=dmabuf)}
    assert levels(caplog) == ["DEBUG"]


def test_an_old_binding(nvml, monkeypatch):
    monkeypatch.delattr(FakeNvml, "nvmlDeviceGetC2cModeInfoV")
    assert gpus.ask_nvml() == {FIRST: Health(0, "GPU-1b", exports_dmabuf=True)}


def test_nvml_that_does_not_start(nvml, caplog):
    nvml.init_error = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    assert gpus.ask_nvml() is None
    assert levels(caplog) == ["WARNING"]
    assert "version mismatch" in caplog.text


def test_nvml_is_not_asked_without_the_driver(nvml, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "DRIVER", tmp_path / "absent")
    assert gpus.ask_nvml() is None
