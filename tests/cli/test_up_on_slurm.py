"""`up` and its neighbours in the SLURM lab, as the unprivileged user."""

import json
import re
import signal

import psutil
import pytest

from tests.site import eventually, named, send, supervisor_on

SLEEP = {"command": "sleep 1000"}
TWO_HOSTS = {"hosts_per_replica": 2}


def the_cli(process):
    """The meshctl process itself, below the lab's wrappers."""
    return eventually(lambda: named("python", psutil.Process(process.pid).children()))[0]


@pytest.fixture
def full_cluster(slurm):
    slurm.run("sbatch", "-N6", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1000")
    eventually(lambda: slurm.run("squeue", "-ho", "%T").stdout == "RUNNING\n", "the job to start")
    return slurm.jobs()


def test_the_dry_run_prints_the_very_script_that_is_submitted(slurm):
    options = {
        "time": "12:00:00",
        "cpus-per-task": 2,
        "mem_per_cpu": "1G",
        "comment": 'it\'s "x" $y',
    }
    config = slurm.config(slurm=options, mesh=TWO_HOSTS)
    script = slurm.cli("up", config, "--dry-run").stdout
    assert not slurm.home.exists()

    slurm.cli("up", config, env={"SBATCH_TIMELIMIT": "5", "SBATCH_ARRAY_INX": "0-3"})

    (job,) = slurm.jobs()
    assert slurm.run("scontrol", "write", "batch_script", job, "-").stdout.strip() == script.strip()
    shown = slurm.run("squeue", "-ho", "%l|%k").stdout.strip()
    assert shown == '12:00:00|it\'s "x" $y'
    cpus = slurm.cli("exec", "mesh", "--", "printenv", "SLURM_CPUS_PER_TASK").stdout
    assert cpus.splitlines()[1:] == ["2"]
    assert slurm.status()["state"] == "ready"
    slurm.cli("down", "mesh")
    assert slurm.jobs() == []


def test_workers_get_only_the_gpus_that_the_job_was_given(slurm):
    command = "sh -c 'echo $LOCAL_WORLD_SIZE $CUDA_VISIBLE_DEVICES $MESHCTL_BACKEND'"
    config = slurm.config(slurm={"gpus_per_node": 3}, trainer={"command": command})
    lines = slurm.cli("up", config).stdout.splitlines()
    assert sorted(lines) == [f"[replica 0 rank {rank}] 3 0,1,2 gloo" for rank in range(3)]


def test_each_replica_is_placed_under_one_switch(slurm):
    slurm.cli("up", slurm.config(mesh={"replicas": 2, "hosts_per_replica": 2, "spares": 2}))
    placed = {}
    for host in slurm.status()["hosts"]:
        placed.setdefault(host["role"], set()).add(int(host["name"][-1]) <= 3)
    assert [len(placed[role]) for role in ("replica_0", "replica_1")] == [1, 1]


def test_ctrl_c_releases_everything(slurm):
    up = slurm.start_cli("up", slurm.config(mesh=TWO_HOSTS, trainer=SLEEP))
    slurm.wait_event("replica_started")
    the_cli(up).send_signal(signal.SIGINT)
    _, progress = up.communicate(timeout=60)
    assert (up.returncode, "Traceback" in progress) == (130, False), progress
    assert "cause: interrupted" in progress
    assert slurm.jobs() == []
    slurm.assert_nothing_left()


def test_a_pending_job_shows_its_reason_and_goes_with_its_killed_owner(slurm, full_cluster):
    up = slurm.start_cli("up", slurm.config(trainer=SLEEP))
    assert any("SLURM's reason: Resources" in line for line in up.stderr)
    assert (slurm.status()["state"], slurm.status()["cause"]) == ("pending", "Resources")
    the_cli(up).kill()
    eventually(lambda: slurm.jobs() == full_cluster, "the job to be cancelled", 60)


def test_a_job_that_needs_a_drained_node_waits_for_it(slurm):
    def admin(*words):
        slurm.lab("exec", "--root", "scontrol", "update", "NodeName=node6", *words)

    config = slurm.config(mesh={"hosts_per_replica": 6}, trainer={"command": "true"})
    admin("State=DRAIN", "Reason=repair")
    try:
        up = slurm.start_cli("up", config)
        told = next(line for line in up.stderr if "SLURM's reason" in line and "None" not in line)
    finally:
        admin("State=RESUME")
    assert "Partition" not in told, "such reasons are taken to mean that a job can never start"
    assert up.wait(120) == 0


@pytest.mark.parametrize("with_its_host", [False, True])
def test_kill_9_of_up_leaves_nothing(slurm, with_its_host):
    recovery = {"owner_timeout": 8 if with_its_host else "off"}
    up = slurm.start_cli("up", slurm.config(mesh=TWO_HOSTS, trainer=SLEEP, recovery=recovery))
    slurm.wait_event("replica_started")
    cli = the_cli(up)
    send(signal.SIGKILL, [*(cli.children() if with_its_host else ()), cli])  # one is the guard
    slurm.assert_nothing_left()
    assert ("has been silent" if with_its_host else "is gone") in slurm.status()["cause"]


def test_a_trainer_that_keeps_failing(slurm):
    slurm.write("broken.py", "import json\njson.loads('{')\n")
    config = slurm.config(
        mesh={"replicas": 2, "spares": 1}, trainer={"command": "python broken.py"}
    )
    progress = slurm.cli("up", config, status=1).stderr
    assert "cause: the trainer fails at every start" in progress
    assert 'broken.py", line 2' in progress
    assert slurm.events("swapped") == []
    assert slurm.jobs() == []
    slurm.assert_nothing_left()


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"slurm": {"partition": "nosuch"}}, "invalid partition specified: nosuch"),
        ({"mesh": {"hosts_per_replica": 9}}, "can never start: SLURM says Partition"),
        ({"setup": ["module load cuda"], "mesh": TWO_HOSTS}, "module: command not found"),
        ({"setup": ["test $MESHCTL_HOST = node1"], "mesh": TWO_HOSTS}, "setup command 1 failed"),
    ],
)
def test_hosts_that_cannot_be_had(slurm, sections, cause):
    progress = slurm.cli("up", slurm.config(trainer=SLEEP, **sections), status=3).stderr
    assert cause in progress
    assert slurm.jobs() == []
    slurm.assert_nothing_left()


