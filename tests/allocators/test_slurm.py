"""What is sent to SLURM and how its answers are read. The lab tests run the real thing."""

import subprocess

import pytest

from meshctl import AllocationError
from meshctl.allocators.slurm import job_output, queries
from meshctl.allocators.slurm.queries import parse_job, parse_partitions
from meshctl.client.submission import prepare
from meshctl.config.load import load
from meshctl.config.sbatch_options import overriding_variables, parse_time


def scripts(tmp_path, **sections):
    plan = load({"allocator": "slurm", **sections})
    return [job.script for job in prepare(plan, tmp_path).submissions]


def directives(script):
    return [
        line.removeprefix("#SBATCH ") for line in script.splitlines() if line.startswith("#SBATCH")
    ]


def test_nothing_is_asked_for_that_the_user_did_not_ask_for(tmp_path):
    (script,) = scripts(tmp_path)
    assert directives(script) == [
        "--job-name=mesh",
        "--no-kill",
        "--no-requeue",
        "--nodes=1",
        "--ntasks-per-node=1",
        "--open-mode=append",
        "--output=jobs/%j.out",
    ]


def test_cpus_go_to_both_sbatch_and_srun_and_memory_as_given(tmp_path):
    (script,) = scripts(tmp_path, slurm={"cpus_per_task": 16, "mem_per_cpu": "3GB"})
    assert script.count("--cpus-per-task=16") == 2
    assert [line for line in directives(script) if "mem" in line] == ["--mem-per-cpu=3G"]


def test_per_replica_jobs_keep_apart_and_spares_get_their_own(tmp_path):
    mesh = {"replicas": 2, "hosts_per_replica": 3, "spares": 1}
    jobs = [
        directives(script) for script in scripts(tmp_path, mesh=mesh, slurm={"jobs": "per-replica"})
    ]
    assert [next(d for d in job if "--nodes" in d) for job in jobs] == ["--nodes=3"] * 2 + [
        "--nodes=1"
    ]
    assert all("--exclusive" in job for job in jobs)


def test_srun_options_reach_the_agents_steps_and_not_sbatch(tmp_path):
    option = "--network=single_node_vni,job_vni"
    (script,) = scripts(tmp_path, slurm={"srun": [option]})
    assert option in script.partition("srun --overlap")[2].partition("bash -c")[0]
    assert option not in directives(script)


def test_blocks_count_as_switches(monkeypatch):
    shown = (
        "BlockName=rack1 BlockIndex=0 Nodes=a[1-2] BlockSize=2\n"
        "BlockName=rack2 BlockIndex=1 Nodes=a3 BlockSize=2\n"
        "AggregatedBlock=rack1,rack2 BlockIndex=2 Nodes=a[1-3] BlockSize=4\n"
    )
    monkeypatch.setattr(queries, "run", lambda *_: shown)
    assert queries.switches() == {"a1": "rack1", "a2": "rack1", "a3": "rack2"}


