import contextlib
import json
import shutil
import sys

import pytest

from tests.site import eventually, frozen, named


def stages(report):
    return {stage["name"]: stage["verdict"] for stage in report["stages"]}


def notable(report):
    found = (each for each in report["findings"] if each["severity"] != "info")
    return {(each["code"], each["severity"], *each["hosts"]) for each in found}


def script(site, body):
    site.write("site-check", f"#!/bin/sh\n{body}\n").chmod(0o755)
    return "./site-check"


def test_each_stage_has_a_verdict_and_what_did_not_run_is_untested(local):
    report = local.json("rdma-check", env={"CUDA_VISIBLE_DEVICES": ""})
    assert list(stages(report)) == ["host", "gpu", "fabric", "collective"]
    assert stages(report)["host"] in ("pass", "warn")  # this machine's own disks are judged
    assert stages(report)["gpu"] == stages(report)["collective"] == "untested"
    assert report["collective"] is None


def test_a_site_check_fails_its_host_in_its_own_words(local):
    command = script(local, '[ "$MESHCTL_HOST" != local1 ] || { echo "fan 3 <b>" >&2; exit 3; }')
    config = local.config(mesh={"hosts_per_replica": 2}, health={"command": command})
    report = local.json("rdma-check", config, "--html", "page.html", status=4)
    (found,) = (each for each in report["findings"] if each["severity"] == "fail")
    assert (found["code"], found["stage"], found["hosts"]) == ("site-check", "host", ["local1"])
    assert found["message"] == "./site-check exited with status 3: fan 3 <b>"
    assert (stages(report)["host"], stages(report)["fabric"]) == ("fail", "pass")
    assert local.status("mesh.check")["cause"] == "the host check failed"
    assert "fan 3 &lt;b&gt;" in (local.folder / "page.html").read_text()


@pytest.mark.parametrize(
    ("command", "message"),
    [("sleep 600", "sleep 600 ran out of time"), ("no-such-check", "could not start")],
)
def test_a_site_check_that_hangs_or_is_missing_fails(local, command, message):
    config = local.config(health={"command": command}, recovery={"start_timeout": 8})
    assert message in local.json("rdma-check", config, status=4)["findings"][0]["message"]
    local.assert_nothing_left()


def test_a_site_check_that_is_not_beside_the_config_is_pointed_out_before_any_job(local):
    config = local.config(health={"command": "./site-chek"})
    assert "./site-chek is no executable file" in local.cli("up", config, "--dry-run").stderr


def test_a_check_of_a_live_run_tells_the_site_check_and_leaves_the_workers_hosts_alone(local):
    health = {"command": script(local, 'echo "${MESHCTL_BUSY-unset}" >> told'), "collective": "on"}
    bare = local.folder / "bare"
    local.run(sys.executable, "-m", "venv", "--without-pip", bare)
    command = [f"{bare}/bin/python", "-c", "import time; time.sleep(600)"]
    local.cli("up", local.config(health=health, trainer={"command": command}), "--detach")
    local.wait_event("replica_started")
    report = local.json("rdma-check", "--run", "mesh")
    assert (local.folder / "told").read_text().split() == ["unset", "1"]
    assert report["stages"][-1]["summary"] == "every host is at work, or has failed"
    first = (local.run_dir() / "checks" / "1.json").read_text()
    assert "no all_reduce was tried: the workers' Python has no torch.distributed" in first


@contextlib.contextmanager
def mounted(lab, node, path, *options):
    lab("exec", "--root", "--on", node, "mount", "-t", "tmpfs", *options, "scratch", path)
    try:
        yield
    finally:
        lab("exec", "--root", "--on", node, "umount", "--lazy", path)


@contextlib.contextmanager
def stalled(lab, node, path):
    lab("exec", "--root", "--on", node, "bindfs", path, path)
    (daemon,) = named("bindfs", lab.processes_on(node))
    try:
        with frozen(daemon.pid):
            yield
    finally:
        lab("exec", "--root", "--on", node, "umount", "--lazy", path)


def test_each_faulty_host_is_swapped_for_its_own_fault_and_no_other_is_blamed(slurm, needs):
    needs(not shutil.which("bindfs") and "no bindfs")
    lab, scratch, data = slurm.lab, slurm.folder / "scratch", slurm.folder / "data"
    slurm.run("mkdir", scratch, data)
    config = slurm.config(
        mesh={"hosts_per_replica": 3, "spares": 3},
        health={
            "command": script(slurm, '[ "$MESHCTL_HOST" != node4 ]'),
            "paths": ["scratch", "data"],
        },
        trainer={"command": "hostname"},
    )
    with mounted(lab, "node2", scratch, "-o", "size=1m"), stalled(lab, "node3", data):
        lab("exec", "--on", "node2", "sh", "-c", f"cat /dev/zero > {scratch}/filler", check=False)
        output = slurm.cli("up", config).stdout
    assert sorted(line.split()[-1] for line in output.splitlines()) == ["node1", "node5", "node6"]
    assert notable(json.loads((slurm.run_dir() / "checks" / "1.json").read_text())) == {
        ("disk-full", "fail", "node2"),
        ("path-stalled", "fail", "node3"),
        ("site-check", "fail", "node4"),
    }
    assert [host["name"] for host in slurm.json("hosts")["hosts"]] == ["node2", "node3", "node4"]
    slurm.assert_nothing_left()


def test_a_process_that_an_earlier_job_left_spinning_is_named(slurm):
    lab = slurm.lab
    lab("exec", "--root", "--on", "node2", "sh", "-c", "sha1sum /dev/zero >/dev/null 2>&1 &")
    (spinner,) = eventually(lambda: named("sha1sum", lab.processes_on("node2")))
    try:
        spinner.nice(-20)  # so that it has a CPU to itself, however busy the machine is
        eventually(lambda: spinner.cpu_times().user > 5)
        report = slurm.json("rdma-check", "--nodes", "node[1-2]", "--set", "health.collective=off")
    finally:
        spinner.kill()
    assert notable(report) == {("stray-load", "warn", "node2")}
    assert "sha1sum (process" in report["findings"][0]["message"]
