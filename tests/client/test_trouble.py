"""The owner, the guard and the commands, when the disk or a run's files are in trouble."""

import os
import shutil
import signal
import subprocess

import psutil
import pytest

from meshctl.allocators.local import LocalAllocator
from meshctl.config.load import load
from meshctl.report import timeline
from meshctl.store import events as ev
from meshctl.store import outcome
from meshctl.store.runfolder import RunFolder
from tests.site import eventually, send

SLEEP = {"command": "sleep 1000"}


@pytest.fixture
def small_disk(local, needs):
    needs(os.geteuid() != 0 and "mounting a small disk needs root")
    local.home.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", local.home], check=True)
    yield
    local.close()
    subprocess.run(["umount", "--lazy", local.home], capture_output=True)


def test_an_end_survives_a_full_disk_and_reaches_the_journal_later(local, small_disk):
    folder = RunFolder.create(load({}))
    subprocess.run(["cp", "/dev/zero", local.home / "filler"], capture_output=True)
    outcome.write(folder, ev.Ended("failed", 1, "why\udcff", "é" * 10_000 + "the error"))
    assert outcome.read(folder).detail.endswith("the error")
    local.cli("down", "mesh")
    assert (local.status()["state"], local.status()["cause"]) == ("failed", "why?")
    (local.home / "filler").unlink()
    local.cli("down", "mesh")
    assert [event["cause"] for event in local.events("ended")] == ["why?"]


def test_commands_find_a_supervisor_that_the_journal_lacks(local, small_disk):
    local.cli("up", local.config(mesh={"replicas": 1, "spares": 2}, trainer=SLEEP), "--detach")
    local.wait_event("replica_started")
    first = psutil.Process(local.status()["supervisor"]["pid"])
    with (local.run_dir() / "events.jsonl").open("ab") as journal:  # leave no room in its last page
        journal.write(b"\n" * (-journal.tell() % 4096))
    subprocess.run(["cp", "/dev/zero", local.home / "filler"], capture_output=True)
    first.kill()

    eventually(lambda: local.cli("inject", "mesh", "kill", status=None).returncode == 0)

    assert (local.status()["state"], len(local.events("supervisor_started"))) == ("running", 1)
    local.cli("down", "mesh")
    assert "The journal may lack" in outcome.read(RunFolder(local.run_dir())).detail


def test_an_unmounted_disk_is_no_deletion(local, small_disk):
    kept, deleted = RunFolder.create(load({})), RunFolder.create(load({"name": "other"}))
    shutil.rmtree(deleted.path.parent)
    assert (kept.is_deleted(), deleted.is_deleted()) == (False, True)
    subprocess.run(["umount", local.home], check=True)
    assert not kept.is_deleted()


def test_the_owner_of_a_deleted_run_releases_it(local):
    up = local.start_cli("up", local.config(trainer=SLEEP))
    local.wait_event("replica_started")
    shutil.rmtree(local.run_dir(), ignore_errors=True)
    _, progress = up.communicate(timeout=60)
    assert (up.returncode, "was deleted" in progress) == (1, True), progress
    local.assert_nothing_left()


def test_the_owner_and_its_guard_outlive_errors(local):
    up = local.start_cli("up", local.config(trainer=SLEEP))
    local.wait_event("replica_started")
    lease, aside = local.run_dir() / "lease", local.folder / "aside"
    guard_log, journal = local.run_dir() / "logs" / "guard.log", local.run_dir() / "events.jsonl"
    journal.rename(local.folder / "journal")
    journal.symlink_to(journal)  # every call on it fails, as on a stale handle
    lease.rename(aside)
    assert any("cannot read the run's folder" in line for line in up.stderr)
    eventually(lambda: "could not renew" in guard_log.read_text(), "a failed renewal")
    stamp = aside.read_bytes()
    aside.rename(lease)
    (local.folder / "journal").rename(journal)
    eventually(lambda: lease.read_bytes() != stamp, "a renewal")
    local.cli("down", "mesh")
    assert up.wait(30) == 130


def test_the_guard_releases_the_jobs_while_the_lease_is_stuck(local):
    up = local.start_cli("up", local.config(trainer=SLEEP))
    local.wait_event("replica_started")
    agent = psutil.Process(local.status()["hosts"][0]["agent_pid"])
    os.mkfifo(local.folder / "fifo")  # which blocks whoever opens it to read
    (local.folder / "fifo").rename(local.run_dir() / "lease")
    up.kill()
    agent.wait(60)


def test_a_silent_supervisor_means_unknown(local):
    local.cli("up", local.config())
    send(signal.SIGSTOP, local.processes())
    os.utime(local.run_dir() / "epochs" / "1", (1, 1))
    status = local.status()
    assert (status["state"], "no supervisor answers" in status["cause"]) == ("unknown", True)


def test_down_releases_a_run_whose_files_are_damaged(local):
    local.cli("up", local.config())
    for path in ("run.json", "events.jsonl", *local.run_dir().glob("jobs/*.json")):
        (local.run_dir() / path).write_bytes(b"null")
    assert "cannot read the run" in local.cli("status", status=2).stderr
    local.cli("down", "mesh")
    local.assert_nothing_left()


def test_a_reused_pid_is_left_alone(local):
    local.cli("up", local.config(trainer={"command": "true"}))
    other = local.start("sleep", "1000", start_new_session=True)
    (record,) = local.run_dir().glob("jobs/*.json")
    record.write_text(f'{{"machine": "{os.uname().nodename}", "pid": {other.pid}, "hosts": []}}')
    allocator = LocalAllocator(local.run_dir())
    allocator.cancel([record.stem], force=True)
    assert (allocator.status([record.stem])[record.stem].phase, other.poll()) == ("ended", None)


def test_no_time_is_negative_when_a_clock_is_an_hour_behind():
    events = [
        ev.Created("mesh", time=10_000),
        ev.ReplicaStarting(0, 0, time=6401, epoch=1),
        ev.ReplicaFailed(0, "exit", "n1", 0, "exited", since=2810, time=6411, epoch=1),
    ]
    built = timeline.build(events, 6420)
    assert (built.seconds, built.failures[0].began - built.start) == (10, 10)