@pytest.mark.long
def test_a_host_behind_a_firewall_is_named_with_the_reason(slurm):
    config = slurm.config(
        mesh=TWO_HOSTS,
        slurm={"nodelist": "node[1-2]"},
        setup=supervisor_on("node1"),
        recovery={"start_timeout": 15, "host_timeout": 3},
    )
    with slurm.lab.firewall("node2"):
        progress = slurm.cli("up", config, status=3).stderr
    why = r"10\.77\.0\.2:\d+.*: no answer within"
    assert re.search(f"node2 has an agent, but node1 cannot connect to it: .*{why}", progress)
    assert re.search(f"cause: node2: its agent runs, but was not reached in .*{why}", progress)
    assert re.search(why, slurm.cli("logs", "--system", "--host", "node1").stdout)


def test_a_run_folder_that_the_nodes_cannot_see(slurm):
    config = slurm.config(trainer=SLEEP)
    progress = slurm.cli("up", config, status=3, env={"MESHCTL_HOME": "/dev/shm/mine"}).stderr
    assert "can the nodes see /dev/shm/mine" in progress
    doctor = slurm.cli("doctor", status=1, env={"MESHCTL_HOME": "/dev/shm/mine"}).stdout
    assert "cannot use /dev/shm/mine" in doctor


def test_awkward_text_arrives_unchanged(slurm):
    odd = "a b 'c' \"d\" $HOME `id` %j é\n#SBATCH --nodes=5"
    home = slurm.folder / "my runs 100% é"
    command = [
        "python",
        "-c",
        "import os, sys; print(ascii([sys.argv[1], *map(os.getenv, ['ODD', 'SLURM_JOB_NAME'])]))",
        odd,
    ]
    config = slurm.config(name="odd", trainer={"command": command, "env": {"ODD": odd}})
    name = "it's #1 $(odd) é"
    done = slurm.cli("up", config, "--set", f"name={name}", env={"MESHCTL_HOME": home})
    assert done.stdout == f"[replica 0 rank 0] {[odd, odd, name]!a}\n"


def test_inside_an_allocation(slurm):
    def inside(*args):
        return slurm.run(
            "salloc", "-Q", "-N3", "srun", "-N1", "-n1", slurm.python, "-m", "meshctl", *args
        )

    report = json.loads(inside("rdma-check", "--json").stdout)
    assert (report["verdict"], report["transport"], len(report["hosts"])) == ("pass", "tcp", 3)

    config = slurm.config(mesh=TWO_HOSTS, trainer={"command": "printenv SLURM_JOB_NUM_NODES"})
    assert inside("up", config).stdout.count("] 2\n") == 2, "the new job inherited settings"
    inside("up", config, "--set", "slurm.allocation=current", "--", "true")
    assert "-steps-" in slurm.status()["jobs"][0]
    slurm.assert_nothing_left()


@pytest.mark.long
def test_checking_a_running_job_leaves_it_running(slurm, full_cluster):
    report = slurm.json("rdma-check", "--job", full_cluster[0], "--full")
    assert (report["verdict"], len(report["links"])) == ("pass", 6 * 5)
    assert slurm.jobs() == full_cluster
    assert "is not running" in slurm.cli("rdma-check", "--job", "99999", status=3).stderr


