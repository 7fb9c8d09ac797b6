"""Real memory kills, full disks and stalled mounts during a run, and a GPU that is given up."""

import re
import shutil

import pytest

from tests.health.watched import Watched
from tests.labs.disks import SharedDisk, small_disks
from tests.labs.nvml import Nvml
from tests.site import eventually, supervisor_on

TWO_AND_A_SPARE = {"hosts_per_replica": 2, "spares": 1}


def test_a_memory_kill_is_named_and_costs_no_host_and_a_plain_sigkill_is_not_one(slurm):
    run = Watched(slurm, mesh={"spares": 1}, slurm={"mem": "400M"})
    home = run.hosts
    for order in ("hog", "hog_in_a_loader", "hog"):
        run.order(order)
        failure = run.failure()
        assert (failure["cause"], failure["host"]) == ("memory", home[0])
        assert re.search(r"lack of memory \(limit 400 MiB, peak 4\d\d", failure["summary"])
        assert run.wait_for_a_start() == home
    assert slurm.json("why")["last_failure"]["cause"] == "memory"

    run.order("die")

    assert run.failure()["cause"] == "unknown"
    assert run.wait_for_a_start() == home
    assert [(a["host"], a["code"]) for a in slurm.events("alarm")] == [(home[0], "memory-kill")] * 3
    run.assert_no_host_is_blamed()


def test_an_agent_that_is_killed_for_memory_is_explained_by_its_keeper(slurm):
    """The supervisor goes with it, so its successor must read what the keeper has left."""
    setup = supervisor_on("node1")
    run = Watched(slurm, mesh={"spares": 1}, slurm={"mem": "400M"}, setup=setup)
    (host,), spare = run.hosts, run.spare()
    (agent,) = slurm.events("host_joined", host=host)
    slurm.lab("exec", "--on", host, "choom", "--pid", agent["agent_pid"], "--adjust", 1000)

    run.order("hog")

    assert "limit 400 MiB" in slurm.wait_event("alarm", host=host, number=0)["message"]
    assert run.wait_for_a_start() == [spare]
    assert slurm.json("why")["last_failure"]["cause"] == "memory"
    assert run.history() == []


def test_a_full_disk_moves_the_replica_only_if_other_hosts_have_room(slurm):
    with small_disks(slurm, "data") as fill:
        run = Watched(slurm, mesh=TWO_AND_A_SPARE)
        (first, full), spare = run.hosts, run.spare()
        run.order("save", rank=1)
        failure = run.failure()
        assert (failure["cause"], failure["host"]) == ("local-disk", full)
        assert f"the disk of {slurm.folder}/data is full" in failure["summary"]
        assert run.wait_for_a_start() == [first, spare]
        assert [alarm["host"] for alarm in slurm.status()["alarms"]] == [full]

        fill(first)
        run.order("save", rank=1)

        assert run.failure()["cause"] == "disk"
        assert run.wait_for_a_start() == [first, spare]
        run.assert_no_host_is_blamed()


@pytest.fixture
def data_disk(slurm, needs):
    needs(not shutil.which("bindfs") and "no bindfs")
    with SharedDisk(slurm, slurm.folder / "data") as disk:
        yield disk


@pytest.mark.long
def test_a_stalled_mount_explains_the_hang_on_its_host_and_on_all_blames_none(slurm, data_disk):
    run = Watched(slurm, mesh=TWO_AND_A_SPARE, recovery={"hang_timeout": "18s"})
    (first, stalled), spare = run.hosts, run.spare()
    with data_disk.stalled(stalled):
        failure = run.failure()
        assert (failure["kind"], failure["cause"]) == ("hang", "local-disk")
        assert (failure["host"], failure["rank"]) == (stalled, 1)
        assert f"{slurm.folder}/data does not answer" in failure["summary"]
        assert run.wait_for_a_start() == [first, spare]
        assert {alarm["host"] for alarm in slurm.events("alarm")} == {stalled}
    slurm.wait_event("alarm", host=stalled, is_over=True)

    with data_disk.stalled():
        failure = run.failure()

    assert (failure["kind"], failure["cause"], failure["host"]) == ("hang", "disk", "")
    assert run.wait_for_a_start() == [first, spare]
    run.assert_no_host_is_blamed()


def test_a_fatal_xid_moves_the_replica_and_counts_against_the_host(slurm):
    nvml = Nvml(slurm.folder, gpus=1, one_machine=False)
    sections = {"mesh": {"spares": 1}, "slurm": {"gpus_per_node": 1}}
    run = Watched(slurm, env=nvml.env(grant=False), **sections)
    (unfit,), spare = run.hosts, run.spare()
    eventually(lambda: nvml.is_watched(host=unfit))

    nvml.xid(79, host=unfit)

    failure = run.failure()
    assert (failure["cause"], failure["host"]) == ("gpu", unfit)
    assert "Xid 79" in failure["summary"]
    assert run.wait_for_a_start() == [spare]
    assert eventually(run.history) == [unfit]
