"""Faults in the SLURM lab. Each must end at full strength, with equal weights at every step."""

import time

import pytest

from tests.marks import mostly_long
from tests.site import Training, eventually, supervisor_on
from tests.supervisor.soak import Soak

QUICK = {"host_timeout": "4s", "hang_timeout": "3s"}


def host_of(status, role):
    return next(host["name"] for host in status["hosts"] if host["role"] == role)


def roles(site):
    return {host["name"]: host["role"] for host in site.status()["hosts"]}


@pytest.mark.long
def test_two_replicas_of_two_hosts_train_to_the_end_through_a_kill(slurm):
    training = Training(slurm, steps=200, mesh={"hosts_per_replica": 2})
    up = slurm.start_cli("up", training.config)
    training.wait_full_strength(180)
    (victim,) = (w for w in slurm.status()["workers"] if (w["replica"], w["rank"]) == (1, 1))
    slurm.lab("exec", "--on", victim["host"], "kill", "-9", victim["pid"])

    _, progress = up.communicate(timeout=120)

    assert up.returncode == 0, progress
    assert f"replica 1 rank 1 on {victim['host']} was killed by SIGKILL" in progress
    assert [training.commits(replica, 1)[-1]["step"] for replica in (0, 1)] == [200, 200]
    assert len({commit["pid"] for commit in training.commits(0)}) == 1, "a survivor restarted"
    training.assert_consistent()
    assert slurm.jobs() == []
    slurm.assert_nothing_left()


@pytest.mark.long
def test_every_injected_fault(slurm):
    sections = {"mesh": {"spares": 1}, "slurm": {"jobs": "per-replica"}, "recovery": QUICK}
    training = Training(slurm, **sections).start()
    summaries = {
        "kill": "SIGKILL",
        "segfault": "SIGSEGV",
        "stop": "stopped by a signal",
        "hang": "no step for",
        "gil": "none of its threads ran",
        "kill-agent": "was lost",
        "cancel-job": "was lost",
    }
    for count, (fault, summary) in enumerate(summaries.items(), 1):
        slurm.cli("inject", "mesh", fault, "--replica", count % 2)
        failure = slurm.wait_event("replica_failed", count)
        assert (failure["replica"], summary in failure["summary"]) == (count % 2, True), failure
        if failure["kind"] == "hang":
            assert "ft_trainer.py" in failure["detail"], "no stacks were saved"
        training.wait_full_strength()
    for fault, event in (
        ("kill-lighthouse", "lighthouse_started"),
        ("kill-supervisor", "supervisor_started"),
    ):
        before = len(slurm.events(event))
        slurm.cli("inject", "mesh", fault)
        slurm.wait_event(event, before + 1)
        training.wait_full_strength()
    slurm.cli("inject", "mesh", "abort", "--replica", 0)
    training.wait_full_strength()
    training.wait_full_strength()

    assert len(slurm.events("replica_failed")) == len(summaries), "an innocent replica was killed"
    training.finish()


def node_of_the_job(index):
    return f"$(scontrol show hostnames | sed -n {index}p)"


@pytest.mark.parametrize(
    "victims",
    [pytest.param(("lighthouse", "batch host"), marks=pytest.mark.long), ("supervisor", "worker")],
)
def test_hosts_are_powered_off(slurm, victims):
    sections = {
        "mesh": {"spares": 2},
        "recovery": QUICK,
        "setup": supervisor_on(node_of_the_job(4)),
    }
    training = Training(slurm, timeout=3, slurm={"nodelist": "node[1-4]"}, **sections).start()

    for victim in victims:
        status = slurm.status()
        node = {
            "lighthouse": status["lighthouse"]["host"],
            "supervisor": status["supervisor"]["host"],
            "batch host": "node1",
            "worker": max(worker["host"] for worker in status["workers"]),
        }[victim]
        slurm.lab.power_off(node)
        slurm.wait_event("host_lost", host=node)
        training.wait_full_strength()
        assert roles(slurm)[node] == "lost"

    slurm.lab.mend()
    training.finish()


