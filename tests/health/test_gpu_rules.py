"""Each NVML rule of a check and of the watch, through the real pynvml over a stand-in library."""

import os

import pynvml
import pytest

from meshctl.health import gpu_findings
from meshctl.health.gpu_readings import HostGpus
from meshctl.health.gpu_watch import GpuWatch
from meshctl.health.nvml import Session
from meshctl.rdma.host import gpus
from tests.labs.nvml import INIT, Nvml, pci, uuid

GIB = 1 << 30
HANDLE = "nvmlDeviceGetHandleByIndex_v2"


@pytest.fixture
def nvml(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "DRIVER", tmp_path / "driver")
    monkeypatch.setattr(gpus, "on_pci", lambda: 0)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    return Nvml(tmp_path).load_here(monkeypatch)


def opened():
    session = Session()
    session.open(subscribe=True)
    return session


def judged(*names):
    hosts = {}
    for name in names or "a":
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("MESHCTL_HOST", name)
            hosts[name] = opened().read()
    return [(f.code, f.severity, *f.hosts, f.device) for f in gpu_findings.judge(hosts)]


class Watched:
    """A watch on a clock that the test moves."""

    def __init__(self, nvml):
        self.nvml, self.session, self.watch, self.now = nvml, opened(), GpuWatch(), 0.0
        assert self.read() == []

    def read(self, times=1, every=10):
        alarms = []
        for _ in range(times):
            self.now += every
            alarms += self.watch.on_readings(self.session.read().gpus, self.now)
        return [(alarm.xid or alarm.code, alarm.response, alarm.gpu) for alarm in alarms]

    def xid(self, number, gpu=1, after=5):
        self.nvml.xid(number, gpu=gpu)
        self.now += after
        alarms = self.watch.on_xid(self.session.next_xid(), self.now)
        assert {(alarm.xid, alarm.gpu) for alarm in alarms} <= {(number, pci(gpu))}
        return [alarm.response for alarm in alarms]


FAULTS = [
    *(({"recovery_action": action}, "gpu-reset") for action in (1, 2, 3, 4, 7)),
    ({"remap_pending": 1}, "gpu-remap"),
    ({"remap_failed": 1, "remap_pending": 1}, "gpu-remap"),
]


@pytest.mark.parametrize(("state", "code"), FAULTS)
def test_a_fault_fails_a_check_and_raises_one_alarm(nvml, state, code):
    watched = Watched(nvml)
    nvml.set(gpu=1, **state)
    assert judged() == [(code, "fail", "a", pci(1))]
    assert watched.read(5) == [(code, "leave", pci(1))]


@pytest.mark.parametrize("function", ["*", "nvmlDeviceGetRemappedRows", "nvmlDeviceGetNvLinkState"])
@pytest.mark.parametrize(
    ("error", "code"),
    [(pynvml.NVML_ERROR_GPU_IS_LOST, "gpu-lost"), (pynvml.NVML_ERROR_RESET_REQUIRED, "gpu-reset")],
)
def test_any_call_may_say_that_a_gpu_is_lost_or_needs_a_reset(nvml, function, error, code):
    watched = Watched(nvml)
    nvml.fail(function, error, gpu=1)
    assert [found[:2] for found in judged()] == [(code, "fail")]
    assert watched.read(3) == [(code, "leave", pci(1))]


@pytest.mark.parametrize("granted", ["1", uuid(1)])
def test_a_gpu_that_gives_no_handle_is_lost(nvml, monkeypatch, granted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    nvml.fail(HANDLE, pynvml.NVML_ERROR_UNKNOWN, gpu=1)
    assert judged() == [("gpu-lost", "fail", "a", None)]


def test_ecc_errors_raise_an_alarm_and_are_left_to_the_survey_in_a_check(nvml):
    watched = Watched(nvml)
    nvml.set(gpu=1, ecc=1)
    assert (judged(), watched.read(3)) == ([], [("gpu-ecc", "leave", pci(1))])


@pytest.mark.parametrize(
    "error",
    [pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_NO_PERMISSION, pynvml.NVML_ERROR_UNKNOWN],
)
def test_a_reading_that_is_refused_is_no_fault(nvml, error):
    nvml.set(nvlinks=18)
    watched = Watched(nvml)
    nvml.set(field_error=error)
    assert watched.read(3) == []
    nvml.fail("*", error)
    nvml.fail(HANDLE, 0)
    assert watched.read(3) == []
    if error != pynvml.NVML_ERROR_UNKNOWN:
        assert [found for found in judged() if found[1] == "fail"] == []


@pytest.mark.parametrize(
    ("error", "is_loaded", "expected"),
    [
        (pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH, True, ["fail"]),
        (pynvml.NVML_ERROR_UNKNOWN, False, ["fail"]),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, True, ["fail"]),
        (pynvml.NVML_ERROR_DRIVER_NOT_LOADED, False, []),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, True, ["warn"]),
        (pynvml.NVML_ERROR_LIBRARY_NOT_FOUND, False, []),
        (pynvml.NVML_ERROR_NO_PERMISSION, True, ["warn"]),
    ],
)
def test_a_driver_that_does_not_start(nvml, error, is_loaded, expected):
    if is_loaded:
        gpus.DRIVER.mkdir()
    nvml.fail(INIT, error)
    assert judged() == [("gpu-driver", severity, "a", None) for severity in expected]


