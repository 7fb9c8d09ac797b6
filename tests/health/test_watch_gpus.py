"""From an Xid in the stand-in NVML to the response, and to what the user is shown."""

import os
import signal

import pytest

from tests.health.watched import Watched
from tests.labs.nvml import Nvml, pci
from tests.site import eventually


@pytest.fixture
def nvml(local):
    return Nvml(local.folder, gpus=2)


@pytest.fixture
def run(local, nvml):
    notify = ["sh", "-c", "cat >> notified"]
    watched = Watched(local, env=nvml.env(), mesh={"spares": 1}, notify=notify)
    eventually(lambda: nvml.is_watched(gpu=0) and nvml.is_watched(gpu=1))
    return watched


def gpu_of(site, host):
    return int(site.events("host_joined", host=host)[0]["gpus"][0])


def test_each_class_of_xid_gets_its_response(local, nvml, run):
    home, spare = run.hosts, run.spare()
    gpu = gpu_of(local, home[0])
    nvml.xid(92, gpu=gpu)
    assert local.wait_event("alarm", xid=92)["response"] == "warn"

    for xid, cause in ((31, "script"), (94, "gpu-contained")):
        nvml.xid(xid, gpu=gpu)
        local.wait_event("alarm", xid=xid)
        run.order("fail")
        failure = run.failure()
        assert (failure["cause"], failure["gpu"], failure["kind"]) == (cause, pci(gpu), "exit")
        assert f"Xid {xid}" in failure["summary"]
        assert run.wait_for_a_start() == home
    run.assert_no_host_is_blamed()

    nvml.xid(79, gpu=gpu)

    assert (run.failure()["cause"], run.wait_for_a_start()) == ("gpu", [spare])
    causes = [failure["cause_code"] for failure in local.json("report")["failures"]]
    assert causes == ["script", "gpu-contained", "gpu"]
    assert "Xid 92" in local.cli("status").stdout
    assert "Xid 79" in local.json("why")["last_failure"]["summary"]
    (found, *_) = local.json("rdma-check", "--run", "mesh", status=4)["findings"]
    assert (found["hosts"], "Xid 79" in found["message"]) == (home, True)
    metrics = local.cli("metrics").stdout
    assert 'meshctl_alarms_total{code="xid",run="mesh"} 4.0' in metrics
    assert 'meshctl_explained_failures_total{cause="gpu",run="mesh"} 1.0' in metrics
    eventually(lambda: "Xid 92" in (local.folder / "notified").read_text())


def test_alarms_are_journalled_once_through_a_change_of_supervisor(local, nvml, run):
    gpu = gpu_of(local, run.hosts[0])
    nvml.xid(92, gpu=gpu)
    local.wait_event("alarm", xid=92)
    os.kill(local.events("supervisor_started")[0]["pid"], signal.SIGKILL)
    nvml.xid(68, gpu=gpu)

    assert local.wait_event("alarm", xid=68)["epoch"] == 2
    assert [alarm["xid"] for alarm in local.events("alarm")] == [92, 68]
    assert local.events("replica_failed") == []


def test_a_restart_waits_for_the_old_workers_gpu_memory(local, nvml, run):
    gpu = gpu_of(local, run.hosts[0])
    nvml.hold(run.workers[0]["pid"], 8 << 30, gpu=gpu)
    nvml.set(gpu=gpu, lingering=1)
    nvml.xid(63, gpu=gpu)  # whose alarm comes only after a reading, which has seen the holder
    local.wait_event("alarm", xid=63)
    run.order("die")
    local.wait_event("replica_starting", 2)
    nvml.xid(62, gpu=gpu)
    local.wait_event("alarm", xid=62)
    assert len(local.events("replica_started")) == 1

    nvml.set(gpu=gpu, lingering=0)

    assert run.wait_for_a_start() == [local.events("alarm")[0]["host"]]


@pytest.mark.long
def test_a_restart_goes_ahead_and_says_so_if_the_memory_is_never_freed(local, nvml, run):
    gpu, pid = gpu_of(local, run.hosts[0]), run.workers[0]["pid"]
    nvml.hold(pid, 8 << 30, gpu=gpu)
    nvml.set(gpu=gpu, lingering=1)
    nvml.xid(63, gpu=gpu)
    local.wait_event("alarm", xid=63)
    run.order("die")
    run.wait_for_a_start()
    assert f"process {pid} still holds 8 GiB" in local.events("notice")[-1]["message"]
