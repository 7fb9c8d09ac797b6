"""torchft's nightly, which torchtitan tells its users to install, in place of the release."""

import subprocess
import sys

import pytest

from meshctl.worker.compat.torchft import TORCHFT
from tests.site import ROOT, Training

pytestmark = pytest.mark.long

# Peers can be reached only by the checked address.
UNKNOWN_HOST_NAME = "import socket; socket.gethostname = lambda: 'no such host'\n"


@pytest.fixture(scope="module")
def nightly():
    folder = ROOT / ".venv-nightly" / TORCHFT.nightly
    if not folder.exists():
        pip = [sys.executable, "-m", "pip", "install", "-qq", "--no-deps", "--target", folder]
        subprocess.run([*pip, f"torchft-nightly=={TORCHFT.nightly}"], check=True)
    return folder


@pytest.mark.parametrize("ddp", [False, True], ids=["allreduce", "DistributedDataParallel"])
def test_it_survives_kills_and_the_loss_of_its_lighthouse(local, nightly, ddp):
    local.env["PYTHONPATH"] = str(nightly)
    training = Training(local, timeout=3600, step_time=0, ddp=ddp, mesh={"replicas": 3})
    script = local.folder / "ft_trainer.py"
    says_which = "import torchft; print(torchft.__file__)\n"
    script.write_text(
        script.read_text().replace("def main", f"{UNKNOWN_HOST_NAME}{says_which}def main")
    )
    training.start()
    for turn in range(1, 4):
        local.cli("inject", "mesh", "kill", "--replica", "0")
        local.wait_event("replica_joined", turn + 1, replica=0)
        training.wait_full_strength()
        local.cli("inject", "mesh", "kill-lighthouse")
        local.wait_event("lighthouse_started", turn + 1)
        training.wait_full_strength()
    assert [replica["restarts"] for replica in local.status()["replicas"]] == [3, 0, 0]
    assert str(nightly) in local.cli("logs").stdout
    assert local.events("notice") == []
    training.finish()
