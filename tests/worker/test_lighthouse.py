"""The lighthouse process, ours and torchft's, as torchft's real client sees it."""

import json
import random
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from meshctl import entry
from meshctl.lighthouse.rule import Roll, Settings
from meshctl.worker.compat import torchft
from tests.site import ROOT

TIMEOUT = timedelta(seconds=30)


@pytest.fixture(scope="module")
def coordination():
    return torchft.load_coordination()


@pytest.fixture
def start(local, agent):
    def start(settings, stdin=subprocess.DEVNULL, **env):
        command = entry.command("meshctl.worker.lighthouse", [json.dumps(settings._asdict())])
        process = local.start(*command, env=agent.env | env, stdin=stdin)
        (port,) = agent.wait_for("port")
        return process, f"http://{agent.address}:{port}"

    return start


def read_until(process, text):
    lines = []
    for line in process.stderr:
        lines.append(line)
        if text in line:
            return "".join(lines)
    raise AssertionError(f"no {text!r} in {lines}")


@pytest.mark.parametrize("expected", [0, 1], ids=["torchft's", "ours"])
def test_it_runs_without_torch_and_logs_its_port(start, agent, expected):
    process, url = start(Settings(1, 1, 1, expected=expected))
    log = read_until(process, f"ready at {url} after")
    assert re.match(r"\d{4}-\S+Z INFO meshctl.worker.lighthouse: starting", log)
    assert not any("libtorch" in m.path for m in psutil.Process(process.pid).memory_maps())
    assert agent.heard("warning") == []


def ask_together(coordination, url, names, **request):
    client = coordination.LighthouseClient(url, TIMEOUT)
    with ThreadPoolExecutor(len(names)) as pool:
        return list(pool.map(lambda name: client.quorum(name, TIMEOUT, **request), names))


@pytest.mark.parametrize("min_replicas", [1, 2])
def test_a_replacement_repeats_no_quorum_id(start, coordination, min_replicas):
    _, url = start(Settings(min_replicas, 30, 30, used_ids=10**12, expected=2))
    quorums = ask_together(coordination, url, ["a", "b"])
    assert [quorum.quorum_id for quorum in quorums] == [10**12 + 1] * 2


def test_a_members_description_arrives_whole(start, coordination):
    _, url = start(Settings(1, 30, 30, expected=1))
    told = {"address": "x", "store_address": "y", "step": 2**40, "world_size": 8, "data": {"é": 1}}
    (quorum,) = ask_together(coordination, url, ["réplica"], **told)
    (member,) = quorum.participants
    assert {name: getattr(member, name) for name in told} == told
    assert member.replica_id == "réplica"


def test_a_request_that_is_given_up_counts_no_more(start, coordination):
    _, url = start(Settings(2, 3600, 0.2, expected=2))
    client = coordination.LighthouseClient(url, TIMEOUT)
    for name in ("a", "b"):
        with pytest.raises(TimeoutError):
            client.quorum(name, timedelta(seconds=0.3))
        client.heartbeat(name)


def test_the_roll_puts_a_dead_replica_out_before_its_heartbeat_expires(start, coordination):
    process, url = start(Settings(1, 3600, 3600, expected=2), stdin=subprocess.PIPE)
    print(json.dumps(Roll(["a", "b"])), file=process.stdin, flush=True)
    ask_together(coordination, url, ["a", "b"])
    print(json.dumps(Roll(["a"], out=["b"])), file=process.stdin, flush=True)
    (quorum,) = ask_together(coordination, url, ["a"])
    assert (quorum.quorum_id, [m.replica_id for m in quorum.participants]) == (2, ["a"])
    process.terminate()
    assert process.wait(30) == 0


@pytest.mark.parametrize("expected", [0, 1], ids=["torchft's", "ours"])
def test_both_grant_the_same_quorums(start, coordination, expected):
    """Those that stay away are left behind after the join timeout."""
    _, url = start(Settings(3, 3600, 0.3, expected=expected))
    dice, last, quorum_id = random.Random(0), None, 0
    for step in range(8):
        names = last if last and dice.random() < 0.4 else sorted(dice.sample("abcd", 3))
        quorum_id += names != last
        for quorum in ask_together(coordination, url, names, step=step):
            assert [member.replica_id for member in quorum.participants] == names
            assert quorum.quorum_id == quorum_id
        last = names


def test_a_moved_rust_module_is_reached_by_its_public_name(start, agent, coordination, tmp_path):
    moved = tmp_path / "changed" / "torchft" / "native"
    moved.mkdir(parents=True)
    (moved / Path(coordination.__file__).name).symlink_to(coordination.__file__)
    (moved.parent / "__init__.py").touch()
    (moved.parent / "coordination.py").write_text("from torchft.native._torchft import *")

    _, url = start(Settings(1, 1, 0.1), PYTHONPATH=f"{tmp_path / 'changed'}:{ROOT}")

    assert "'lighthouse without torch'" in agent.wait_for("warning")[0]
    assert coordination.LighthouseClient(url, TIMEOUT).quorum("only", TIMEOUT).quorum_id == 1
