"""What `ps` shows of workers."""

import contextlib
import json
import os
import subprocess
import sys

import psutil
import pytest

from meshctl import entry, variables
from meshctl.worker.place import Place
from tests.site import eventually

FACTS = """
import json, os, pathlib, sys
read = lambda name: pathlib.Path("/proc/self", name).read_text()
if sys.argv[1:2] == ["again"] and not os.environ.get("AGAIN"):
    os.execve(sys.executable, read("cmdline").split("\\0")[:-1], {**os.environ, "AGAIN": "1"})
print(json.dumps([sys.argv, *map(read, ("comm", "cmdline", "environ"))]))
"""


def cold(folder, *args, replica="0", rank=1, python=""):
    (folder / "facts.py").write_text(FACTS)
    place = Place(rank, 2, 0, 1, 2, "127.0.0.1", 1, "run")
    env = {**os.environ, "REPLICA_GROUP_ID": replica, variables.PLACE: str(place)}
    command = entry.command("meshctl.worker.shim", ["facts.py", *args], python, ["-X", "utf8"])
    argv, name, words, environ = json.loads(subprocess.check_output(command, cwd=folder, env=env))
    assert argv == ["facts.py", *args]
    assert {f"{key}={value}" for key, value in env.items()} <= set(environ.split("\0"))
    return name.strip(), [word.rstrip(" ") for word in words.split("\0")[:-1]]


@pytest.mark.parametrize("python", ["", sys.executable])
def test_a_cold_worker_keeps_a_command_line_that_starts_it_again(tmp_path, python):
    words = [sys.executable, "-X", "utf8", "-X", "replica0.rank1", "facts.py"]
    assert cold(tmp_path, "a é", python=python) == ("replica0.rank1", [*words, "a é"])
    assert cold(tmp_path, "again", "a b", python=python)[1] == [*words, "again", "a b"]


def test_a_long_name_is_shortened_and_not_cut(tmp_path):
    assert cold(tmp_path, replica="120", rank=4095)[0] == "r120.rank4095"


@pytest.mark.slow
def test_warm_workers_and_their_store_are_told_from_the_fork_server(local):
    local.write("train.py", "import signal, torch\nsignal.pause()\n")
    trainer = {"command": ["python", "train.py", "--note", "n" * 500]}
    local.cli("up", local.config(mesh={"procs_per_host": 2}, trainer=trainer), "--detach")
    wanted = {"replica0.rank0", "replica0.rank1", "replica0.store", "meshctl-forks"}

    def names():
        with contextlib.suppress(psutil.NoSuchProcess):  # a short-lived helper
            return {process.name() for process in local.processes()}
        return set()

    eventually(lambda: wanted <= names())

    def line(pid):
        return subprocess.check_output(["ps", "-ww", "-o", "args=", str(pid)], text=True).rstrip(
            "\n"
        )

    for worker in local.status()["workers"]:
        expected = f"{sys.executable} -X replica0.rank{worker['rank']} train.py --note {'n' * 500}"
        eventually(lambda: line(worker["pid"]) == expected, timeout=5)  # noqa: B023
        assert psutil.Process(worker["pid"]).environ()[variables.HOME] == str(local.home)
    (server,) = local.processes("forkserver")
    assert "___" not in line(server.pid)
    local.cli("down", "mesh")
