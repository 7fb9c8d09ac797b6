"""The lighthouse process, on torchft's real Rust module and on changed ones."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from meshctl import entry
from meshctl.worker.compat import torchft
from meshctl.worker.lighthouse import Settings
from tests.site import ROOT, eventually

TIMEOUT = timedelta(seconds=30)


@pytest.fixture(scope="module")
def coordination():
    return torchft.load_coordination()


@pytest.fixture
def start(local, agent):
    def start(settings, **env):
        command = entry.command("meshctl.worker.lighthouse", [json.dumps(settings._asdict())])
        process = local.start(*command, env=agent.env | env)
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


def test_it_runs_without_torch_and_logs_its_port(start, agent):
    process, url = start(Settings(1, 1, 1))
    log = read_until(process, f"ready at {url} after")
    assert re.match(r"\d{4}-\S+Z INFO meshctl.worker.lighthouse: starting", log)
    assert not any("libtorch" in m.path for m in psutil.Process(process.pid).memory_maps())
    assert agent.heard("warning") == []


@pytest.mark.parametrize("min_replicas", [1, 2])
def test_a_replacement_repeats_no_quorum_id(start, agent, coordination, min_replicas):
    _, url = start(Settings(min_replicas, 0.3, 0.1, used_ids=7))
    client = coordination.LighthouseClient(url, TIMEOUT)
    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(client.quorum, f"r{n}", TIMEOUT) for n in range(min_replicas)]

        def is_granted():
            """As managers do, or these may expire before the placeholders have."""
            for n in range(min_replicas):
                client.heartbeat(f"r{n}")
            return all(quorum.done() for quorum in asked)

        eventually(is_granted)
    assert all(quorum.result().quorum_id > 7 for quorum in asked)
    assert agent.heard("warning") == []


def test_the_first_quorum_waits_for_every_replica(start, agent, coordination):
    process, url = start(Settings(1, 1, 60, expected=2))
    read_until(process, "holding the first quorum")
    eventually(lambda: torchft._count_heartbeating(url) == 2, "the placeholders")
    client = coordination.LighthouseClient(url, TIMEOUT)
    with pytest.raises(TimeoutError):
        client.quorum("quick", timedelta(seconds=0.5))

    def keep_alive_until_quorum():
        for name in ("quick", "slow"):
            client.heartbeat(name)
        return asked[0].done()

    with ThreadPoolExecutor() as pool:
        asked = [pool.submit(client.quorum, name, TIMEOUT) for name in ("quick", "slow")]
        eventually(keep_alive_until_quorum, "a quorum")
    assert [member.replica_id for member in asked[0].result().participants] == ["quick", "slow"]
    read_until(process, "released the first quorum")
    assert agent.heard("warning") == []


def test_a_moved_rust_module_is_reached_by_its_public_name(start, agent, coordination, tmp_path):
    moved = tmp_path / "changed" / "torchft" / "native"
    moved.mkdir(parents=True)
    (moved / Path(coordination.__file__).name).symlink_to(coordination.__file__)
    (moved.parent / "__init__.py").touch()
    (moved.parent / "coordination.py").write_text("from torchft.native._torchft import *")

    _, url = start(Settings(1, 1, 0.1), PYTHONPATH=f"{tmp_path / 'changed'}:{ROOT}")

    assert "'lighthouse without torch'" in agent.wait_for("warning")[0]
    assert coordination.LighthouseClient(url, TIMEOUT).quorum("only", TIMEOUT).quorum_id == 1


@pytest.fixture
def fresh_warnings(monkeypatch):
    for patch in (torchft.SKIP_QUORUM_IDS, torchft.HOLD_FIRST_QUORUM):
        monkeypatch.setattr(patch, "_warned", False)


@pytest.mark.usefixtures("fresh_warnings")
@pytest.mark.parametrize(
    "client",
    [SimpleNamespace(), SimpleNamespace(_quorum=lambda **_: SimpleNamespace(quorum_id=1))],
    ids=["no method", "no effect"],
)
def test_ids_that_cannot_be_skipped_leave_a_working_lighthouse(start, coordination, capfd, client):
    _, url = start(Settings(1, 0.3, 0.1))
    changed = SimpleNamespace(
        ManagerServer=coordination.ManagerServer, ManagerClient=lambda *_: client
    )
    torchft.skip_quorum_ids(changed, url, count=7, min_replicas=1)
    assert "the patch 'skip quorum ids' does not apply" in capfd.readouterr().err

    def gets_a_quorum():
        # A request counts as one heartbeat, which can expire together with the placeholder's last.
        with contextlib.suppress(TimeoutError):
            return coordination.LighthouseClient(url, TIMEOUT).quorum("only", timedelta(seconds=1))

    eventually(gets_a_quorum)


@pytest.mark.usefixtures("fresh_warnings")
def test_a_changed_status_page_ends_the_hold(start, coordination, capfd, monkeypatch):
    _, url = start(Settings(1, 0.3, 0.1))
    monkeypatch.setattr("http.client.HTTPResponse.read", lambda _: b"<p>redesigned</p>")
    torchft.hold_first_quorum(coordination, url, replicas=2, heartbeat_timeout=1, join_timeout=60)
    assert "the patch 'hold first quorum' does not apply" in capfd.readouterr().err