def test_setup_cannot_end_its_here_document_or_leak_a_secret(tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2")
    setup = ["true\nEND_OF_HOST_SCRIPT\n)", "export T=${TOKEN}"]
    (script,) = scripts(tmp_path, setup=setup, trainer={"command": "true", "env": {"K": "hunter2"}})
    assert "hunter2" not in script
    assert subprocess.run(["bash", "-n"], input=script, text=True).returncode == 0


def test_variables_that_would_beat_the_config():
    beaten = overriding_variables({"time": "5", "mem-per-cpu": "1G", "partition": "a"})
    assert {
        "SBATCH_TIMELIMIT",
        "SBATCH_MEM_PER_NODE",
        "SBATCH_PARTITION",
        "SBATCH_ARRAY_INX",
    } <= beaten
    assert "SBATCH_ACCOUNT" not in beaten


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90", 5400),
        ("1:30", 90),
        ("12:00:00", 43200),
        ("2-3", 183600),
        ("1-0:30", 88200),
        ("1-00:00:01", 86401),
        ("soon", None),
    ],
)
def test_every_time_format(text, seconds):
    assert parse_time(text) == seconds


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("7|PENDING||5:00|N/A|Priority", ("pending", "PENDING", False)),
        ("7|PENDING||5:00|N/A|QOSMaxWallDurationPerJobLimit", ("pending", "PENDING", True)),
        ("7|PENDING||5:00|N/A|QOSMaxJobsPerUserLimit", ("pending", "PENDING", False)),
        ("7|PENDING||5:00|N/A|QOSMinGRES", ("pending", "PENDING", True)),
        ("7|PENDING||5:00|N/A|AccountNotAllowed", ("pending", "PENDING", True)),
        ("7|PENDING||5:00|N/A|AssocMaxJobsLimit", ("pending", "PENDING", False)),
        ("7|PENDING||5:00|N/A|launch failed requeued held", ("pending", "PENDING", True)),
        ("7|PENDING||5:00|N/A|JobHeldUser", ("pending", "PENDING", False)),
        ("7|CONFIGURING|n1|5:00|N/A|None", ("pending", "CONFIGURING", False)),
        ("7|SUSPENDED|n1|5:00|N/A|None", ("running", "SUSPENDED", False)),
        ("7|SOME_NEW_STATE|n1|NOT_SET|N/A|None", ("running", "SOME_NEW_STATE", False)),
        ("7|RUNNING|n1|5:00|2026-01-01T00:00:00|None", ("ended", "PREEMPTED", False)),
        ("7|COMPLETING|n1|INVALID|N/A|TimeLimit", ("ended", "TIMEOUT", False)),
        ("7|CANCELLED+|n1|5:00|N/A|None", ("ended", "CANCELLED", False)),
        ("7|OUT_OF_MEMORY|n1|5:00|N/A|None", ("ended", "OUT_OF_MEMORY", False)),
    ],
)
def test_job_states(line, expected):
    _, status = parse_job(line)
    assert (status.phase, status.state, status.hopeless) == expected


@pytest.mark.parametrize(
    ("reason", "end"),
    [
        ("None|0", "unknown"),
        ("None|1", "node-failure"),
        ("NodeDown", "node-failure"),
        ("TimeLimit", "time-limit"),
    ],
)
def test_completing_is_no_cancel(reason, end):
    _, status = parse_job(f"7|COMPLETING|n1|5:00|N/A|{reason}|/runs/a|b")
    assert (status.end, status.closing) == (end, True)


@pytest.mark.parametrize(
    ("subject", "why", "state"),
    [
        ("JOB 7", "", "CANCELLED"),
        ("JOB 7", " DUE TO PREEMPTION", "PREEMPTED"),
        ("JOB 7", " DUE TO NODE FAILURE, SEE SLURMCTLD LOG FOR DETAILS", "NODE_FAIL"),
        ("JOB 7", " DUE TO JOB REQUEUE", None),
        ("STEP 7.0", "", None),
    ],
)
def test_the_end_in_a_jobs_output(tmp_path, subject, why, state):
    line = f"slurmstepd-n1: error: *** {subject} ON n1 CANCELLED AT 2026-01-01T00:00:00{why} ***\n"
    (tmp_path / "7.out").write_text(line)
    assert job_output.state_in(tmp_path / "7.out", "7") == state


def test_a_running_jobs_hosts_and_time():
    _, status = parse_job("7|RUNNING|a,b[1-2]|1-00:00:00|N/A|None")
    assert (status.hosts, status.seconds_left) == (("a", "b1", "b2"), 86400)
    assert parse_job("7|RUNNING|a|UNLIMITED|N/A|None")[1].seconds_left is None


def test_a_partitions_hosts_are_those_that_will_take_jobs():
    states = ["idle~", "mix-", "plnd", "alloc@", "idle*", "idle$", "drng", "down", "maint"]
    rows = [f"gpu*|up|{state}|1:00:00|gpu:h100:8(S:0-1)|n{i}" for i, state in enumerate(states)]
    (found,) = parse_partitions("\n".join(["CLUSTER: west", *rows]))
    assert (found.hosts, found.gpus_per_node) == (("n0", "n1", "n2", "n3"), 8)


def test_a_query_that_a_signal_ended_is_repeated(tmp_path):
    dies_once = f"test -e {tmp_path}/once && echo answer || {{ touch {tmp_path}/once; kill $$; }}"
    assert queries.run("sh", "-c", dies_once) == "answer\n"
    with pytest.raises(AllocationError, match="sh was killed by SIGTERM"):
        queries.run("sh", "-c", "kill $$")
