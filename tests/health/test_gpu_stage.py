"""The GPU stage on real agents, whose NVML is the stand-in."""

import asyncio
import dataclasses
import json
import os

import pynvml
import pytest
from msgspec.structs import replace

from meshctl import wire
from meshctl.check import gpu_test, gpus
from meshctl.check.backend import Capabilities
from meshctl.check.stage import Subjects
from meshctl.config.spec import HealthConfig
from meshctl.health.gpu_readings import TrialResult
from meshctl.rdma.host.gpus import DRIVER
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import Interpreter
from meshctl.store.runfolder import RunFolder
from tests.labs.nvml import INIT, Nvml, pci, uuid
from tests.site import ROOT, eventually

GIB = 1 << 30
ONLY_READ = {"gpu_test": False, "collective": "off"}


def found_in(report):
    return {
        (f["code"], f["severity"], *f["hosts"]) for f in report["findings"] if f["stage"] == "gpu"
    }


def stage_of(report):
    (stage,) = (each for each in report["stages"] if each["name"] == "gpu")
    return stage["verdict"], stage["summary"]


def test_each_fault_is_laid_on_its_own_host(local):
    nvml = Nvml(local.folder, gpus=5)
    nvml.fail(INIT, pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, host="local1")
    nvml.set(gpu=2, remap_failed=1)
    nvml.set(gpu=3, ecc=1)
    nvml.hold(os.getpid(), 70 * GIB, gpu=4)
    config = local.config(mesh={"hosts_per_replica": 5}, health=ONLY_READ)
    report = local.json("rdma-check", config, env=nvml.env(), status=4)
    assert found_in(report) == {
        ("gpu-driver", "fail", "local1"),
        ("gpu-missing", "fail", "local1"),  # the stand-in's GPUs are not in sysfs
        ("gpu-remap", "fail", "local2"),
        ("gpu-ecc", "fail", "local3"),
        ("gpu-ecc", "info", "local0", "local2", "local4"),
        ("gpu-busy", "info", "local4"),
    }
    local.assert_nothing_left()


