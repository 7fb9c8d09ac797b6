"""Today's code against a live run that the released commit started."""

import psutil
import pytest

from tests.release import RELEASE, unpack
from tests.site import ROOT, eventually

STEPPER = """\
import itertools, time, meshctl
print("stepping")
for step in itertools.count(1):
    meshctl.progress(step)
    time.sleep(0.05)
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    folder = tmp_path_factory.mktemp("release")
    if not unpack(folder):
        pytest.skip(f"this checkout's history lacks {RELEASE}")
    return folder


@pytest.fixture
def installed(local, release):
    """A link to the code that a live run uses. The run is at its first step."""
    link = local.folder / "installed"
    link.symlink_to(release)
    local.write("stepper.py", STEPPER)
    config = local.config(mesh={"spares": 1}, trainer={"command": "python stepper.py"})
    old = {"PYTHONPATH": link}
    where = local.run(local.python, "-c", "import meshctl; print(meshctl.__file__)", env=old)
    assert where.stdout.startswith(str(link))
    local.cli("up", config, "--detach", env=old)
    local.wait_event("replica_joined")
    return link


def test_the_cli_shows_and_stops_it(local, installed):
    first = local.status()
    assert (first["state"], len(first["workers"])) == ("running", 1)
    eventually(lambda: local.status()["replicas"][0]["step"] > first["replicas"][0]["step"])
    assert [run["id"] for run in local.json("ls")["runs"]] == [first["id"]]
    assert "stepping" in local.cli("logs").stdout
    assert local.cli("exec", "mesh", "--", "echo", "hi").stdout == "--- local[0-1]\nhi\n"
    assert local.json("rdma-check", "--run", "mesh")["verdict"] == "pass"
    assert "a release that has no updates" in local.cli("update", "mesh", status=2).stderr
    local.cli("inject", "mesh", "kill")
    local.wait_event("replica_joined", 2)
    assert "was killed by SIGKILL" in local.cli("report").stdout

    local.cli("down", "mesh")

    local.assert_nothing_left()
    last = local.status()
    assert (last["state"], last["cause"]) == ("stopped", "stopped on request")


def test_the_python_api_runs_actors_on_it(local, installed):
    code = """
import os, meshctl
class Where(meshctl.Actor):
    @meshctl.endpoint
    def host(self): return os.environ["MESHCTL_HOST"]
with meshctl.attach() as run:
    procs = run.state().replica_0.spawn_procs()
    print(procs.spawn("where", Where).host.call_one().get())
"""
    assert local.run(local.python, "-c", code).stdout == "local0\n"
    local.assert_nothing_left()


def test_it_outlives_an_upgrade_in_place(local, installed):
    """The old agents start the supervisor by its old name, and get today's."""
    before = local.status()
    installed.unlink()
    installed.symlink_to(ROOT)

    psutil.Process(before["supervisor"]["pid"]).kill()
    local.wait_event("supervisor_started", epoch=2)
    assert local.status()["workers"] == before["workers"]
    local.cli("inject", "mesh", "kill")
    local.wait_event("replica_joined", 2)
    other = next(h["name"] for h in before["hosts"] if h["name"] != before["supervisor"]["host"])
    local.cli("inject", "mesh", "kill-agent", "--host", other)
    local.wait_event("host_joined", host="local2")

    local.cli("down", "mesh")
    local.assert_nothing_left()