@pytest.mark.parametrize(
    "on_supervisor", mostly_long([True, False], every=2), ids=["the supervisor's", "a worker's"]
)
def test_a_link_is_cut_and_healed(slurm, on_supervisor):
    sections = {
        "mesh": {"spares": 1},
        "recovery": QUICK,
        "setup": supervisor_on(node_of_the_job(1)),
    }
    training = Training(slurm, timeout=3, **sections).start()
    status = slurm.status()
    node = host_of(status, "replica_0" if on_supervisor else "replica_1")
    assert (status["supervisor"]["host"] == node) == on_supervisor

    slurm.lab.cut(node)
    slurm.wait_event("host_lost", host=node)
    training.wait_full_strength()
    slurm.lab.mend()

    slurm.wait_event("host_joined", 2, host=node)
    eventually(lambda: list(roles(slurm).values()).count("spare") == 1, "one spare again")
    training.wait_full_strength()
    assert len(slurm.events("replica_failed")) == 1
    assert len(slurm.events("supervisor_started")) == 1 + on_supervisor
    training.finish()


def test_hosts_whose_names_resolve_to_ipv4_train_and_heal_over_ipv6(slurm):
    with slurm.lab.only_ipv6_between(1, 2):
        training = Training(slurm, healing=True, slurm={"nodelist": "node[1-2]"}).start()
        assert {host["address"] for host in slurm.status()["hosts"]} == {"fd77::1", "fd77::2"}
        assert training.kill_and_heal() == "tcp"


def test_a_preempted_job_is_replaced(slurm):
    slurm.env["SLURM_TIME_FORMAT"] = "%a %H:%M"  # a user's taste, which changes what squeue prints
    training = Training(slurm, slurm={"jobs": "per-replica"}).start()
    node = slurm.status()["supervisor"]["host"]

    slurm.run(
        "sbatch", "-p", "urgent", "--exclusive", "-w", node, "-o", "/dev/null", "--wrap", "true"
    )

    assert slurm.wait_event("job_ended")["outcome"] == "PREEMPTED"
    slurm.wait_event("replica_joined", 3)
    training.wait_full_strength()
    training.finish()


def test_scancel_ends_a_single_job_run(slurm):
    config = slurm.config(mesh={"hosts_per_replica": 2}, trainer={"command": "sleep 1000"})
    up = slurm.start_cli("up", config)
    slurm.wait_event("replica_started")

    slurm.run("scancel", *slurm.jobs())

    _, progress = up.communicate(timeout=60)
    assert (up.returncode, "was cancelled" in progress) == (3, True), progress
    assert len(slurm.events("job_submitted")) == 1
    slurm.assert_nothing_left()


def test_an_end_that_is_set_between_whole_minutes_is_the_deadline(slurm):
    slurm.cli("up", slurm.config(slurm={"time": 60}, trainer={"command": "sleep 600"}), "--detach")
    job, end = slurm.wait_event("job_deadline")["job"], round(time.time()) + 605
    local_end = time.strftime("%FT%T", time.localtime(end))
    slurm.lab("exec", "--root", "scontrol", "update", f"job={job}", f"EndTime={local_end}")
    assert slurm.wait_event("job_deadline", 2)["ends_at"] == pytest.approx(end, abs=2)


def test_workers_save_before_the_time_limit_and_carry_on_in_a_new_allocation(slurm):
    slurm.write(
        "count.py",
        "import pathlib, signal, sys\n"
        "saved = pathlib.Path('saved')\n"
        "if saved.exists(): sys.exit(print('resumed from', saved.read_text()))\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(saved.write_text('the signal') * 0))\n"
        "signal.pause()\n",
    )
    recovery = {"resubmit": 1, "checkpoint_time": "2m"}
    config = slurm.config(
        slurm={"time": 1}, trainer={"command": "python count.py"}, recovery=recovery
    )

    done = slurm.cli("up", config)

    assert "resumed from the signal" in done.stdout
    assert len(slurm.events("job_submitted")) == 2
    assert slurm.events("replica_failed") == []
    slurm.assert_nothing_left()


@pytest.mark.long
def test_a_short_soak(slurm, disk):
    assert Soak(slurm, disk, seed=4).run(12).descriptors < 40
