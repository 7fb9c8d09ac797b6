"""Each patch has its effect on the installed torch and torchft, and warns on changed ones."""

import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path
from types import SimpleNamespace

import pytest

from meshctl import entry, variables
from meshctl.worker.compat import patch, torch, torchft
from tests.site import ROOT
from tests.worker.fake_agent import FakeAgent

PREFIX = "meshctl: warning: "


def run_worker(args, **env):
    """Run rank 0 of a group of one under the shim. It must succeed."""
    agent = FakeAgent()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port, fd = listener.getsockname()[1], listener.fileno()
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "RANK": "0"}
        group |= {"WORLD_SIZE": "1", "GLOO_SOCKET_IFNAME": "lo", variables.LISTENER: str(fd)}
        process = subprocess.Popen(
            entry.command("meshctl.worker.shim", args),
            env={**os.environ, **agent.env, **group, **env},
            pass_fds=[fd],
            text=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    try:
        out, err = process.communicate(timeout=120)
    finally:
        process.kill()
        agent.close()
    assert process.returncode == 0, err
    warnings = [line.removeprefix(PREFIX) for line in err.splitlines() if line.startswith(PREFIX)]
    assert agent.heard("warning") == [[warning] for warning in warnings]
    return SimpleNamespace(out=out, warnings=warnings, agent=agent)


def patches_named(warnings):
    return [re.match(r"the patch '(.*?)'|", warning)[1] for warning in warnings]


@pytest.fixture(scope="module")
def real():
    done = run_worker([Path(__file__).with_name("use_upstream.py")])
    done.seen = json.loads(done.out.splitlines()[-1])
    return done


@pytest.mark.slow
class TestInstalledReleases:
    def test_every_patch_applies(self, real):
        # The one warning is from the script's last step, for which it has disabled logging.
        (warning,) = real.warnings
        assert "'commit log'" in warning
        assert "leave the logger torchft_commits enabled" in warning

    def test_the_checked_address_is_advertised(self, real):
        checked = re.escape(real.agent.address)
        assert re.fullmatch(rf"http://{checked}:\d+", real.seen["manager address"])
        assert re.fullmatch(rf"http://{checked}:\d+/checkpoint/", real.seen["healing address"])

    def test_a_hostname_that_the_script_gives_is_kept(self, real):
        assert real.seen["own address"].startswith("http://127.0.0.1:")

    def test_commits_are_reported_with_their_quorum(self, real):
        assert real.seen["records"] == [[0, 1, True], [1, 1, False], [1, 2, True]]
        assert real.agent.heard("step")[:3] == [[1, 1], [None, 1], [2, 2]]

    def test_a_commit_is_reported_with_logging_disabled(self, real):
        assert real.agent.heard("step")[3:] == [[1, None]]

    def test_abort_voids_one_step(self, real):
        assert real.seen["committed"] == [True, False, True]

    def test_the_flight_recorder_warning_is_logged_and_dropped(self, real):
        assert real.seen["noise"] == [True, False]

    @pytest.mark.parametrize("wait", ["for quorum", "for collective", "in torch.distributed"])
    def test_waiting_for_peers_is_recognised(self, real, wait):
        assert real.seen[f"waits {wait}"]

    def test_torch_is_reseeded(self, real):
        assert real.seen["seed"] != 0

    def test_backend_devices_are_listed(self, real):
        assert "cpu" in real.seen["gloo devices"]


@pytest.mark.slow
def test_a_store_that_takes_no_socket_is_served_on_the_same_port():
    script = """
        import os, socket, torch.distributed as dist
        from meshctl.worker.compat import torch
        real = dist.TCPStore
        dist.TCPStore = lambda host, port, is_master, wait_for_workers: real(
            host, port, is_master=is_master, wait_for_workers=wait_for_workers
        )
        listener = socket.create_server(("127.0.0.1", 0))
        port = listener.getsockname()[1]
        assert torch.serve_store(listener)
        print(real("127.0.0.1", port).add("count", 2))
    """
    done = run_worker(["-c", textwrap.dedent(script)])
    assert (done.out, patches_named(done.warnings)) == ("2\n", ["store socket"])


# As much of each library as the patches touch. A test changes one part, and sees one warning.
MODEL = {
    "torch/__init__.py": """
        __version__ = "2.99.0"
        from torch import distributed
        class default_generator:
            value = 0
            def seed(): default_generator.value += 1
        def initial_seed(): return default_generator.value
    """,
    "torch/distributed.py": """
        def TCPStore(host, port, is_master, wait_for_workers, master_listen_fd=None): pass
        def is_available(): return True
        def is_initialized(): return True
        class Backend: backend_capability = {"gloo": ["cpu", "cuda"]}
        class distributed_c10d:
            class _world: pg_map = {}
            def _abort_process_group(): pass
    """,
    "torchft-0.2.9.dist-info/METADATA": "Name: torchft\nVersion: 0.2.9\n",
    "torchft/__init__.py": """
        from torchft.manager import Manager
        class ProcessGroupGloo:
            def configure(self, store_addr): pass
        class ProcessGroupNCCL:
            def configure(self, store_addr): pass
        class DistributedDataParallel:
            def _comm_hook(state, bucket): pass
    """,
    "torchft/manager.py": """
        import logging, socket
        class Group:
            def abort(self): pass
        class Client:
            def _quorum(self): pass
        class Manager:
            _client = Client()
            def __init__(self, port=0, hostname=socket.gethostname(), retries=0):
                self._pg, self.advertised = Group(), locals().get("hostname")
            def current_step(self): return 5
            def should_commit(self):
                fields = {"step": 4, "quorum_id": 1, "commit_result": True}
                logging.getLogger("torchft_commits").info("", extra=fields)
                return True
            train_step = lambda self: self.should_commit()
    """,
    "torchft/checkpointing/http_transport.py": """
        import socket
        class HTTPTransport:
            def address(self): return f"http://{socket.gethostname()}:1/checkpoint/"
            def metadata(self): return self.address()
            def recv_checkpoint(self, src_rank, metadata, step, timeout): pass
    """,
    "train.py": """
        import signal, torch, torchft
        from torchft.checkpointing.http_transport import HTTPTransport
        from meshctl.worker import reports
        from meshctl.worker.compat.torch import backend_devices, reseed
        reseed()
        assert backend_devices("gloo") == ["cpu", "cuda"]
        signal.raise_signal(reports.FAULT_SIGNALS["abort"])
        manager = torchft.Manager()
        assert manager.train_step() and manager.train_step() and HTTPTransport().metadata()
        signal.raise_signal(reports.FAULT_SIGNALS["abort"])
        print("trained at", manager.advertised)
    """,
}


def run_on_model(folder, old="", new=""):
    """Run a script on the model libraries, with `old` replaced by `new` in their source."""
    assert any(old in text for text in MODEL.values())
    for name, text in MODEL.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        changed = text if name == "train.py" else text.replace(old, new)
        (folder / name).write_text(textwrap.dedent(changed))
    done = run_worker([folder / "train.py"])
    assert done.out.startswith("trained")
    return done


@pytest.mark.parametrize(
    ("old", "new"), [("", ""), ("port=0, hostname", "port=0, *, hostname"), ("2.99.0", "3.0.0a0")]
)
def test_a_newer_release_that_still_fits_is_patched_in_silence(tmp_path, old, new):
    done = run_on_model(tmp_path, old, new)
    assert (done.warnings, done.out) == ([], f"trained at {done.agent.address}\n")
    assert done.agent.heard("step") == [[5, 1]] * 2


@pytest.mark.parametrize(
    ("old", "new", "names"),
    [
        ("master_listen_fd", "listener", ["store socket"]),
        ("TCPStore", "Store", ["store socket", "store"]),
        ("default_generator", "generator", ["reseed"]),
        ("value += 1", "value += 0", ["reseed"]),
        ("backend_capability", "devices", ["backend devices"]),
        ("_abort_process_group", "abort", ["abort process groups"]),
        ("torchft_commits", "torchft.commits", ["commit log"]),
        ("commit_result", "result", ["commit log"]),
        ('"quorum_id": 1', '"quorum_id": object()', ["commit log"]),
        ("should_commit", "commit", ["step reports"]),
        ("hostname=", "host=", ["manager address"]),
        ("hostname=socket.gethostname()", "hostname=None", ["manager address"]),
        ("address", "url", ["healing address"]),
        ("{socket.gethostname()}", "elsewhere", ["healing address"]),
        ("import logging,", "__name__ = 'moved'; import logging,", ["flight recorder noise"]),
        ("self._pg", "self._group", ["abort communicator"]),
        ("def configure", "def connect", ["free survivors"]),
        ("def _quorum", "def _join", ["free survivors"]),
        ("src_rank", "source", ["free survivors"]),
        ("_comm_hook", "_hook", ["DDP errors"]),
    ],
)
def test_a_changed_release_gives_a_warning_and_the_script_runs(tmp_path, old, new, names):
    done = run_on_model(tmp_path, old, new)
    assert patches_named(done.warnings) == names
    for warning in done.warnings:
        assert re.search(r"to (torch 2\.99\.0|torchft 0\.2\.9) \(.+\), so .+\. Fix: .+", warning)
    assert [step for step, _ in done.agent.heard("step")] == [5, 5]


@pytest.mark.parametrize(
    ("old", "new", "fix"),
    [("2.99.0", "2.6.0+cpu", "torch>=2.7"), ("0.2.9", "0.3.0", "torchft>=0.2,<0.3")],
)
def test_an_untested_version_is_patched_and_named_once(tmp_path, old, new, fix):
    done = run_on_model(tmp_path, old, new)
    (warning,) = done.warnings
    assert f"{new} is untested" in warning
    assert warning.endswith(f"install '{fix}'")
    assert done.out == f"trained at {done.agent.address}\n"


def test_the_supported_versions_are_those_that_we_install():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    wanted = {torch.TORCH.requirement, torchft.TORCHFT.requirement}
    assert wanted <= set(project["optional-dependencies"]["train"])


def test_a_long_error_makes_one_short_line(capfd):
    upstream = patch.Upstream("absent", oldest=(1, 0))
    with patch.Patch(upstream, "example", loss="it is lost").guard():
        raise TypeError("an overload\n" * 1000)
    untested, failed = capfd.readouterr().err.splitlines()
    assert "absent (unknown version) is untested" in untested
    assert len(failed) < 500


def test_a_warning_does_not_need_stderr(agent):
    code = "import os; from meshctl.worker.compat import patch; os.close(2); patch.warn('a')"
    subprocess.run([sys.executable, "-c", code], env=os.environ | agent.env, check=True)
    assert agent.wait_for("warning") == ["a"]
