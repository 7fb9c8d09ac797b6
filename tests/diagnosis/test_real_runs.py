"""Warnings, kills and stragglers, with real DDP."""

import pytest

from tests.diagnosis import paced
from tests.diagnosis.planted import PlantedHang
from tests.site import eventually

pytestmark = pytest.mark.slow


def test_a_hang_is_killed_by_its_culprit_and_why_shows_it_afterwards(local):
    hang = PlantedHang(local, "ddp", "loader-child", recovery={"hang_timeout": "3s"})
    local.cli("up", hang.config)
    (failure,) = local.events("replica_failed")
    assert (failure["kind"], failure["rank"]) == ("hang", hang.culprit)
    found = local.json("why")
    assert found["verdict"] == "hung"
    assert hang.is_named_by(found)
    assert sorted(rank for group in found["stacks"] for rank in group["ranks"]) == [0, 1, 2, 3]
    assert local.cli("why").stdout.endswith("it has succeeded since.\n")


@pytest.mark.long
def test_without_a_hang_timeout_a_sleeping_rank_is_warned_of_and_left_alone(local):
    hang = PlantedHang(local, "ddp", "sleep").start()
    warning = local.wait_event("stalled")
    assert hang.is_named_by(warning["diagnosis"])
    status = local.status()
    assert status["stall"] == warning["diagnosis"]["summary"]
    assert (status["replicas"][0]["step"], status["step_seconds"]) == (5, None)
    assert local.json("report")["seconds"]["hangs"] >= 2 * 20
    local.cli("down", "mesh")
    assert local.events("replica_failed") == []
    assert hang.is_named_by(local.json("why"))


@pytest.mark.long
def test_a_proven_deadlock_is_ended_without_a_hang_timeout(local):
    hang = PlantedHang(local, "ddp", "skip")
    local.cli("up", hang.config)
    (failure,) = local.events("replica_failed")
    assert (failure["rank"], "deadlocked" in failure["summary"]) == (hang.culprit, True)


@pytest.mark.long
def test_a_collectives_timeout_is_laid_on_the_rank_that_was_waited_for(local):
    hang = PlantedHang(local, "ddp", "sleep", trainer_keys={"env": {"COLLECTIVE_TIMEOUT": "9"}})
    local.cli("up", hang.config)
    (failure,) = local.events("replica_failed")
    assert (failure["kind"], failure["rank"]) == ("hang", hang.culprit)


@pytest.mark.long
def test_a_hang_of_all_ranks_blames_no_host(local):
    local.write(
        "all.py",
        "import os, time, meshctl\nmeshctl.progress(1)\n"
        "time.sleep(1000 * (os.environ['TORCHELASTIC_RESTART_COUNT'] == '0'))\n",
    )
    sections = {"mesh": {"hosts_per_replica": 2}, "recovery": {"hang_timeout": 2}}
    local.cli("up", local.config(trainer={"command": "python all.py"}, **sections))
    (failure,) = local.events("replica_failed")
    assert (failure["host"], failure["rank"], "look alike" in failure["summary"]) == (
        "",
        None,
        True,
    )


@pytest.mark.long
@pytest.mark.parametrize(("timeout", "failures"), [(60, 0), (1, 1)])
def test_a_phase_has_a_timeout_of_its_own(local, timeout, failures):
    arguments = f"10 0.01 --progress --evaluate 5 7 --phase {timeout}"
    local.cli("up", paced.config(local, arguments, recovery={"hang_timeout": "2s"}))
    found = local.events("replica_failed")
    assert [(f["rank"], "'evaluation'" in f["summary"]) for f in found] == [(0, True)] * failures


@pytest.mark.long
@pytest.mark.parametrize(("part", "cause"), [("data", "data"), ("backward", "compute")])
def test_a_straggler_is_named_with_its_cause(local, part, cause):
    config = paced.config(local, f"100000 0.05 --slow 2 --slow-in {part} --slow-from 30", procs=2)
    local.cli("up", config, "--detach")
    told = local.wait_event("straggling")
    assert (told["cause"], [culprit["rank"] for culprit in told["culprits"]]) == (cause, [2])
    found = local.json("why")
    assert (found["verdict"], found["culprits"][0]["host"]) == ("slow", "local1")
    shown = local.cli("status").stdout
    assert "steps/s" in shown
    assert "local1  ranks 2-3" in shown


def test_a_slow_host_is_traded_for_a_spare(local):
    arguments = "100000 0.05 --slow local1 --slow-by 2 --save-every 10"
    config = paced.config(local, arguments, spares=1, recovery={"stragglers": "replace"})
    local.cli("up", config, "--detach")
    swap = local.wait_event("swapped")
    assert (swap["old"], swap["new"], swap["reason"]) == ("local1", "local2", "it was slow")
    assert local.wait_event("replica_joined", 2)["step"] > 10
    assert local.events("replica_failed") == []


def test_a_slow_host_that_cannot_be_traded_is_said_to_stay(local):
    arguments = "100000 0.05 --slow local1 --slow-by 2 --save-every 10"
    config = paced.config(local, arguments, spares=0, recovery={"stragglers": "replace"})
    local.cli("up", config, "--detach")
    assert "local1 is slow, but stays" in local.wait_event("notice")["message"]
    assert local.events("replica_stopping") == []


@pytest.mark.long
def test_no_further_host_is_traded_for_slowness_that_follows_the_rank(local):
    arguments = "100000 0.05 --slow 1 --slow-by 2"
    config = paced.config(local, arguments, spares=2, recovery={"stragglers": "replace"})
    local.cli("up", config, "--detach")
    assert "no host is replaced" in local.wait_event("notice")["message"]
    assert len(local.events("swapped")) == 1


