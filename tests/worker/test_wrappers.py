"""Scripts behind wrappers, and in interpreters that have no meshctl."""

import re
import socket

import pytest

from meshctl.worker import proxies
from tests.labs import images
from tests.site import Training

STUCK = """
import os, sys, time, meshctl
def stuck_here(): time.sleep(1000)
def main():
    meshctl.progress(3)
    print("RAN", *sys.version_info[:2])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0": stuck_here()
if __name__ == "__main__": main()
"""


def assert_its_hang_is_seen(local, command, **sections):
    local.write("stuck.py", STUCK)
    config = local.config(trainer={"command": command}, recovery={"hang_timeout": 1}, **sections)
    done = local.cli("up", config)
    (failure,) = local.events("replica_failed")
    assert (failure["kind"], "in stuck_here" in failure["detail"]) == ("hang", True)
    assert local.events("replica_joined")[0]["step"] == 3
    return done


@pytest.mark.parametrize(
    "command",
    [
        "sh -c 'python stuck.py; exit $?'",
        "timeout 100 setsid --wait python stuck.py",
        "./console-script",
        "sh -c 'kept=$(python stuck.py 2>&1); exit $?'",
        "sh -c 'PYTHONPATH=. python stuck.py; exit $?'",
    ],
)
def test_steps_stacks_and_hangs_are_seen_behind(local, command):
    local.write("console-script", "#!/usr/bin/env python\nimport stuck\nstuck.main()").chmod(0o755)
    assert_its_hang_is_seen(local, command)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["python stuck.py", "sh -c 'python stuck.py'"])
def test_workers_may_have_python_3_10_and_no_meshctl(local, needs, command):
    tools = images.from_conda_forge("python=3.10")
    needs(not tools and "that Python is installed with micromamba, which is missing")
    done = assert_its_hang_is_seen(local, command, setup=[f"export PATH={tools}:$PATH"])
    assert "RAN 3 10" in done.stdout
    modules = "forkserver, store, image, enter, backends, frozen"
    start = f"{images.__file__.rpartition('/tests/')[0]}/meshctl/worker/boot/meshctl_start.py"
    local.run(
        tools / "python",
        start,
        "meshctl.worker.shim",
        "-c",
        f"from meshctl.worker import {modules}",
    )


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.13", "3.15"])
def test_a_thread_keeps_no_newer_python_alive(local, needs, version):
    tools = images.from_conda_forge(f"python={version}")
    needs(not tools and "that Python is installed with micromamba, which is missing")
    code = (
        "import threading, time; threading.Thread(target=time.sleep, args=[999]).start(); exit(3)"
    )
    command = ["--set", "recovery.max_restarts=0", "--", tools / "python", "-c", code]
    assert "exited with status 3" in local.cli("up", *command, status=1, timeout=60).stderr


@pytest.mark.slow
def test_torchft_behind_a_wrapper_and_a_proxy_is_seen_and_heals(local):
    local.env["http_proxy"] = "http://127.0.0.1:9"
    training = Training(local)
    text = training.config.read_text().replace(
        "python ft_trainer", "timeout 1000 python ft_trainer"
    )
    training.config.write_text(text)
    training.start().kill_and_heal()


def test_the_placeholders_describe_the_replica(local):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = "echo IS {node_rank}/{nodes} {procs_per_host} {master_addr}:{master_port}"
    trainer = {"command": command, "env": {"MASTER_PORT": port}}
    config = local.config(mesh={"hosts_per_replica": 2, "procs_per_host": 2}, trainer=trainer)
    lines = sorted(re.findall("IS (.*)", local.cli("up", config).stdout))
    assert lines == [f"{node}/2 2 127.0.0.1:{port}" for node in (0, 0, 1, 1)]
    with socket.create_server(("127.0.0.1", port)):
        config = local.config(trainer=trainer, recovery={"max_restarts": 0})
        assert "change MASTER_PORT" in local.cli("up", config, status=1).stderr


def test_the_users_own_exemptions_from_a_proxy_stay():
    env = {"HTTPS_PROXY": "http://proxy", "NO_PROXY": ".site"}
    assert proxies.bypassing(["gpu01"], env)["no_proxy"] == ".site,localhost,127.0.0.1,gpu01"
    assert proxies.bypassing(["gpu01"], {}) == {}
