"""`recovery.overlap` in the SLURM lab, whose shortest time limit is a minute."""

import time

import pytest

from tests.site import Training, eventually

MOVING = {"resubmit": 1, "overlap": "40s", "checkpoint_time": "5s"}
SAVER = """\
import os, pathlib, signal, sys
import meshctl
saved = pathlib.Path('saved')
if saved.exists(): sys.exit(print('resumed in job', os.environ['SLURM_JOB_ID']))
signal.signal(signal.SIGTERM, lambda *_: sys.exit(saved.touch()))
meshctl.progress(1)
signal.pause()
"""


def job_ids(site):
    return [event["job"] for event in site.events("job_submitted")]


def extend(site, job):
    site.lab("exec", "--root", "scontrol", "update", f"JobId={job}", "TimeLimit=20")


def assert_moved(training, limits):
    """Waits for that many moves."""
    site = training.site
    each = len(site.wait_event("overlap_started")["jobs"])
    for crossed in range(1, limits + 1):
        site.wait_event("job_released", crossed * each, timeout=180)
    site.wait_event("replica_joined", 2 * (limits + 1))
    training.wait_full_strength()

    last_jobs = job_ids(site)[limits * each :]
    eventually(lambda: sorted(site.jobs()) == sorted(last_jobs), "the old jobs to go")
    status, report = site.status(), site.json("report", "mesh")
    assert {host["job"] for host in status["hosts"]} == set(last_jobs)
    services = {status["supervisor"]["host"], status["lighthouse"]["host"]}
    assert services <= {host["name"] for host in status["hosts"]}
    assert [replica["restarts"] for replica in status["replicas"]] == [0, 0]
    assert (report["failures"], report["lost_steps"], report["seconds"]["recovery"]) == ([], 0, 0)
    assert report["seconds"]["moves"] > 0
    assert site.events("time_up") == site.events("state_lost") == site.events("host_lost") == []


def test_a_run_without_checkpoints_crosses_a_time_limit(slurm):
    training = Training(slurm, slurm={"time": 1}, recovery=MOVING).start()
    slurm.wait_event("job_submitted", 2)
    for job in job_ids(slurm):  # so that a slow machine has the time to move
        extend(slurm, job)
    assert_moved(training, 1)
    training.finish()


@pytest.mark.long
@pytest.mark.parametrize(("jobs", "spares"), [("single", 0), ("per-replica", 1)])
def test_a_run_without_checkpoints_crosses_three_time_limits(slurm, jobs, spares):
    training = Training(
        slurm,
        mesh={"spares": spares},
        slurm={"time": 2, "jobs": jobs},
        recovery=MOVING | {"resubmit": 3, "overlap": "1m"},
    ).start()
    since = time.time()
    assert_moved(training, 3)
    training.train_for(slurm.events("overlap_started")[2]["ends_at"] - time.time())
    print(f"the longest pause took {training.longest_pause(since):.2f} s")
    training.finish()


@pytest.mark.long
def test_a_run_that_cannot_heal_saves_and_resumes_in_hosts_that_are_checked_already(slurm):
    slurm.write("saver.py", "import torch\n" + SAVER)
    trainer = {"command": "python saver.py"}
    done = slurm.cli("up", slurm.config(slurm={"time": 1}, trainer=trainer, recovery=MOVING))

    _, second = job_ids(slurm)
    assert f"resumed in job {second}" in done.stdout
    kinds = [event["event"] for event in slurm.events()]
    assert "check_started" not in kinds[kinds.index("time_up") :]
    assert slurm.json("report", "mesh")["failures"] == []
    (new_host,) = slurm.wait_event("job_started", job=second)["hosts"]
    log = (slurm.run_dir() / f"logs/forkserver.{new_host}.log").read_text()
    assert log.rindex("preloaded torch._dynamo") < log.rindex("ready after")
    slurm.assert_nothing_left()


@pytest.mark.long
@pytest.mark.parametrize("exclusive", [False, True], ids=["shared", "exclusive"])
def test_a_job_that_is_still_queued_at_the_limit_gets_the_freed_host(slurm, exclusive):
    slurm.write("saver.py", SAVER)
    others = ("--exclusive", "-N5", "-w", "node[2-6]", "-o", "/dev/null", "--wrap", "sleep 600")
    blocker = slurm.run("sbatch", "--parsable", *others).stdout.strip()
    eventually(lambda: slurm.run("squeue", "-hj", blocker, "-t", "R").stdout, "a full cluster")
    options, trainer = {"time": 1, "exclusive": exclusive}, {"command": "python saver.py"}
    done = slurm.cli("up", slurm.config(slurm=options, trainer=trainer, recovery=MOVING))

    _, second = job_ids(slurm)
    assert f"resumed in job {second}" in done.stdout
    assert slurm.wait_event("renewing")["kept"] == [second]
    assert [event["hosts"] for event in slurm.events("job_started")] == [["node1"]] * 2
    slurm.run("scancel", blocker)
    slurm.assert_nothing_left()


@pytest.mark.long
def test_a_move_outlives_the_cancelling_of_the_next_job_and_the_supervisors_death(slurm):
    training = Training(slurm, mesh={"replicas": 3}, slurm={"time": 1}, recovery=MOVING).start()
    slurm.wait_event("job_submitted", 2)
    old, cancelled = job_ids(slurm)
    extend(slurm, old)
    extend(slurm, cancelled)
    slurm.wait_event("replica_starting", 4)
    slurm.run("scancel", cancelled)

    extend(slurm, slurm.wait_event("job_submitted", 3)["job"])
    slurm.wait_event("supervisor_started", 2, planned=True, timeout=180)
    slurm.cli("inject", "mesh", "kill-supervisor")
    slurm.wait_event("job_released", job=old, timeout=180)
    training.wait_full_strength()
    assert slurm.events("time_up") == slurm.events("state_lost") == []
    training.finish()


@pytest.mark.long
def test_down_releases_both_allocations(slurm):
    Training(slurm, slurm={"time": 1}, recovery=MOVING).start()
    slurm.wait_event("job_started", 2)
    assert len(slurm.jobs()) == 2
    slurm.cli("down", "mesh")
    slurm.assert_nothing_left()
