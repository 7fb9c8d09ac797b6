"""Whatever runs under torchrun runs at least as well under meshctl. `-s` shows both outcomes."""

import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.conformance.patterns import PATTERNS, Outcome
from tests.marks import mostly_long
from tests.site import Site, eventually

pytestmark = pytest.mark.slow
HUNG_SECONDS = 60


def prepare(site, pattern):
    shutil.copy(Path(__file__).with_name("job.py"), site.folder)
    for name, text in pattern.files.items():
        site.write(name, text + "\n").chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        site.env |= {"FREE_PORT": free.getsockname()[1], **pattern.env}
    site.env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    if "make.sh" in pattern.files:
        site.run("bash", "make.sh")


def observe(site, pattern, argv, last_words):
    """As in a job: SIGTERM is for the launcher, and all ends when that does."""
    folder, is_stopped = site.folder, pattern.right.status == "stopped"
    with (folder / "stderr").open("w") as stderr:
        launcher = site.start(*argv, stdout=subprocess.DEVNULL, stderr=stderr)
    if is_stopped:
        eventually(lambda: len(list(folder.glob("ready.*"))) == 2, "the workers")
        launcher.terminate()
    try:
        status = "failed" if launcher.wait(HUNG_SECONDS) else "succeeded"
    except subprocess.TimeoutExpired:
        status = "hung"
    site.close()
    worlds = [int(path.read_text()) for path in folder.glob("world.*")]
    said = (folder / "stderr").read_text().partition(last_words)[2]
    return Outcome(
        world=min(worlds) if len(worlds) == 2 else 0,
        status="stopped" if is_stopped and status != "hung" else status,
        saved=len(list(folder.glob("saved.*"))) == 2,
        names_cause=bool(pattern.cause and re.search(pattern.cause, said)),
    )


def under_meshctl(site, pattern):
    prepare(site, pattern)
    config = site.config(
        mesh={"procs_per_host": 2},
        setup=[pattern.setup] if pattern.setup else [],
        trainer={"command": shlex.split(pattern.command)},
        recovery={"max_restarts": 0, "hang_timeout": 3},
    )
    return observe(site, pattern, [site.python, "-m", "meshctl", "up", config], "\ncause:")


def under_torchrun(site, pattern):
    prepare(site, pattern)
    torchrun = f"{Path(sys.executable).with_name('torchrun')} --standalone --nproc-per-node=2"
    line = pattern.command if pattern.has_launcher else f"{torchrun} --no-python {pattern.command}"
    return observe(site, pattern, ["bash", "-c", f"{pattern.setup}\nexec {line}"], "Root Cause")


@pytest.mark.parametrize("name", mostly_long(PATTERNS, every=4))
def test_meshctl_gets_it_right(local, name):
    assert under_meshctl(local, PATTERNS[name]) == PATTERNS[name].right


@pytest.mark.long
@pytest.mark.parametrize("name", PATTERNS)
def test_meshctl_does_at_least_as_well_as_torchrun(tmp_path_factory, name):
    pattern = PATTERNS[name]
    ours = under_meshctl(Site(tmp_path_factory.mktemp("meshctl")), pattern)
    theirs = under_torchrun(Site(tmp_path_factory.mktemp("torchrun")), pattern)
    print(f"\n{name}: torchrun {'is right' if theirs == pattern.right else f'gives {theirs}'}")
    for mine, other, right in zip(ours, theirs, pattern.right, strict=True):
        assert mine == right or other != right
