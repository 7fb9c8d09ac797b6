"""A site's prolog and epilog, slow and failing, in the lab."""

import json

import pytest

from meshctl.allocators.slurm import prolog
from tests.site import eventually

START_TIMEOUT = 4
CHECK = ("rdma-check", "--json", "--set", f"recovery.start_timeout={START_TIMEOUT}")
NODES = ("--nodes", "node[1-2]", "--set", "slurm.exclusive=false")  # no GPUs, whose tests are slow
SHOWN, UNSEEN = "PrologFlags=Alloc", ""


def passes_after_a_prolog(slurm, command, nodes, seconds=2 * START_TIMEOUT):
    """Returns what the user was told."""
    with slurm.lab.hook("prolog", f"sleep {seconds}", *nodes):
        done = slurm.run(*command)
    report = json.loads(done.stdout)
    assert (report["verdict"] != "fail", len(report["hosts"])) == (True, 2)
    assert slurm.events("host_lost", "rdma-check") == []
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "nodes", "told"),
    [
        (SHOWN, ["node1", "node2"], "SLURM's reason: Prolog"),
        (SHOWN, ["node2"], "may be in the site's prolog"),
        (UNSEEN, ["node1"], "SLURM's reason: Prolog"),
    ],
    ids=str,
)
def test_a_prolog_is_no_part_of_the_start_timeout(slurm, flags, nodes, told):
    with slurm.lab.configured(flags):
        command = [slurm.python, "-m", "meshctl", *CHECK, *NODES]
        assert told in passes_after_a_prolog(slurm, command, nodes)


@pytest.mark.long
def test_a_prolog_at_the_first_step_that_outlasts_sruns_patience(slurm):
    with slurm.lab.configured("BatchStartTimeout=1"):  # to which srun adds 10 s
        passes_after_a_prolog(slurm, [slurm.python, "-m", "meshctl", *CHECK, *NODES], ["node2"], 14)
    (output,) = slurm.run_dir("rdma-check").glob("jobs/*.out")
    assert "timed out" in output.read_text()
    log = (slurm.run_dir("rdma-check") / "logs" / "agent.node2.log").read_text()
    assert log.count("starts on node2") == 1


def test_the_prologs_of_an_existing_allocation(slurm):
    command = ["salloc", "-N2", slurm.python, "-m", "meshctl", *CHECK]
    assert "SLURM's reason: Prolog" in passes_after_a_prolog(slurm, command, [])


@pytest.mark.long
@pytest.mark.parametrize("flags", [SHOWN, UNSEEN, "PrologFlags=Alloc,NoHold"])
def test_a_prolog_of_70_seconds_with_the_usual_timeout(slurm, flags):
    with slurm.lab.configured(flags):
        command = [slurm.python, "-m", "meshctl", "rdma-check", "--json", *NODES]
        passes_after_a_prolog(slurm, command, ["node2"], 70)


@pytest.mark.parametrize(
    ("flags", "node"), [(UNSEEN, "node1"), (UNSEEN, "node2"), (SHOWN, "node2")]
)
def test_a_failing_prolog_is_named(slurm, flags, node):
    with slurm.lab.configured(flags), slurm.lab.hook("prolog", "exit 1", node):
        told = slurm.cli("rdma-check", *NODES, status=3, timeout=60).stderr
    assert f"the site's prolog failed on {node}" in told
    slurm.assert_nothing_left()


def test_a_replacements_failing_prolog_is_not_taken_for_scancel(slurm):
    config = slurm.config(
        mesh={"spares": 1},
        slurm={"exclude": "node[4-6]"},
        trainer={"command": "sleep 1000"},
        recovery={"host_timeout": 3},
    )
    slurm.cli("up", config, "--detach")
    slurm.wait_event("replica_started")
    hosts = {host["role"]: host["name"] for host in slurm.status()["hosts"]}
    (free,) = {"node1", "node2", "node3"} - set(hosts.values())
    with slurm.lab.hook("prolog", "sleep 2; exit 1", free):
        slurm.lab.power_off(hosts["spare"])
        ended = slurm.wait_event("job_ended", outcome=f"the site's prolog failed on {free}")
    assert ended["kind"] == "failed"
    assert slurm.status()["state"] == "running"


def test_nothing_waits_out_an_epilog(slurm):
    def states():
        return slurm.run("squeue", "-ho", "%T").stdout.split()

    with slurm.lab.held_in("epilog"):
        slurm.cli("up", slurm.config(trainer={"command": "true"}), timeout=60)
        assert (slurm.status()["state"], states()) == ("succeeded", ["COMPLETING"])
        slurm.cli("up", slurm.config())
        slurm.cli("down", "mesh", timeout=60)
        assert states() == ["COMPLETING"] * 2
    eventually(lambda: not states(), "the epilogs' end")


@pytest.mark.parametrize(
    ("config", "seconds"),
    [
        ("Prolog = (null)\nPrologFlags = (null)\nSrunProlog = /a", 0),
        ("Prolog = /a\nPrologFlags = Alloc,Contain", 0),
        ("Prolog = /a\nPrologFlags = Alloc,NoHold\nBatchStartTimeout = 10 sec", 300),
        ("Prolog[0]  = /a\nPrologFlags = (null)\nBatchStartTimeout = 900 sec", 900),
    ],
)
def test_how_long_a_prolog_may_run_unseen(config, seconds):
    assert prolog.unseen_seconds(config) == seconds
