"""Workers in an image: under Apptainer for real, and under a stand-in for pyxis."""

import os
import re
import shutil

import pytest

from meshctl import ConfigError
from meshctl.config.load import load
from meshctl.rdma.host.image import Image
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.survey import Survey
from tests.labs import images
from tests.site import Training

WHERE = (
    "import os; print('IN', os.path.exists('/etc/this-is-the-image'), os.environ['FROM'], "
    "repr(os.environ['ODD']), os.getcwd())"
)
ODD = "a $b `id` \"c' \\n\n"
# It takes pyxis's flags, and has Apptainer do their work.
SRUN_WITH_PYXIS = """#!/bin/bash
flags=()
while [[ $1 == --* ]]; do
    case $1 in
        --container-image=*) image=${1#*=} ;;
        --container-mounts=*) mounts=${1#*=} ;;
        *) flags+=("$1") ;;
    esac
    shift
done
exec /usr/bin/srun "${flags[@]}" \\
    ${image:+apptainer --quiet exec --pwd / --bind "$mounts" "$image"} "$@"
"""


@pytest.fixture
def container(slurm, needs):
    tools = images.from_conda_forge("apptainer")
    needs(not tools and "Apptainer is installed with micromamba, which is missing")
    slurm.env["PATH"] = f"{slurm.folder}:{tools}:{os.environ['PATH']}"
    return images.make_image(slurm)


@pytest.mark.long
def test_torchft_in_an_image_survives_a_kill_and_a_lost_host_with_warm_restarts(slurm, container):
    training = Training(
        slurm, mesh={"spares": 1}, container=container, recovery={"host_timeout": 4}, timeout=3
    ).start(timeout=180)

    slurm.cli("inject", "mesh", "kill", "--replica", "0")
    slurm.wait_event("replica_joined", 3)
    last = max(worker["host"] for worker in slurm.status()["workers"])  # not the batch host
    slurm.lab.power_off(last)
    slurm.wait_event("replica_joined", 4)
    training.wait_full_strength()

    for worker in slurm.status()["workers"]:
        pid = slurm.lab.pid_on(worker["host"], worker["pid"])
        with open(f"/proc/{pid}/environ") as first:  # noqa: PTH123
            assert "LOCAL_RANK=" not in first.read()  # it is a fork, and got its rank later
        assert os.path.exists(f"/proc/{pid}/root/etc/this-is-the-image")  # noqa: PTH110
    assert slurm.events("state_lost") == []
    slurm.lab.mend()
    training.finish()


@pytest.mark.parametrize("runtime", ["apptainer", "pyxis"])
def test_workers_and_the_check_see_the_image(slurm, container, runtime):
    if runtime == "pyxis":
        slurm.write("srun", SRUN_WITH_PYXIS).chmod(0o755)
    trainer = {
        "command": ["sh", "-c", f'{container["python"]} -c "$0"', WHERE],
        "env": {"ODD": ODD},
    }
    config = slurm.config(
        mesh={"hosts_per_replica": 2}, container=container | {"runtime": runtime}, trainer=trainer
    )

    done = slurm.cli("up", config)

    assert re.findall("IN (.*)", done.stdout) == [f"True image {ODD!r} {slurm.folder}"] * 2
    assert "nosuch0" in done.stderr  # from the image's nccl.conf
    slurm.assert_nothing_left()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"python": "python7"}, "cannot run python7 in the image"),
        ({"mounts": ["/nosuch"]}, "/nosuch"),
        ({"runtime": "pyxis"}, "Does this cluster have pyxis?"),
    ],
)
def test_an_image_that_cannot_run_is_named_before_training(slurm, container, changes, cause):
    config = slurm.config(container=container | changes, trainer={"command": "true"})
    assert cause in slurm.cli("up", config, status=3).stderr.partition("cause:")[2].splitlines()[0]
    assert slurm.events("replica_starting") == []


@pytest.mark.skipif(bool(shutil.which("apptainer")), reason="Apptainer is installed")
def test_a_missing_runtime_or_image_is_named(local):
    config = local.config(container={"image": "./train.sif"}, trainer={"command": "true"})
    assert "there is no image" in local.cli("up", config, status=2).stderr
    local.write("train.sif", "")
    assert "apptainer is not on PATH" in local.cli("up", config, status=3).stderr


def test_pyxis_gets_its_flags_from_srun_and_not_from_sbatch(local):
    container = {"image": "registry.example#team/train:1", "mounts": ["/data", "/scratch/me:/out"]}
    config = local.config(allocator="slurm", container=container, trainer={"command": "true"})
    script = local.cli("up", config, "--dry-run").stdout
    (srun,) = re.findall(
        r"srun [^;]*'--container-image=registry.example#team/train:1'[^;]*", script
    )
    assert re.search(r"--container-mounts=\S*,/data:/data,/scratch/me:/out", srun)
    assert not re.search("(?m)^#SBATCH.*container", script)
    with pytest.raises(ConfigError, match="use the `container` section"):
        load({"allocator": "slurm", "slurm": {"extra": ["--container-image=x"]}})


@pytest.mark.parametrize(
    ("devices", "required", "severities"),
    [({"mlx5_0": ""}, True, []), ({}, False, ["warn"]), ({"mlx5_0": "no memory"}, True, ["fail"])],
)
def test_a_port_that_the_image_cannot_use_is_a_finding(devices, required, severities):
    survey = Survey(ports=[Port(device="mlx5_0", port=1, selected=True)])
    judged = Image(devices, "2.27.5", "", {}).judge(survey, required=required)
    assert ([found.severity for found in judged.findings], judged.nccl) == (severities, "2.27.5")
