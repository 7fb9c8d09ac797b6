"""The scenarios of `make gpu`: on CUDA and NCCL there, and elsewhere rehearsed on CPU and gloo."""

import json
import re
import shutil
import time

import pytest

from tests.site import PROGRAMS, ROOT, Training, eventually

pytestmark = pytest.mark.slow

BACKENDS = {"cuda": "nccl", "cpu": "gloo"}
RESTARTS = 2
KILLS = 10
REJOIN_SECONDS = 40  # twice gpu_replica.py's collective timeout
# NCCL's watchdog ends a process a minute after the error that it saw.
SECONDS_AFTER_KILLS = {"cuda": 120, "cpu": 3}
# These stages have scenarios of their own, so that a fault in them does not hide all others.
UNCHECKED = {"gpu_test": False, "collective": "off"}


def trainer(site, program, *arguments):
    for name in (program, "one_gpu.py"):
        shutil.copy(PROGRAMS / name, site.folder)
    return {"command": ["python", program, *arguments]}


def start_ddp(site, device, *arguments, ranks):
    ddp = trainer(site, "gpu_ddp.py", device, BACKENDS[device], *arguments)
    config = site.config(mesh={"hosts_per_replica": ranks}, trainer=ddp, health=UNCHECKED)
    site.cli("up", config, "--detach")


def start_replicas(site, device, backend, *arguments, replicas):
    replica = trainer(site, "gpu_replica.py", device, backend, *arguments)
    training = Training(site, mesh={"replicas": replicas}, trainer=replica, health=UNCHECKED)
    site.cli("up", training.config, "--detach")
    wait_for(site, lambda: last_commits(training, replicas), "a step of all replicas")
    assert {commit["device"] for commit in last_commits(training, 0)} == {device}
    return training


def last_commits(training, participants):
    """Each replica's, or none until each has one in which at least so many took part."""
    last = [commit for r in range(training.mesh["replicas"]) for commit in training.commits(r)[-1:]]
    enough = [commit for commit in last if commit["participants"] >= participants]
    return last if len(enough) == training.mesh["replicas"] else []


def wait_for(site, check, what, *, killed=(), timeout=120):
    """Gives up as soon as the run ends, or any replica fails but those that were killed."""

    def check_a_sound_run():
        failures = site.events("replica_failed")
        unplanned = [f"replica {f['replica']}: {f['summary']}" for f in failures[len(killed) :]]
        assert not unplanned, f"{unplanned[0]}, in the wait for {what}"
        assert [failure["replica"] for failure in failures] == list(killed[: len(failures)])
        assert not site.events("ended"), f"the run ended before {what}: {site.events('ended')}"
        return check()

    return eventually(check_a_sound_run, what, timeout)


def assert_patches_applied(site, name="mesh"):
    """A patch that meets an error, as in a call to CUDA, only warns."""
    logs = site.run_dir(name).glob("logs/replica*.log")
    told = [log.read_text(errors="replace") for log in logs]
    told += [notice["message"] for notice in site.events("notice", name)]
    warnings = re.findall(r"the patch '.*", "\n".join(told))
    assert not warnings, warnings[0]


def finish(site):
    site.cli("down", "mesh")
    assert_patches_applied(site)
    site.assert_nothing_left()


def check_stage(site, name, verdict, *settings):
    """The report of a check in which that stage has that verdict."""
    overrides = [word for setting in settings for word in ("--set", setting)]
    done = site.cli("rdma-check", "--json", *overrides, status=None)
    assert done.stdout, done.stderr
    report = json.loads(done.stdout)
    (stage,) = (stage for stage in report["stages"] if stage["name"] == name)
    assert stage["verdict"] == verdict, f"{stage['summary']}: {report['findings']}"
    assert done.returncode == 0, report["findings"]
    site.assert_nothing_left()
    return report


def test_the_gpu_stage(local, device):
    verdict = "pass" if device == "cuda" else "untested"
    check_stage(local, "gpu", verdict, "health.collective=off")


def check_collective(site, device, hosts):
    settings = [f"mesh.hosts_per_replica={hosts}", "health.gpu_test=false"]
    if device == "cpu":  # with a GPU it is on by default
        settings.append("health.collective=on")
    collective = check_stage(site, "collective", "pass", *settings)["collective"]
    assert (len(collective["hosts"]), collective["ranks"]) == (hosts, hosts)
    return collective


@pytest.mark.long
def test_the_collective_stage_on_one_host(local, device):
    assert check_collective(local, device, hosts=1)["backend"] == BACKENDS[device]


@pytest.mark.long
def test_the_collective_stage_on_hosts_that_share_the_device(local, device):
    collective = check_collective(local, device, hosts=2)
    assert collective["backend"] == "gloo"
    assert collective["transports"]
    assert collective["gbps"] > 0


@pytest.mark.long
def test_the_starter_alone(local, device):
    starter = {"command": "python -m meshctl.train.starter"}
    config = local.config(trainer=starter, lighthouse={"min_replicas": 1}, health=UNCHECKED)
    output = local.cli("up", config).stdout
    assert local.events("prepared")[0]["backend"] == BACKENDS[device]
    assert re.search(r"step  200  loss 2\.\d+  replicas 1", output), output
    assert not local.events("replica_failed")
    assert_patches_applied(local)


