"""`meshctl up -- COMMAND` in the place of `srun torchrun`, and what workers get from SLURM."""

import json
import re
import signal

import pytest

from tests.marks import mostly_long
from tests.site import eventually

SAVE = """
import os, pathlib, signal, subprocess, sys, time, meshctl
def save(*_):
    time.sleep(1)
    pathlib.Path("saved." + os.environ["RANK"]).write_text(f"{loader.poll()}")
    sys.exit()
loader = subprocess.Popen(["sleep", "1000"])
signal.signal(signal.SIGUSR1, save)
meshctl.progress(1)
time.sleep(1000)
"""


def sbatch(slurm, options, *lines):
    """Returns a function that waits for the job's end, and gives its output."""
    meshctl = f"{slurm.python} -m meshctl"
    slurm.write("job.sh", "\n".join(["#!/bin/bash", *lines]).replace("MESHCTL", meshctl))
    slurm.run("sbatch", "-J", "mesh", "-o", "job.out", *options.split(), "job.sh")

    def output():
        eventually(lambda: not slurm.jobs(), "the job's end")
        return (slurm.folder / "job.out").read_text()

    return output


def test_without_a_config_or_an_allocation_it_runs_here(local):
    local.write("train.py", "import os, sys; print(os.environ['WORLD_SIZE'], sys.argv[1:])")
    done = local.cli("up", "--set", "mesh.procs_per_host=2", "--", "python", "train.py", "--", "-x")
    assert done.stdout.count("2 ['--', '-x']") == 2
    assert local.status("train")["overrides"] == ["mesh.procs_per_host=2"]
    assert "give a CONFIG, or a command" in local.cli("up", status=2).stderr


def test_ls_tells_the_runs_of_a_sweep_apart(local):
    common = ["true", "train.py", "--dataset", "wikitext-103", "--sequence-length", "4096", "--lr"]
    for rate, spares in (("1e-3", 0), ("3e-4", 0), ("3e-4", 1)):
        local.cli("up", "--set", f"mesh.spares={spares}", "--", *common, rate)
    assert re.findall(r"true \.\.\. (.*)", local.cli("ls").stdout) == [
        "--lr 1e-3 mesh.spares=0",
        "--lr 3e-4 mesh.spares=0",
        "--lr 3e-4 mesh.spares=1",
    ]


@pytest.mark.parametrize(
    ("options", "gpus"),
    mostly_long(
        [
            ("--gpus-per-node=2", [2, 2]),
            ("--ntasks-per-node=3 --gpus-per-task=1", [3, 3]),
            ("--gpus=6", [2, 4]),
            ("--exclusive", [4, 4]),
            ("--cpus-per-task=2", [1, 1]),
        ],
        every=4,
    ),
)
def test_in_an_sbatch_script_it_takes_every_node_and_gpu(slurm, options, gpus):
    names = (
        "RANK SLURM_PROCID LOCAL_RANK SLURM_LOCALID GROUP_RANK SLURM_NODEID WORLD_SIZE SLURM_NTASKS"
    )
    slurm.write("show.sh", f"echo IS {' '.join(f'${name}' for name in names.split())}")
    output = sbatch(slurm, f"-N2 {options}", "MESHCTL up -- sh show.sh", "echo status $?")()

    rows = [list(map(int, row.split())) for row in re.findall("IS (.*)", output)]
    assert "status 0" in output, output
    assert all(row[::2] == row[1::2] for row in rows)
    assert sorted(sum(row[4] == node for row in rows) for node in (0, 1)) == gpus


def test_workers_keep_the_variables_of_a_job_array(slurm):
    line = "MESHCTL up -- sh -c 'echo IS $SLURM_ARRAY_TASK_ID $SLURM_JOB_NAME $SLURM_CPUS_PER_TASK'"
    assert "IS 7 mesh 2" in sbatch(slurm, "--array=7 -c2", line)()


def test_under_srun_it_refuses_to_make_several_runs(slurm):
    output = sbatch(slurm, "-N2", "srun MESHCTL up -- true")()
    assert "leave srun out" in output
    assert not slurm.home.exists()


@pytest.mark.parametrize("how", [[], ["--batch"]], ids=["to every step", "to the batch shell"])
def test_the_surrounding_jobs_signal_reaches_the_workers_and_nothing_of_ours(slurm, how):
    slurm.write("save.py", SAVE)
    output = sbatch(slurm, "-N2", "exec MESHCTL up -- python save.py")
    slurm.wait_event("replica_joined")
    eventually(
        lambda: (
            slurm.cli(
                "exec", "mesh", "--", "sh", "-c", "pgrep -fx 'sleep 1000'", status=None
            ).returncode
            == 0
        )
    )
    slurm.run("scancel", "--signal=USR1", *how, *slurm.jobs())
    assert "mesh succeeded" in output()
    assert (len(list(slurm.folder.glob("saved.*"))), slurm.events("host_lost")) == (2, [])


@pytest.mark.parametrize("option", mostly_long(["USR1@295", "B:SIGUSR1@295"], every=2))
def test_slurm_signal_reaches_the_script_alone_and_a_saved_run_goes_on(slurm, option):
    slurm.write("save.py", SAVE)
    config = slurm.config(
        slurm={"time": 5, "signal": option, "begin": "now+1", "srun": ["--comment=ours"]},
        trainer={"command": "sh -c 'python save.py; exit $?'"},
        recovery={"resubmit": 1},
    )

    slurm.cli("up", config)

    assert [event["signal"] for event in slurm.events("time_warned")] == [signal.SIGUSR1] * 2
    assert ((slurm.folder / "saved.0").read_text(), slurm.events("replica_failed")) == ("None", [])
    scripts = [
        path.read_text()
        for path in sorted(
            slurm.run_dir().glob("jobs/*_submission.sh"), key=lambda p: p.stat().st_mtime
        )
    ]
    assert [("--begin" in text, "--comment=ours" in text) for text in scripts] == [(1, 1), (0, 1)]


def test_a_converted_sbatch_script_trains(slurm):
    slurm.write(
        "train.py",
        "import json, os; print('IS', json.dumps([os.environ['WORLD_SIZE'], os.environ['LR']]))",
    )
    slurm.write(
        "job.sbatch",
        "#!/bin/bash\n#SBATCH -N 2 --gpus-per-node=2 -t 10 -o %j.out\nexport LR=0.1\n"
        "head=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n1)\n"
        "srun torchrun --nnodes 2 --nproc_per_node 2 --rdzv_endpoint $head:29500 \\\n  train.py\n",
    )
    slurm.cli("init", "--from", "job.sbatch")
    lines = re.findall("IS (.*)", slurm.cli("up", "mesh.yaml").stdout)
    assert list(map(json.loads, lines)) == [["4", "0.1"]] * 4
