"""The starter trainer that comes with the package, and the demo that runs it."""

import os
import re
import signal
import subprocess

import pytest

from tests.site import ROOT, eventually

pytestmark = pytest.mark.slow


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]


def test_the_demo_trains_two_replicas_to_the_end(local):
    recipe = subprocess.run(["make", "-n", "demo"], cwd=ROOT, capture_output=True, text=True).stdout
    assert "meshctl up configs/local.yaml" in recipe
    output = local.cli("up", ROOT / "configs" / "local.yaml").stdout
    assert len(re.findall(r"step  200  loss 2\.\d+  replicas 2", output)) == 2


@pytest.mark.long
def test_the_starter_heals_saves_on_sigterm_and_resumes(local):
    command = "python -m meshctl.train.starter --steps {} --save-every 100000 --text mesh.yaml"
    config = local.config(mesh={"replicas": 2}, trainer={"command": command.format(10**6)})
    local.cli("up", config, "--detach")
    local.wait_event("replica_joined", 2)
    local.cli("inject", "mesh", "kill", "--replica", "0")
    healed_at = local.wait_event("replica_joined", 3)["step"]
    local.cli("down", "mesh")
    saved = max(int(path.name[5:]) for path in local.folder.glob("checkpoints/step-*"))
    assert saved >= healed_at > 1

    steps = (saved // 50 + 1) * 50
    output = local.cli("up", config, "--set", f"trainer.command={command.format(steps)}").stdout

    assert output.count(f"from {local.folder}/checkpoints/step-{saved:09}") == 2
    assert local.events("replica_joined")[0]["step"] == saved + 1
    assert max(losses(output)) < 4


@pytest.mark.long
def test_the_starter_goes_on_from_memory_when_every_replica_dies(local):
    command = "python -m meshctl.train.starter --steps 1000000 --save-every 100000"
    local.cli("up", local.config(mesh={"replicas": 2}, trainer={"command": command}), "--detach")
    local.wait_event("replica_joined", 2)
    reached = eventually(lambda: (step := local.status()["replicas"][0]["step"]) > 20 and step)
    pids = [worker["pid"] for worker in local.status()["workers"]]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for pid in pids:
            os.kill(pid, number)

    loaded = local.wait_event("checkpoint_loaded", 2)
    assert loaded["source"] != "files"
    assert local.wait_event("replica_joined", 4)["step"] > loaded["step"] >= reached - 2
    local.cli("down", "mesh")
