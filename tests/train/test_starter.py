"""The starter trainer that comes with the package, and the demo that runs it."""

import re
import subprocess

import pytest

from tests.site import ROOT

pytestmark = pytest.mark.slow


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]


def test_the_demo_trains_two_replicas_to_the_end(local):
    recipe = subprocess.run(["make", "-n", "demo"], cwd=ROOT, capture_output=True, text=True).stdout
    assert "meshctl up configs/local.yaml" in recipe
    output = local.cli("up", ROOT / "configs" / "local.yaml").stdout
    assert len(re.findall(r"step  200  loss 2\.\d+  replicas 2", output)) == 2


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

    assert output.count(f"step-{saved:09}") == 2
    assert local.events("replica_joined")[0]["step"] == saved + 1
    assert max(losses(output)) < 4
