"""Troubles in the SLURM lab that are no fault of the workers', and must cost them no step."""

import os
import shutil
import signal
import time

import psutil
import pytest

from tests.site import Training, eventually, frozen, supervisor_on

TIMEOUT = 3
QUICK = {"host_timeout": TIMEOUT}
OUTAGE = 3 * TIMEOUT


def training_on(site, nodes, supervisor="node1", *, replicas=2, **sections):
    mesh = {"replicas": replicas, "spares": nodes - replicas}
    return Training(
        site,
        timeout=3,
        mesh=mesh,
        slurm={"nodelist": f"node[1-{nodes}]"},
        setup=supervisor_on(supervisor),
        recovery=QUICK,
        lighthouse={},
        **sections,
    ).start()


def harm(site):
    return [e for kind in ("host_lost", "replica_failed", "state_lost") for e in site.events(kind)]


def kill(site, process):
    os.kill(site.lab.pid_on(process["host"], process["pid"]), signal.SIGKILL)


@pytest.mark.long
def test_a_supervisor_that_hears_nobody_judges_nobody(slurm):
    training = training_on(slurm, 3, supervisor="node3")

    with slurm.lab.unplugged("node1", "node2", "node3"):
        notice = slurm.wait_event("notice")
        time.sleep(OUTAGE - TIMEOUT)

    assert "may be the one that is cut off" in notice["message"]
    training.train_for(2 * TIMEOUT)
    assert harm(slurm) == []
    training.finish()


@pytest.mark.long
def test_the_only_replica_outlives_a_cut_spare_that_has_the_supervisor(slurm):
    training = training_on(slurm, 2, supervisor="node2", replicas=1)

    with slurm.lab.unplugged("node2"):
        assert slurm.wait_event("supervisor_started", epoch=2)["host"] == "node1"
        slurm.wait_event("host_lost", host="node2")
        training.wait_full_strength()

    slurm.wait_event("host_joined", 2, host="node2")
    assert slurm.events("replica_failed") == []
    training.finish()


def test_a_replica_that_is_cut_off_with_the_lighthouse_does_not_train_alone(slurm):
    training = training_on(slurm, 2)
    lighthouse = slurm.status()["lighthouse"]["host"]

    with slurm.lab.unplugged(lighthouse):
        cut_at = time.time()
        time.sleep(OUTAGE)
        steps = [c for r in (0, 1) for c in training.commits(r) if c["time"] > cut_at + 1]

    assert steps == []
    training.wait_full_strength()
    assert harm(slurm) == []
    training.finish()


def test_most_hosts_can_really_die(slurm):
    training = training_on(slurm, 3, supervisor="node3")
    before = len(training.commits(0))

    for node in ("node2", "node3"):
        slurm.lab.power_off(node)

    for node in ("node2", "node3"):
        slurm.wait_event("host_lost", host=node)
    lost_at = time.time()
    eventually(lambda: training.commits(0)[-1]["time"] > lost_at, "the survivor's next step")
    assert len({commit["pid"] for commit in training.commits(0)[before - 1 :]}) == 1
    slurm.lab.mend()
    training.finish()


@pytest.mark.long
def test_failures_are_recovered_while_the_disk_is_out_and_the_journal_catches_up(slurm, disk):
    training = training_on(slurm, 3)
    for outage in (disk.stalled("node1"), disk.failing()):
        with outage:
            training.train_for(1.5 * TIMEOUT)
    assert harm(slurm) == []
    assert len(slurm.events("supervisor_started")) == 1
    status = slurm.status()
    spare = next(host["name"] for host in status["hosts"] if host["role"] == "spare")

    with disk.stalled():
        for process in (status["workers"][0], status["supervisor"], status["workers"][1]):
            kill(slurm, process)
            training.train_for(1)
        slurm.lab.power_off(spare)  # with the lighthouse
        training.train_for(1)
        assert harm(slurm) == []

    slurm.wait_event("host_lost", host=spare)
    assert [event["replica"] for event in slurm.events("replica_failed")] == [0, 1]
    assert [replica["restarts"] for replica in slurm.status()["replicas"]] == [1, 1]
    slurm.lab.mend()
    training.finish()


def test_a_hung_controller_holds_up_no_take_over(slurm):
    training = training_on(slurm, 2)
    status = slurm.status()

    with frozen(slurm.lab.controller()):
        for process in (status["supervisor"], status["workers"][1]):
            kill(slurm, process)
        slurm.wait_event("replica_joined", 3)
        assert slurm.status()["state"] == "running"

    training.finish()


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_rank_never_runs_twice_while_its_agent_is_frozen(local, replicas):
    """A replica that shares its state is started elsewhere, and one that does not is waited for."""
    training = Training(
        local, mesh={"replicas": replicas, "spares": 2}, recovery=QUICK, lighthouse={}
    ).start()
    status = local.status()
    (agent,) = (host["agent_pid"] for host in status["hosts"] if host["role"] == "replica_0")

    with frozen(agent):
        local.wait_event("notice" if replicas == 1 else "replica_joined", 1 if replicas == 1 else 3)
        assert psutil.Process(status["workers"][0]["pid"]).status() == psutil.STATUS_STOPPED

    training.train_for(1)
    assert len(local.events("replica_failed")) == replicas - 1
    training.finish()


def test_a_silent_owner_has_owner_timeout(local):
    recovery = {"owner_timeout": 6}
    up = local.start_cli("up", local.config(trainer={"command": "sleep 1000"}, recovery=recovery))
    local.wait_event("replica_started")
    (guard,) = local.processes("meshctl.client.lease")

    with frozen(guard.pid):
        ended = local.wait_event("ended")

    assert ended["cause"] == "the process that owns the run has been silent for 6.0s"
    assert up.wait(60) == 130


def test_a_run_whose_folder_is_deleted_frees_its_hosts(local):
    local.cli("up", local.config(trainer={"command": "sleep 1000"}), "--detach")
    local.wait_event("replica_started")
    shutil.rmtree(local.run_dir(), ignore_errors=True)
    local.assert_nothing_left()


def test_healthy_workers_get_time_to_save_when_the_run_fails(local):
    local.write(
        "save.py",
        "import os, pathlib, signal, sys, time, meshctl\n"
        "def save(*_): time.sleep(3); pathlib.Path('saved').touch(); sys.exit()\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "meshctl.progress(1); signal.pause()\n",
    )
    sections = {"mesh": {"replicas": 2}, "recovery": {"max_restarts": 0}}
    up = local.start_cli("up", local.config(trainer={"command": "python save.py"}, **sections))
    local.wait_event("replica_joined", 2)
    local.cli("inject", "mesh", "kill", "--replica", "1")
    assert (up.wait(60), (local.folder / "saved").exists()) == (1, True)


def test_a_worker_gets_one_sigterm_however_many_want_it_stopped(local):
    local.write(
        "save.py",
        "import pathlib, signal, sys, time, meshctl\n"
        "def save(*_):\n"
        "    signal.signal(signal.SIGTERM, signal.SIG_DFL)\n"
        "    time.sleep(1); pathlib.Path('saved').touch(); sys.exit()\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "meshctl.progress(1); signal.pause()\n",
    )
    local.cli("up", local.config(trainer={"command": "python save.py"}), "--detach")
    local.wait_event("replica_joined")
    local.cli("inject", "mesh", "cancel-job")
    local.assert_nothing_left()
    assert (local.folder / "saved").exists()
