"""The package as a user gets it: in a new environment, with only the dependencies it declares."""

import os
import re
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.site import ROOT

INSTALL_SECONDS = 600  # pip may have to download torch

pytestmark = [pytest.mark.slow, pytest.mark.timeout(INSTALL_SECONDS + 300)]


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


@pytest.fixture
def venv(local, monkeypatch):
    """An empty virtual environment, activated, from which the checkout cannot be reached."""
    folder = local.folder / "venv"
    for name in ("PYTHONPATH", "PYTHONHOME"):
        monkeypatch.delenv(name, raising=False)
    # Otherwise every process would compile torch anew, as `install` does not compile it.
    monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
    monkeypatch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
    local.run(sys.executable, "-m", "venv", folder)
    assert not can_import(local, folder, "meshctl")
    yield folder
    local.close()  # a failed test may have left processes that still write there
    shutil.rmtree(folder)  # pytest keeps its last few folders, and with torch this one is 1 GB


def install(local, venv, requirement):
    """Constraints only choose versions: what pyproject.toml does not ask for is not installed."""
    pip = [venv / "bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt"]
    local.run(*pip, requirement, timeout=INSTALL_SECONDS)
    where = local.run(venv / "bin/python", "-c", "import meshctl.rdma as m; print(m.__file__)")
    assert where.stdout.startswith(str(venv))


def can_import(local, venv, module):
    return local.run(venv / "bin/python", "-c", f"import {module}", status=None).returncode == 0


@pytest.mark.long
def test_the_wheel_with_its_train_extra_trains_the_starter(local, repository, venv):
    # `build` makes the sdist, and then the wheel from that.
    local.run(sys.executable, "-m", "build", "--no-isolation", "--outdir", "dist", repository)
    (wheel,) = local.folder.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        names = set(archive.namelist())
    templates = {
        f"meshctl/report/templates/{path.name}"
        for path in (ROOT / "meshctl/report/templates").iterdir()
    }
    assert {"meshctl/py.typed", "meshctl/rdma/probing/probe.py", *templates} <= names
    assert {name.partition("/")[0] for name in names} == {"meshctl", "hostmesh-0.1.0.dist-info"}
    install(local, venv, f"{wheel}[train]")

    local.run(venv / "bin/meshctl", "init")
    output = local.run(venv / "bin/meshctl", "up", "mesh.yaml").stdout

    losses = [float(loss) for loss in re.findall(r"loss ([0-9.]+)", output)]
    assert losses[-1] < losses[0] / 2
    local.assert_nothing_left()


def test_the_bare_package_from_git_runs_a_command_and_writes_both_pages(local, repository, venv):
    install(local, venv, f"git+file://{repository}")
    assert not can_import(local, venv, "torch")
    meshctl = venv / "bin/meshctl"
    config = local.config(trainer={"command": ["python", "-c", "import sys; print(sys.prefix)"]})

    output = local.run(meshctl, "up", config).stdout
    local.run(meshctl, "report", "mesh", "--html", "timeline.html")
    local.run(meshctl, "rdma-check", "--html", "fabric.html")

    assert str(venv) in output
    assert 'aria-label="Timeline"' in (local.folder / "timeline.html").read_text()
    assert "<figure>" in (local.folder / "fabric.html").read_text()
    local.assert_nothing_left()