def test_a_loss_that_is_no_number_is_told_once(local):
    local.cli("up", paced.config(local, "60 0.01 --progress --fault 20:nan"))
    (told,) = local.events("loss_went_wrong")
    assert (told["kind"], told["rank"], told["step"]) == ("nan", 1, 20)


@pytest.mark.long
def test_a_new_supervisor_does_not_tell_of_an_old_loss_again(local):
    local.cli("up", paced.config(local, "100000 0.01 --progress --fault 20:nan"), "--detach")

    def has_progress(epoch):
        return any(
            e["epoch"] == epoch and e["steps"].get("0", 0) > 30 for e in local.events("progress")
        )

    eventually(lambda: has_progress(1))
    local.cli("inject", "mesh", "kill-supervisor")
    eventually(lambda: has_progress(2))
    assert len(local.events("loss_went_wrong")) == 1


@pytest.mark.long
@pytest.mark.parametrize("seconds", [0.01, 0.03])
def test_two_thousand_clean_steps_raise_no_alarm(local, seconds):
    arguments = f"2000 {seconds} --save-every 200 --save-seconds 2 --evaluate 1100 15"
    local.cli("up", paced.config(local, arguments, procs=2))
    assert paced.alarms(local) == []


@pytest.mark.long
def test_the_journal_grows_with_neither_ranks_nor_steps(local):
    local.write(
        "quick.py",
        "import time, meshctl\nuntil = time.time() + 3\nstep = 0\n"
        "while time.time() < until:\n"
        "    step += 1\n    meshctl.progress(step, loss=1)\n    time.sleep(0.002)\n",
    )
    mesh = {"hosts_per_replica": 2, "procs_per_host": 4}
    local.cli("up", local.config(mesh=mesh, trainer={"command": "python quick.py"}))
    records = local.events("progress")
    assert records[-1]["steps"]["0"] > 200
    assert len(records) <= records[-1]["time"] - records[0]["time"] + 3
    assert {len(record["steps"]) for record in records} <= {0, 1}


@pytest.mark.long
def test_a_slow_link_is_told_and_no_rank_is_blamed(slurm):
    config = paced.config(slurm, "100000 0.02 --width 100000")
    slurm.cli("up", config, "--detach")
    eventually(lambda: any(e["steps"].get("0", 0) > 40 for e in slurm.events("progress")))
    with slurm.lab.throttled(slurm.status()["workers"][1]["host"], "30mbit"):
        told = slurm.wait_event("straggling", cause="link")
    assert told["culprits"] == []
    slurm.cli("down", "mesh")


def test_a_pipeline_that_only_sends_and_receives_is_not_hung(local):
    local.write(
        "stages.py",
        """import time, torch, torch.distributed as dist
dist.init_process_group("gloo")
torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
for _ in range(200):
    time.sleep(0.04)
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
""",
    )
    sections = {"mesh": {"procs_per_host": 2}, "recovery": {"hang_timeout": 3}}
    local.cli("up", local.config(trainer={"command": "python stages.py"}, **sections))
    assert paced.alarms(local) == []


@pytest.mark.long
def test_an_error_right_after_a_long_wait_is_the_scripts_own(local):
    local.write(
        "prepare.py",
        """import time, torch.distributed as dist
dist.init_process_group("gloo")
time.sleep(6 * (dist.get_rank() == 0))
dist.barrier()
assert dist.get_rank() == 0, "no such shard"
time.sleep(1000)
""",
    )
    sections = {"mesh": {"procs_per_host": 2}, "recovery": {"max_restarts": 0}}
    local.cli("up", local.config(trainer={"command": "python prepare.py"}, **sections), status=1)
    (failure,) = paced.alarms(local)
    assert (failure["kind"], failure["rank"]) == ("exit", 1)
    found = local.json("why")
    assert (found["verdict"], found["culprits"][0]["where"]) == (
        "failed",
        "<module> (prepare.py:5)",
    )


def test_a_run_that_is_stopped_before_any_step_is_not_called_healthy(local):
    local.cli("up", local.config(trainer={"command": "sleep 1000"}), "--detach")
    local.wait_event("replica_started")
    local.cli("down", "mesh")
    assert local.json("why")["verdict"] == "unknown"


def test_the_hosts_of_a_lost_supervisor_and_a_lost_spare_are_named(local):
    config = local.config(trainer={"command": "sleep 1000"}, mesh={"spares": 2})
    local.cli("up", config, "--detach")
    local.wait_event("replica_started")
    old = local.status()["supervisor"]["host"]
    local.cli("inject", "mesh", "kill-supervisor")
    new = local.wait_event("supervisor_started", 2)["host"]
    (failure,) = local.json("report")["failures"]
    assert failure["cause"] == f"lost on {old}, and replaced on {new}"

    spare = min({"local1", "local2"} - {new})
    local.cli("inject", "mesh", "kill-agent", "--host", spare)
    local.wait_event("host_lost")
    assert local.json("why")["last_failure"]["summary"] == f"lost {spare}: its agent is gone"


def test_a_misspelt_script_is_told_before_any_job_and_then_in_one_line(local):
    config = local.config(trainer={"command": "python trian.py"}, recovery={"max_restarts": 0})
    assert "there is no trian.py in" in local.cli("up", config, "--dry-run").stderr
    (line,) = local.cli("up", config, status=1).stdout.splitlines()
    assert line.endswith(f"No such file or directory: '{local.folder / 'trian.py'}'")