@pytest.mark.long
def test_the_demo(local, device):
    """With every default, the check's too. Its replicas share the device, and so get gloo."""
    output = local.cli("up", ROOT / "configs" / "local.yaml").stdout
    assert local.events("prepared", "demo")[0]["backend"] == "gloo"
    assert len(re.findall(r"step  200  loss 2\.\d+  replicas 2", output)) == 2, output
    assert not local.events("replica_failed", "demo")
    assert_patches_applied(local, "demo")


@pytest.mark.long
def test_a_killed_worker_loads_its_last_step_from_memory(local, device):
    command = ["python", str(ROOT / "examples/fsdp_checkpoints.py"), "--steps", "1000000"]
    local.cli("up", local.config(trainer={"command": command}, health=UNCHECKED), "--detach")
    assert local.wait_event("prepared")["backend"] == BACKENDS[device]
    step = wait_for(local, lambda: local.status()["replicas"][0]["step"], "a step")
    local.cli("inject", "mesh", "kill")
    loaded = local.wait_event("checkpoint_loaded")
    assert (loaded["source"], loaded["step"] >= step - 1) == ("memory", True)
    assert local.wait_event("replica_joined", 2)["step"] == loaded["step"] + 1
    local.cli("down", "mesh")
    assert local.events("checkpoint_written")[-1]["step"] > loaded["step"]


@pytest.mark.long
def test_restarts_are_warm(local, device):
    def starts(incarnation):
        paths = list(local.folder.glob(f"start.{incarnation}.*"))
        return len(paths) == 2 and [json.loads(path.read_text()) for path in paths]

    start_ddp(local, device, ranks=2)
    for kills in range(RESTARTS + 1):
        if kills:
            local.cli("inject", "mesh", "kill", "--replica", "0", "--rank", kills % 2)
        found = wait_for(local, lambda n=kills: starts(n), "a first step", killed=[0] * kills)
        assert found == [{"is_warm": True, "device": device, "ranks": 2}] * 2
    finish(local)


def test_why_names_the_rank_and_the_line_of_a_hang(local, device):
    planted = local.folder / "planted"
    start_ddp(local, device, "--hang", "1", ranks=3)
    line = wait_for(local, lambda: planted.exists() and planted.read_text(), "the hang")

    def verdict():
        found = local.json("why")
        print(found["verdict"], found["summary"])  # for the report, if none is the right one
        return found["verdict"] == "hung" and found

    found = wait_for(local, verdict, "the verdict `hung`", timeout=30)
    named = [(culprit["rank"], culprit["where"]) for culprit in found["culprits"]]
    assert named == [(1, f"main (gpu_ddp.py:{line})")], found["summary"]
    assert "has not entered all_reduce" in found["summary"]  # which only the flight recorder tells
    finish(local)


def assert_straggler(site, replica, rank):
    """On a GPU every host spends its step waiting for its device. Only events tell them apart."""

    def straggling():
        assert_patches_applied(site)
        return site.events("straggling")

    told = wait_for(site, straggling, "a straggler")[0]
    named = [(culprit["replica"], culprit["rank"]) for culprit in told["culprits"]]
    assert (told["cause"], named) == ("compute", [(replica, rank)]), told["summary"]


@pytest.mark.long
def test_timed_waits_name_a_slow_rank(local, device):
    start_ddp(local, device, "--slow", "1", ranks=2)
    assert_straggler(local, replica=0, rank=1)
    finish(local)


@pytest.mark.long
def test_timed_waits_name_a_slow_replica(local, device):
    start_replicas(local, device, BACKENDS[device], "--slow", "1", replicas=2)
    assert_straggler(local, replica=1, rank=0)
    finish(local)


def kill_and_rejoin(training, killed):
    """Kill the last of `killed`, and return its first commit at full strength afterwards."""
    site, victim = training.site, killed[-1]
    old_pid = training.commits(victim)[-1]["pid"]
    site.cli("inject", "mesh", "kill", "--replica", victim)

    def rejoined():
        last = last_commits(training, training.mesh["replicas"])
        return last and last[victim]["pid"] != old_pid and last[victim]

    what = f"replica {victim} to rejoin"
    return wait_for(site, rejoined, what, killed=killed, timeout=REJOIN_SECONDS)


@pytest.mark.long
def test_a_killed_replica_heals_on_the_device(local, device):
    """Over gloo, so that it does not rest on the survival of kills under NCCL."""
    training = start_replicas(local, device, "gloo", "--rdma-transport", replicas=2)
    commit = kill_and_rejoin(training, [0])
    assert (commit["device"], commit["channel"] in ("memory", "tcp")) == (device, True)
    finish(local)
    training.assert_consistent()


@pytest.mark.long
def test_the_first_quorum_heals_beside_the_backends_collectives(local, device):
    """torchft begins by healing all from one, which serves its state while it is in all_reduce."""
    training = start_replicas(local, device, BACKENDS[device], "--rdma-transport", replicas=2)
    assert {commit["channel"] for commit in last_commits(training, 0)} & {"memory", "tcp"}
    finish(local)
    training.assert_consistent()


@pytest.mark.long
def test_survivors_outlive_kills_and_the_victims_rejoin(local, device):
    replicas, killed = 3, []
    training = start_replicas(local, device, BACKENDS[device], replicas=replicas)
    for kill in range(KILLS):
        killed.append(kill % replicas)
        kill_and_rejoin(training, killed)
    until = time.time() + SECONDS_AFTER_KILLS[device]

    def has_trained_on():
        last = last_commits(training, replicas)
        return last and min(commit["time"] for commit in last) > until

    wait_for(local, has_trained_on, "training after the kills", killed=killed)
    finish(local)
    training.assert_consistent()