@pytest.mark.long
def test_a_controller_that_is_away_for_a_while(slurm):
    slurm.cli("up", slurm.config("first", trainer=SLEEP), "--detach")
    slurm.wait_event("replica_started", name="first")
    controller = (slurm.lab.dir / "run" / "slurmctld.lock").read_text().strip()
    slurm.lab("exec", "--root", "kill", "-STOP", controller)
    try:
        # sbatch times out after 10 s, but its request waits in the socket and is queued later.
        up = slurm.start_cli("up", slurm.config(trainer={"command": "true"}))
        eventually(lambda: named("squeue", the_cli(up).children()), "a lookup")
    finally:
        slurm.lab("exec", "--root", "kill", "-CONT", controller)
    _, progress = up.communicate(timeout=120)
    assert up.returncode == 0, progress
    assert slurm.jobs() == slurm.status("first")["jobs"]
    assert slurm.status("first")["state"] == "running"


def test_only_the_runs_own_jobs_on_its_own_cluster_are_touched(slurm):
    slurm.cli("up", slurm.config())
    (ours,) = slurm.jobs()
    sbatch = ("sbatch", "--parsable", "-o", "/dev/null", "--wrap", "sleep 1000")
    other = slurm.run(*sbatch).stdout.strip()
    journal, cluster = slurm.run_dir() / "events.jsonl", slurm.run_dir() / "jobs" / "cluster"
    # As if the number had been reused, and the run's real job had never been recorded.
    journal.write_text(journal.read_text().replace(f'"job":"{ours}"', f'"job":"{other}"'))
    assert cluster.read_text() == "lab\n"

    cluster.write_text("west\n")
    assert "runs on cluster west" in slurm.cli("down", "mesh", status=3).stderr
    assert slurm.status()["state"] == "ready"

    cluster.write_text("lab\n")
    slurm.cli("down", "mesh")
    assert slurm.jobs() == [other]


def test_repeat_offenders_are_avoided_until_cleared(slurm):
    for run in ("a", "b"):
        for host in ("node1", "node2"):
            slurm.run("mkdir", "-p", slurm.home / "history" / host)
            offence = {"time": 4e9, "run": run, "reason": "rxe0 is DOWN", "version": 1}
            (slurm.home / "history" / host / f"{run}.json").write_text(json.dumps(offence))

    def excluded(hosts):
        script = slurm.cli(
            "up", slurm.config(mesh={"hosts_per_replica": hosts}), "--dry-run"
        ).stdout
        return [line.partition("=")[2] for line in script.splitlines() if "--exclude" in line]

    assert [excluded(n) for n in (4, 5, 6)] == [["'node[1-2]'"], ["node1"], []]
    assert [host["avoided"] for host in slurm.json("hosts")["hosts"]] == [True, True]
    slurm.cli("hosts", "--clear", "node1")
    assert excluded(4) == ["node2"]


def test_a_new_user_follows_the_manual(slurm):
    assert "fail" not in slurm.cli("doctor").stdout
    slurm.cli("init")
    slurm.cli("up", "slurm.yaml", "--detach", "--", "python", "train.py", "--steps", "100000")
    slurm.wait_event("replica_joined", 2, name="slurm")
    slurm.options = ["--on", "node6"]  # as from another login host
    assert "replica_1  running" in slurm.cli("status", "slurm").stdout
    eventually(lambda: "loss" in slurm.cli("logs", "slurm", "--replica", "0").stdout, "a loss")
    assert slurm.cli("exec", "slurm", "--", "whoami").stdout == "--- node[1-2]\nlab\n"
    slurm.cli("inject", "slurm", "kill", "--replica", "1")
    slurm.wait_event("replica_joined", 3, name="slurm")
    assert "was killed by SIGKILL; injected kill" in slurm.cli("report", "slurm").stdout
    slurm.cli("down", "slurm")
    assert slurm.jobs() == []
    assert list(slurm.folder.glob("checkpoints/step-*")), "SIGTERM saved nothing"


def test_mpi_ranks_span_hosts(slurm, needs):
    from tests.supervisor.workload.test_backends import MPI_COMMAND, mpi_environment

    trainer = {"command": MPI_COMMAND, "backend": "mpi"}
    config = slurm.config(mesh={**TWO_HOSTS, "procs_per_host": 2}, trainer=trainer)
    output = slurm.cli("up", config, env=mpi_environment(slurm, needs)).stdout
    for rank in range(4):
        assert f"rank {rank}={rank} on node{1 + rank // 2} sum 6" in output
    slurm.assert_nothing_left()
