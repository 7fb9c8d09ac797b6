"""The package as a user gets it, and the starter trainer that it brings."""

import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.site import ROOT

pytestmark = pytest.mark.slow


def losses(output):
    return [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree's files, committed to a repository of their own."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("meshctl", "allocators", "rdma"):
        shutil.copytree(
            ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__")
        )
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for args in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *args], check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_init_and_up_train_outside_the_checkout(local, repository, source):
    if source == "wheel":  # by way of the sdist
        local.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", repository)
        (requirement,) = local.folder.glob("dist/*.whl")
        names = set(zipfile.ZipFile(requirement).namelist())
        assert {
            "meshctl/py.typed",
            "meshctl/rdma/probing/probe.py",
            "meshctl/report/page.css",
        } <= names
        assert {name.partition("/")[0] for name in names} == {"meshctl", "hostmesh-0.1.0.dist-info"}
    else:
        requirement = f"git+file://{repository}"
    venv = local.folder / "venv"
    local.run(sys.executable, "-m", "venv", "--without-pip", venv)
    # The dependencies are borrowed, as torch alone takes half a minute to install.
    (packages,) = venv.glob("lib/*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    pip = ["-m", "pip", "install", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    local.run(venv / "bin/python", *pip, requirement)
    where = local.run(venv / "bin/python", "-c", "import meshctl.rdma as m; print(m.__file__)")
    assert where.stdout.startswith(str(venv))

    local.run(venv / "bin/meshctl", "init")
    seen = losses(local.run(venv / "bin/meshctl", "up", "mesh.yaml").stdout)

    assert seen[-1] < seen[0] / 2
    local.assert_nothing_left()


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
