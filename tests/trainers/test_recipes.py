"""The recipes in examples/trainers, on the real frameworks: each is killed, and must resume."""

import re
import shutil
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.diagnosis.planted import HANGS, PlantedHang
from tests.site import ROOT, eventually
from tests.trainers import environment

pytestmark = [pytest.mark.long, pytest.mark.slow]

RECIPES = ROOT / "examples" / "trainers"
PATIENCE = 400  # seconds; four workers import a framework at once, on what may be two cores


@pytest.fixture(scope="module")
def frameworks():
    return environment.with_frameworks()


def packages_of(environment):
    return Path(sysconfig.get_path("purelib", "venv", {"base": environment}))


@pytest.fixture
def user(slurm, frameworks):
    """The lab's user, in a copy of the recipes' folder that has the `.venv` which they activate."""
    for file in filter(Path.is_file, RECIPES.iterdir()):
        shutil.copy(file, slurm.folder)
    # This user may be unable to enter the checkout, which the cached environment's scripts name.
    # So it gets an empty environment, which leads to the packages through the lab's export.
    own = slurm.folder / ".venv"
    slurm.run(slurm.python, "-m", "venv", "--without-pip", own)
    exported = slurm.lab.exported(ROOT) / frameworks.relative_to(ROOT)
    (packages_of(own) / "frameworks.pth").write_text(str(packages_of(exported)))
    launcher = own / "bin" / "accelerate"
    launcher.write_text(
        f"#!{own}/bin/python\nfrom accelerate.commands.accelerate_cli import main\nmain()\n"
    )
    launcher.chmod(0o755)
    # Through the site's PYTHONPATH, every interpreter could import meshctl.
    del slurm.env["PYTHONPATH"]
    slurm.python = meshctl_environment(slurm)
    assert "No module named" in slurm.run(own / "bin/python", "-m", "meshctl", status=1).stderr
    return slurm


def meshctl_environment(site):
    """An interpreter that finds the exported checkout without PYTHONPATH."""
    folder = site.folder / ".venv-meshctl"
    site.run(site.python, "-m", "venv", "--without-pip", folder)
    paths = site.lab.exported(ROOT), packages_of(site.lab.exported(Path(sys.prefix)))
    (packages_of(folder) / "meshctl.pth").write_text("\n".join(map(str, paths)))
    return str(folder / "bin" / "python")


def kill_after_a_checkpoint(site, name, checkpoint, *arguments):
    """Runs a recipe to its end, and kills rank 1 of its last replica on the way."""
    output = site.folder / "up.log"
    with output.open("w") as file:
        up = site.start_cli("up", f"{name}.yaml", *arguments, stdout=file, stderr=file)

    def is_saved():
        assert up.poll() is None, output.read_text()[-4000:]
        return any(site.home.glob(f"runs/{name}/*/{checkpoint}"))

    eventually(is_saved, "a checkpoint", PATIENCE)
    started = site.events("replica_started", name)
    workers = [worker for event in started for worker in event["workers"]]
    assert len(workers) == 4
    assert len({worker["host"] for worker in workers}) == 2
    replica = max(event["replica"] for event in started)
    site.cli("inject", name, "kill", "--replica", replica, "--rank", 1)
    assert up.wait(PATIENCE) == 0, output.read_text()[-4000:]
    assert [event["replica"] for event in site.events("replica_failed", name)] == [replica]
    site.assert_nothing_left()


def log_of(site, name, replica, rank):
    logs = site.run_dir(name).glob(f"logs/replica{replica}.rank{rank}.*.log")
    return "".join(log.read_text() for log in logs)


def assert_one_world_resumed(site, name, steps):
    """Each rank had meshctl's number in a world of four, and all went on from one later step."""
    resumed_at = set()
    for rank in range(4):
        log = log_of(site, name, 0, rank)
        said = re.findall(r"rank (\d+) of (\d+) (starts|ends) at step (\d+)", log)
        assert {line[:2] for line in said} == {(str(rank), "4")}, log
        assert [line[2] for line in said] == ["starts", "starts", "ends"], log
        first, second, last = (int(line[3]) for line in said)
        assert 0 == first < second < last == steps
        resumed_at.add(second)
    assert len(resumed_at) == 1
    joined = [(event["step"], event["source"]) for event in site.events("replica_joined", name)]
    assert joined == [(1, "optimizer"), (resumed_at.pop() + 1, "optimizer")]
    assert site.json("report", name)["steps"] == steps


def test_hugging_face_trainer(user):
    kill_after_a_checkpoint(user, "hf", "checkpoints/checkpoint-*/trainer_state.json")
    assert_one_world_resumed(user, "hf", steps=200)


def test_accelerate(user):
    kill_after_a_checkpoint(user, "accelerate", "checkpoints/epoch-*")
    assert_one_world_resumed(user, "accelerate", steps=1000)


@pytest.mark.parametrize(
    "address",
    [
        pytest.param(
            "--main_process_ip {master_addr} --main_process_port {master_port}", id="told"
        ),
        pytest.param("", id="untold"),
    ],
)
def test_accelerate_with_its_launcher_left_in(user, address):
    launcher = ["accelerate", "launch", "--cpu", "--num_processes", "4", "--num_machines", "2"]
    command = [*launcher, *address.split(), "train_accelerate.py", "{run_dir}/checkpoints"]
    kill_after_a_checkpoint(user, "accelerate", "checkpoints/epoch-*", "--", *command)
    assert_one_world_resumed(user, "accelerate", steps=1000)


def test_lightning(user):
    kill_after_a_checkpoint(user, "lightning", "checkpoints/last.ckpt")
    assert_one_world_resumed(user, "lightning", steps=1000)


def test_lightning_when_it_takes_its_ranks_from_slurm(user):
    """Lightning prefers torchrun's variables, unless a script insists on SLURM's."""
    script = user.folder / "train_lightning.py"
    imports = "from lightning.pytorch.plugins.environments import SLURMEnvironment"
    before, call, after = script.read_text().partition("lightning.Trainer(")
    assert call
    script.write_text(f"{imports}\n{before}{call}plugins=[SLURMEnvironment()],{after}")
    kill_after_a_checkpoint(user, "lightning", "checkpoints/last.ckpt")
    assert_one_world_resumed(user, "lightning", steps=1000)


def test_torchtitan(user):
    user.run(".venv/bin/python", "titan_assets.py")
    kill_after_a_checkpoint(user, "titan", "checkpoint/step-*/.metadata")
    for rank in range(2):
        survivor, victim = (log_of(user, "titan", replica, rank) for replica in range(2))
        assert re.findall(r"Training starts at step (\d+)", survivor) == ["1"]
        first, second = map(int, re.findall(r"Training starts at step (\d+)", victim))
        assert first == 1 < second
        for log in (survivor, victim):
            assert "global batch size 4," in log  # one sample for each worker of either replica
            assert "Training completed" in log
    # It loaded the checkpoint, and then caught up with the replica that had trained on.
    rejoined = user.events("replica_joined", "titan", replica=1)[-1]
    assert rejoined["step"] >= second
    assert not user.events("state_lost", "titan")


@pytest.mark.parametrize(
    ("trainer", "kind"), [(name, kind) for name in ("hf", "lightning") for kind in HANGS[name]]
)
def test_why_names_the_rank_and_its_line(local, frameworks, trainer, kind):
    python, recovery = frameworks / "bin/python", {"hang_timeout": "off"}
    hang = PlantedHang(local, trainer, kind, python=python, recovery=recovery).start()
    found = hang.why()
    assert hang.is_named_by(found), found["summary"]
