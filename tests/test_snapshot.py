"""Frozen code, and a warning where it is not frozen."""

import os
import py_compile
import re
import signal

import pytest

from meshctl.code import snapshot, tree
from meshctl.errors import ConfigError

# Its first start rewrites every file of the project, and dies.
TRAIN = """
import os, pathlib, sys
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    for name in ("train.py", "lib/model.py", "hyper.yaml", "run.sh"):
        pathlib.Path(name).write_text("print('SAW the edit')")
    os.kill(os.getpid(), 9)
from lib import model
data = pathlib.Path(__file__).with_name("data") / "set.txt"
print("SAW", model.NAME, pathlib.Path(sys.argv[-1].split("=")[-1]).read_text(), data.read_text())
pathlib.Path("checkpoint").touch()
"""


@pytest.fixture
def project(local):
    for folder in ("lib", "data"):
        (local.folder / folder).mkdir()
    files = {
        "train.py": TRAIN,
        "lib/model.py": "NAME = 'committed'",
        "run.sh": 'cd "$(dirname "$0")" && mkdir -p out && python train.py "$@" && touch out/x',
        "other.sh": 'python train.py "$@"',
        ".gitignore": "data/\r\n",
        "data/set.txt": "data",
    }
    for name, text in files.items():
        local.write(name, text)
    local.run(
        "sh", "-c", "git init -q; git add .; git -c user.name=a -c user.email=a@b commit -qm a"
    )
    local.write("lib/model.py", "NAME = 'uncommitted'")
    local.write("hyper.yaml", "untracked")
    return local


@pytest.mark.parametrize(
    "command",
    ["python train.py", "python -m train", "sh run.sh", "sh other.sh", "python train.py --torch"],
)
def test_a_restart_runs_the_code_as_it_was_submitted(project, command):
    if "--torch" in command:  # so that it is forked
        project.write("train.py", f"import torch{TRAIN}")
    trainer = {"command": f"{command} --config=hyper.yaml", "snapshot": True}

    done = project.cli("up", project.config(trainer=trainer))

    assert re.findall("SAW (.*)", done.stdout) == ["uncommitted untracked data"]
    assert (project.folder / "checkpoint").exists()
    assert "went into the snapshot" not in done.stderr
    assert (project.run_dir() / "code" / "data").is_symlink()
    assert (
        project.status()["commit"]
        == project.run("git", "rev-parse", "HEAD").stdout.strip() + "-dirty"
    )
    project.cli("prune", "--older-than", "1ms")
    assert (project.folder / "data" / "set.txt").exists()


def test_a_file_that_goes_into_the_snapshot_is_named(local):
    local.write("train.py", "import time; time.sleep(0.1); open(__file__ + '.pt', 'w')")
    (local.folder / "loop").symlink_to("loop")
    done = local.cli("up", "--set", "trainer.snapshot=true", "--", "train.py")
    assert re.search(r"1 file went into the snapshot, such as \S+/code/train.py.pt", done.stderr)


def test_without_a_snapshot_a_restart_on_changed_code_gets_a_warning(local):
    local.write("train.py", "import time; time.sleep(1000)")
    local.cli("up", local.config(trainer={"command": "python train.py"}), "--detach")
    for count in (1, 2):
        os.kill(local.wait_event("replica_started", count)["workers"][0]["pid"], signal.SIGKILL)
        local.wait_event("replica_started", count + 1)
        if count == 1:
            assert local.events("notice") == []
            local.write("train.py", "import time; time.sleep(2000)")
    assert "changed since the run was submitted: train.py;" in local.wait_event("notice")["message"]


def test_what_counts_as_code(project):
    for name in ("env/pyvenv.cfg", "lib/big.pt", "lib/keep.pt", "data/tracked.py"):
        (project.folder / name).parent.mkdir(exist_ok=True)
        project.write(name, "")
    project.write("lib/.gitignore", "\ufeff*.pt\n!keep.pt\n\\\n")
    project.run("git", "add", "--force", "data/tracked.py")
    left_out = [path for path, is_code in tree.walk(project.folder) if not is_code]
    assert [str(path.relative_to(project.folder)) for path in left_out] == [
        ".git",
        "data/set.txt",
        "env",
        "lib/big.pt",
    ]


def test_a_repository_at_home_is_no_project_even_through_a_link(tmp_path, monkeypatch):
    for folder in ("disk/.git", "disk/project"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "home").symlink_to("disk")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert tree.root_of(str(tmp_path / "home/project")) == tmp_path / "disk/project"


def test_a_module_without_its_source_is_imported_from_the_snapshot(project):
    py_compile.compile(project.folder / "lib/model.py", project.folder / "compiled.pyc")
    project.write("train.py", "import compiled; print('SAW', compiled.NAME)")
    trainer = {"command": "python -m train", "snapshot": True}
    assert "SAW uncommitted" in project.cli("up", project.config(trainer=trainer)).stdout


def test_too_much_is_refused_by_name(tmp_path):
    (tmp_path / "weights").mkdir()
    with (tmp_path / "weights" / "all.bin").open("wb") as sparse:
        sparse.truncate(snapshot.MAX_BYTES + 1)
    with pytest.raises(ConfigError, match=r"most of it in weights; list that in \.gitignore"):
        snapshot.survey(tmp_path, skipped=[])