@pytest.mark.skipif(DRIVER.exists(), reason="this machine has the driver")
def test_gpus_without_nvidias_driver_are_untested(local):
    config = local.config(health=ONLY_READ)
    report = local.json("rdma-check", config, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert (stage_of(report), found_in(report)) == (
        ("untested", "there is no NVIDIA driver"),
        set(),
    )


@pytest.mark.slow
def test_a_torch_that_sees_no_gpu_is_untested(local):
    import torch

    if torch.version.cuda:
        pytest.skip("this torch would count the stand-in's GPUs")
    config = local.config(health={"collective": "off"})
    report = local.json("rdma-check", config, env=Nvml(local.folder).env())
    verdict, summary = stage_of(report)
    assert (verdict, found_in(report)) == ("untested", set())
    assert summary.endswith("the workers' torch sees no GPU")


def test_a_host_passes_a_later_check_after_a_contained_error(local):
    nvml = Nvml(local.folder, gpus=1)
    local.cli("up", local.config(health=ONLY_READ), env=nvml.env())
    eventually(nvml.is_watched)
    nvml.xid(94)
    nvml.set(ecc=1, remap_pending=1)
    eventually(lambda: "Xid 94" in local.run_dir().joinpath("events.jsonl").read_text())
    report = local.json("rdma-check", "--run", "mesh")
    assert found_in(report) == {("gpu-ecc", "warn", "local0"), ("gpu-remap", "warn", "local0")}


def test_leftovers_fail_a_host_of_a_new_allocation(slurm):
    nvml = Nvml(slurm.folder, one_machine=False)
    nvml.set(host="node2", gpu=1, memory_used=30 * GIB)
    options = {"gpus_per_node": 2, "nodelist": "node[1-2]"}
    config = slurm.config(mesh={"hosts_per_replica": 2}, slurm=options, health=ONLY_READ)
    report = slurm.json("rdma-check", config, env=nvml.env(grant=False), status=4)
    assert found_in(report) == {("gpu-busy", "fail", "node2")}


@dataclasses.dataclass(frozen=True)
class WithoutCuda(Interpreter):
    """For each GPU in turn, a fault to run the real program with, or else the result to give."""

    script: dict = dataclasses.field(default_factory=dict)
    loaded: list = dataclasses.field(default_factory=list)

    async def run(self, host, module, kind, timeout, arguments=()):
        if kind is Capabilities:
            return Capabilities({"nccl": ["cuda"]}, len(host.gpus), False)
        (device,) = arguments
        self.loaded.append(device)
        turn = self.script.get(device, [TrialResult(tflops=600)]).pop(0)
        if isinstance(turn, TrialResult):
            return turn
        return await super().run(host, "tests.health.planted_gpu_test", kind, timeout, [turn])


class Mesh:
    """Three hosts, on which the test runs the stage itself."""

    def __init__(self, local, count):
        self.nvml = Nvml(local.folder, gpus=count)
        config = local.config(mesh={"hosts_per_replica": 3}, health=ONLY_READ)
        local.cli("up", config, env=self.nvml.env())
        self.folder = RunFolder(local.run_dir())

    def check(self, script=None, busy=()):
        async def never_warm(_):
            return False

        async def check():
            hosts = []
            for path in sorted(self.folder.hosts.glob("*.json")):
                info = json.loads(path.read_text())
                address = wire.Address("127.0.0.1", info["port"])
                hosts.append(RemoteHost(info["host"], address, self.folder, 60, gpus=info["gpus"]))
            try:
                return await gpus.check(Subjects(plan, hosts, busy, self.python, lambda _: None))
            finally:
                for host in hosts:
                    host.disconnect()

        plan = self.folder.plan()
        plan = replace(plan, config=replace(plan.config, health=HealthConfig()))
        env = {"PYTHONPATH": str(ROOT)}
        self.python = WithoutCuda("", "/", lambda _: env, never_warm, script=script or {})
        self.outcome = asyncio.run(check())
        return [(f.code, f.severity, *f.hosts, f.device) for f in self.outcome.findings]


@pytest.mark.slow
def test_a_wrong_result_and_a_crash_are_found_by_the_real_program(local, monkeypatch):
    monkeypatch.setattr(gpu_test, "_SECONDS_PER_GPU", 120)
    mesh = Mesh(local, 3)
    assert mesh.check({uuid(0): ["none"], uuid(1): ["wrong"], uuid(2): ["crash"]}) == [
        ("gpu-test-failed", "fail", "local2", pci(2)),
        ("gpu-wrong-result", "fail", "local1", pci(1)),
    ]
    assert mesh.outcome.findings[0].message.endswith("unspecified launch failure")


def test_whom_the_test_loads_and_how_long_it_waits(local, monkeypatch):
    mesh = Mesh(local, 3)
    slow, sound = TrialResult(tflops=100), TrialResult(tflops=600)
    assert mesh.check({uuid(1): [slow, sound]}) == []
    assert mesh.check({uuid(1): [slow, slow]}) == [("gpu-slow", "fail", "local1", pci(1))]

    mesh.nvml.hold(os.getpid(), GIB, gpu=1)
    assert mesh.check(busy={"local0"}) == [("gpu-busy", "info", "local1", pci(1))]
    assert (mesh.python.loaded, mesh.outcome.occupied) == ([uuid(2)], {"local1"})

    monkeypatch.setattr(gpu_test, "_SECONDS_PER_GPU", 0)
    monkeypatch.setattr(Subjects, "timeout", 3)
    assert ("gpu-test-failed", "fail", "local2", pci(2)) in mesh.check({uuid(2): ["stuck"]})
    eventually(lambda: not local.processes(" stuck"))


def test_a_shared_gpu_is_loaded_once_and_never_beside_a_busy_host(local):
    mesh = Mesh(local, 2)  # local0 and local2 share the first
    assert (mesh.check(), sorted(mesh.python.loaded)) == ([], [uuid(0), uuid(1)])
    assert (mesh.check(busy={"local0"}), mesh.python.loaded) == ([], [uuid(1)])
    assert mesh.outcome.occupied == {"local2"}
