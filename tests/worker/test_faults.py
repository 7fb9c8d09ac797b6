"""What `meshctl inject NAME abort` does to a running trainer."""

import json
import re

import pytest

from meshctl import entry
from meshctl.worker import reports
from tests.site import Training, eventually

PLAIN_TRAINER = """
import os, time, torch, torch.distributed as dist, meshctl
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
for step in range(10**6):
    {collective}
    meshctl.progress(step)
    time.sleep(0.02)
"""


def discards(site, replica):
    text = (site.folder / "commits" / f"replica{replica}_rank0.jsonl").read_text()
    records = map(json.loads, text[: text.rfind("\n")].splitlines())
    return [record for record in records if record["event"] == "discard"]


@pytest.mark.slow
def test_abort_voids_a_torchft_step_and_restarts_nothing(local):
    training = Training(local).start()
    before = len(discards(local, 0))

    local.cli("inject", "mesh", "abort", "--replica", "0")

    eventually(lambda: discards(local, 0)[before:], "a discarded step")
    training.wait_full_strength()
    assert local.events("replica_failed") == []
    training.finish()


@pytest.mark.slow
@pytest.mark.parametrize(
    "collective",
    ["dist.all_reduce(torch.ones(1))", "model(torch.ones(2)).sum().backward()"],
    ids=["default group", "group held by DDP"],
)
def test_abort_fails_a_plain_script_which_is_restarted(local, collective):
    local.write("plain.py", PLAIN_TRAINER.format(collective=collective))
    config = local.config(mesh={"procs_per_host": 2}, trainer={"command": "python plain.py"})
    local.cli("up", config, "--detach")
    local.wait_event("replica_joined")

    local.cli("inject", "mesh", "abort", "--rank", "1")

    failure = local.wait_event("replica_failed", timeout=30)
    assert re.search(r"process group has not been initialized|gloo|pair closure", failure["detail"])
    local.wait_event("replica_joined", 2)
    local.cli("down", "mesh")


def test_abort_says_so_if_there_is_no_communicator(local, agent):
    code = f"import signal; signal.raise_signal({reports.FAULT_SIGNALS['abort']})"
    local.run(*entry.command("meshctl.worker.shim", ["-c", code]), env=agent.env)
    assert "had no effect" in agent.wait_for("warning")[0]