def test_a_driver_that_is_not_loaded_fails_a_host_that_has_the_gpus(nvml, monkeypatch):
    monkeypatch.setattr(gpus, "on_pci", lambda: 8)
    nvml.fail(INIT, pynvml.NVML_ERROR_DRIVER_NOT_LOADED, host="b")
    assert judged("a", "b") == [("gpu-driver", "fail", "b", None)]


def test_gpus_that_the_job_was_not_given_are_mentioned():
    (found,) = gpu_findings.judge({"a": HostGpus("unneeded", hidden=8), "b": HostGpus("unneeded")})
    assert (found.code, found.severity, found.hosts) == ("gpu-hidden", "info", ("a",))


@pytest.mark.parametrize("granted", ["2,1", f"{uuid(2)},GPU-01", "MIG-2-7,MIG-1-3"])
def test_only_this_jobs_gpus_count(nvml, monkeypatch, granted):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    nvml.set(count=4, recovery_action=1)
    assert [found[-1] for found in judged()] == [pci(2), pci(1)]
    session = opened()
    nvml.xid(79, gpu=0)
    nvml.xid(48, gpu=1)
    assert session.next_xid().number == 48


def test_gpus_that_are_closed_to_us_are_not_numbered(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    nvml.fail(HANDLE, pynvml.NVML_ERROR_NO_PERMISSION, gpu=0)
    assert [gpu.pci for gpu in opened().read().gpus] == [pci(1)]


def test_an_xid_of_another_mig_instance_is_not_ours(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-1-7")
    session = opened()
    for number, instance in ((13, 8), (31, 7), (79, "")):
        nvml.xid(number, gpu=1, instance=instance)
    assert [session.next_xid().number for _ in range(2)] == [31, 79]


def test_a_number_is_not_trusted_among_gpus_of_several_models(nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    nvml.set(gpu=0, model="Stand-in T400", recovery_action=1)
    assert judged() == [("gpu-driver", "warn", "a", None)]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert judged() == [("gpu-reset", "fail", "a", pci(0))]


def test_a_granted_gpu_that_nvml_lacks_is_a_warning(nvml):
    nvml.set(count=1)
    assert judged() == [("gpu-missing", "warn", "a", None)]


def test_nvlinks_are_compared_with_the_other_hosts(nvml):
    nvml.set(nvlinks=18)
    assert judged(*"abc") == []
    nvml.set(host="b", gpu=1, nvlinks_down=1)
    assert judged(*"abc") == judged(*"ab") == [("nvlink", "fail", "b", pci(1))]
    assert judged("b") == [("nvlink", "warn", "b", pci(1))]
    nvml.set(host="b", nvlinks_down=18)  # as on PCIe cards without their bridges
    assert {found[:3] for found in judged(*"abc")} == {("nvlink", "warn", "b")}


def test_links_that_are_down_everywhere_or_by_design_are_no_fault(nvml):
    nvml.set(nvlinks=18, nvlinks_down=6)
    nvml.set(host="b", mig=1, nvlinks_down=18)
    nvml.set(host="c", model="Stand-in A100", nvlinks_down=14)
    assert judged(*"abcd") == []


@pytest.mark.parametrize(
    ("used", "is_ours_alone", "expected"),
    [
        (4 << 20, True, []),  # with the driver's reserve, it would be over 600 MiB
        (GIB, True, ["warn"]),
        (30 * GIB, True, ["fail"]),
        (30 * GIB, False, ["info"]),
    ],
)
def test_memory_in_use(nvml, used, is_ours_alone, expected):
    nvml.set(gpu=0, memory_used=used)
    found = gpu_findings.judge_use("a", opened().read(), is_ours_alone=is_ours_alone)
    assert [(each.code, each.severity) for each in found] == [("gpu-busy", s) for s in expected]


def test_whoever_holds_memory_is_named(nvml):
    nvml.hold(os.getpid(), 2 * GIB)
    (found,) = gpu_findings.judge_use("a", opened().read(), is_ours_alone=True)
    assert found.message.endswith(f"in use by process {os.getpid()}")


@pytest.mark.parametrize(
    ("numbers", "first", "again"),
    [
        ((48, 64, 74, 79, 95, 119, 120, 140), ["leave"], []),
        ((94,), ["restart"], ["restart"]),
        ((13, 31, 43, 45, 109), ["script"], ["script"]),
        ((68, 92), ["warn"], []),
    ],
)
def test_each_class_of_xid(nvml, numbers, first, again):
    watched = Watched(nvml)
    for number in numbers:
        assert watched.xid(number) == first
        assert watched.xid(number, after=0.01) == []
        assert watched.xid(number) == again


@pytest.mark.parametrize("number", [32, 62, 63, 121, 154])
@pytest.mark.parametrize("state", [{}, {"recovery_action": 1}, {"remap_pending": 1}])
def test_the_gpus_state_decides_a_disputed_or_unknown_xid(nvml, number, state):
    watched = Watched(nvml)
    nvml.set(gpu=1, **state)
    assert (watched.xid(number), watched.watch.is_in_doubt) == ([], True)
    assert watched.read(2)[-1] == (number, "leave" if state else "warn", pci(1))
    assert not watched.watch.is_in_doubt


def test_a_contained_error_costs_no_host_whatever_comes_first(nvml):
    watched = Watched(nvml)
    nvml.set(gpu=1, ecc=1, remap_pending=1, recovery_action=4)
    assert (watched.xid(63), watched.read(every=0.01)) == ([], [])
    assert watched.xid(94, after=0.01) == ["restart"]
    assert {response for _, response, _ in watched.read(3)} == {"warn"}

    assert watched.xid(95) == ["leave"]
    assert watched.xid(94) == ["restart"]
    assert watched.watch.contained == set()


@pytest.mark.parametrize("state", [{"remap_failed": 1}, {"recovery_action": 1}])
def test_a_contained_error_excuses_no_worse_fault(nvml, state):
    watched = Watched(nvml)
    watched.xid(94)
    nvml.set(gpu=1, **state)
    assert [response for _, response, _ in watched.read(3)] == ["leave"]


def test_a_scripts_xid_that_recurs_on_one_gpu_adds_only_a_warning(nvml):
    watched = Watched(nvml)
    script = ["script"]
    assert [watched.xid(31) for _ in range(4)] == [script, script, ["script", "warn"], script]
    assert [watched.xid(13, gpu) for gpu in (0, 1, 1, 1)] == [script] * 4
    assert [watched.xid(45) for _ in range(3)] == [script] * 3


@pytest.mark.parametrize("reason", [0x8, 0x40, 0x80])
def test_throttling_counts_only_when_it_lasts(nvml, reason):
    watched = Watched(nvml)
    for _ in range(3):  # half of the time
        nvml.set(gpu=1, clock_reasons=reason)
        assert watched.read(30) == []
        nvml.set(clock_reasons=0)
        assert watched.read(30) == []
    nvml.set(gpu=1, clock_reasons=reason)
    assert watched.read(60) == [("gpu-throttled", "warn", pci(1))]


def test_power_capping_is_no_fault(nvml):
    watched = Watched(nvml)
    nvml.set(clock_reasons=0x4 | 0x20)
    assert watched.read(60) == []


def test_a_link_that_goes_down_during_a_run(nvml):
    nvml.set(nvlinks=18, nvlinks_down=1, nvlink_replays=500)
    watched = Watched(nvml)
    nvml.set(gpu=0, nvlinks=12, nvlinks_down=0)  # the others give no answer
    nvml.set(gpu=1, nvlinks_down=3)
    assert watched.read(4) == [("nvlink", "leave", pci(1))]


def test_link_errors_are_a_warning_until_recoveries_keep_coming(nvml):
    nvml.set(nvlinks=18)
    watched = Watched(nvml)
    nvml.set(gpu=1, nvlink_replays=1)
    assert watched.read(2) == [("nvlink", "warn", pci(1))]
    heard = []
    for count, quiet in enumerate((70, 70, 2, 2, 2), 1):
        nvml.set(gpu=1, nvlink_recoveries=count)
        heard.append(watched.read(quiet))
    assert heard == [[], [], [], [], [("nvlink", "leave", pci(1))]]
