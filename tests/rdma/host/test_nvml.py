"""What a survey asks NVML, through the real pynvml over a stand-in library."""

import logging
import subprocess
import sys

import pynvml
import pytest

from meshctl.rdma.host import gpus, inventory
from meshctl.rdma.host.gpus import Health
from tests.labs.nvml import INIT, Nvml, pci, uuid

OPEN_DRIVER = "NVRM version: NVIDIA UNIX Open Kernel Module for x86_64  550.54.15"
CLOSED_DRIVER = "NVRM version: NVIDIA UNIX x86_64 Kernel Module  470.82.01"
COMPLETED = pynvml.NVML_GPU_FABRIC_STATE_COMPLETED


@pytest.fixture
def nvml(tmp_path, monkeypatch, caplog):
    (tmp_path / "version").write_text(OPEN_DRIVER)
    monkeypatch.setattr(gpus, "DRIVER", tmp_path)
    monkeypatch.setattr(gpus, "_contained", set())
    caplog.set_level(logging.DEBUG, gpus.__name__)
    return Nvml(tmp_path).load_here(monkeypatch)


def healthy(index, **changes):
    return Health(index, uuid(index), **{"exports_dmabuf": True, **changes})


def levels(caplog):
    return {record.levelname for record in caplog.records}


def surveyed(tmp_path):
    described = gpus.describe(tmp_path, [], {"NCCL_TOPO_FILE": ""}, gpus.ask_nvml())
    return list(gpus.findings(described))


def test_healthy_gpus(nvml, caplog):
    nvml.set(gpu=1, chip_to_chip=True)
    assert gpus.ask_nvml() == {pci(0): healthy(0), pci(1): healthy(1, chip_to_chip=True)}
    assert levels(caplog) == set()


def test_ecc_errors_become_a_finding_and_a_small_bar1_is_noted(nvml, tmp_path):
    nvml.set(gpu=0, ecc=2, bar1=256 << 20)
    assert not gpus.ask_nvml()[pci(0)].bar1_covers_memory
    (found,) = surveyed(tmp_path)
    assert (found.code, found.severity) == ("gpu-ecc", "fail")
    assert found.message == f"GPU {pci(0)} has 2 uncorrectable ECC errors"


@pytest.mark.parametrize(
    ("granted", "severity"),
    [("1", "info"), (uuid(1), "info"), ("0", "fail"), ("", "fail"), ("MIG-0-1", "fail")],
)
def test_ecc_errors_of_another_jobs_gpu_fail_no_host(
    nvml, tmp_path, monkeypatch, granted, severity
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    nvml.set(gpu=0, ecc=1)
    assert [found.severity for found in surveyed(tmp_path)] == [severity]


def test_contained_ecc_errors_are_a_warning(nvml, tmp_path):
    nvml.set(ecc=1)
    gpus.note_contained([uuid(0)])
    assert [found.severity for found in surveyed(tmp_path)] == ["warn", "fail"]


@pytest.mark.parametrize(
    "function", ["nvmlDeviceGetHandleByIndex_v2", "nvmlDeviceGetPciInfo_v3", "nvmlDeviceGetUUID"]
)
def test_a_gpu_that_has_fallen_off_the_bus_is_left_out(nvml, caplog, function):
    nvml.fail(function, pynvml.NVML_ERROR_GPU_IS_LOST, gpu=0)
    assert gpus.ask_nvml() == {pci(1): healthy(1)}
    assert levels(caplog) == {"WARNING"}
    assert "GPU 0: GPU is lost" in caplog.text


def test_a_gpu_without_ecc_is_healthy(nvml, caplog):
    nvml.fail("nvmlDeviceGetTotalEccErrors", pynvml.NVML_ERROR_NOT_SUPPORTED)
    assert gpus.ask_nvml()[pci(0)] == healthy(0)
    assert levels(caplog) == {"DEBUG"}


@pytest.mark.parametrize(
    ("driver", "cuda", "dmabuf"),
    [(CLOSED_DRIVER, 12040, False), (OPEN_DRIVER, 11060, False), (OPEN_DRIVER, 11070, True)],
)
def test_an_old_driver(nvml, caplog, driver, cuda, dmabuf):
    (gpus.DRIVER / "version").write_text(driver)
    nvml.set(cuda=cuda)
    for function in ("nvmlDeviceGetC2cModeInfoV", "nvmlDeviceGetGpuFabricInfo"):
        nvml.fail(function, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    assert gpus.ask_nvml()[pci(0)] == healthy(0, exports_dmabuf=dmabuf)
    assert levels(caplog) == {"DEBUG"}


@pytest.mark.parametrize("function", ["nvmlDeviceGetC2cModeInfoV", "nvmlDeviceGetGpuFabricInfo"])
def test_an_old_binding(nvml, monkeypatch, function):
    monkeypatch.delattr(pynvml, function)
    assert gpus.ask_nvml()[pci(0)] == healthy(0)


@pytest.mark.parametrize(
    ("fabric", "domain"),
    [
        ({"fabric_state": COMPLETED, "fabric_cluster": 0xAB}, f"{'ab' * 16}.7"),
        ({"fabric_state": COMPLETED}, None),  # NVSwitches within the host
        ({"fabric_state": COMPLETED, "fabric_cluster": 0xAB, "fabric_status": 999}, None),
        ({"fabric_state": pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS, "fabric_cluster": 0xAB}, None),
    ],
)
def test_a_domain_is_named_only_where_nvlink_spans_hosts(nvml, fabric, domain):
    nvml.set(fabric_clique=7, **fabric)
    assert gpus.ask_nvml()[pci(0)].nvlink_domain == domain


@pytest.mark.parametrize("function", [INIT, "nvmlDeviceGetCount_v2"])
def test_nvml_that_does_not_start(nvml, caplog, function):
    nvml.fail(function, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)
    assert gpus.ask_nvml() is None
    assert levels(caplog) == {"WARNING"}
    assert "version mismatch" in caplog.text


def test_granted_gpus_are_asked_about_without_the_drivers_folder(nvml, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "DRIVER", tmp_path / "absent")
    assert list(gpus.ask_nvml()) == [pci(0), pci(1)]


def test_pynvml_is_not_even_imported_without_gpus():
    code = """
import os, pathlib, sys
import meshctl.agent.gpus
from meshctl.rdma.host import gpus
gpus.DRIVER, os.environ["CUDA_VISIBLE_DEVICES"] = pathlib.Path("/absent"), ""
print(gpus.ask_nvml(), "pynvml" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None False\n"


def test_only_nvidias_gpus_are_counted_on_pci(tmp_path, monkeypatch):
    monkeypatch.setattr(inventory, "SYSFS", tmp_path)
    gpu, nvswitch, bmc = ("0x10de", "0x030200"), ("0x10de", "0x068000"), ("0x1a03", "0x030000")
    for number, (vendor, kind) in enumerate([gpu, gpu, nvswitch, bmc]):
        folder = tmp_path / "bus/pci/devices" / pci(number)
        folder.mkdir(parents=True)
        (folder / "vendor").write_text(f"{vendor}\n")
        (folder / "class").write_text(f"{kind}\n")
    assert gpus.on_pci() == 2
