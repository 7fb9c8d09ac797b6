import asyncio
import json
import subprocess
import types

import pytest

from meshctl.check import backend
from meshctl.check.all_reduce import Success
from meshctl.check.collective import judge_transports
from meshctl.check.torches import Torches
from meshctl.rdma.analysis.results import CollectiveResult
from meshctl.worker.compat import nccl_log
from tests.site import eventually, supervisor_on

ON = {"collective": "on"}


def failures(report):
    found = (each for each in report["findings"] if each["severity"] == "fail")
    return [(each["code"], *each["hosts"]) for each in found]


def on_host(name, command):
    return [f'[ "$MESHCTL_HOST" != {name} ] || {command}']


@pytest.mark.parametrize(
    ("log", "expected"),
    [
        ("Channel 00/0 : 0[0] -> 8[0] [send] via NET/IB/0/GDRDMA", ["IB"]),
        ("Channel 03 : 1[c1000] -> 0[c1000] [receive] via NET/Socket/1 comm 0x7f", ["Socket"]),
        ("Channel 00/0 : 3[3] -> 14[6] [send] via NET/AWS Libfabric/3(0)", ["AWS Libfabric"]),
        ("NET/OFI Selected provider is tcp\n[send] via NET/Libfabric/0", ["Socket"]),
        ("Channel 00/0 : 3[3] -> 4[0] via P2P/MNNVL", ["MNNVL"]),
        ("Using network Socket\nChannel 00 : 2[af000] -> 3[b1000] via P2P/IPC", []),
    ],
)
def test_the_transport_is_that_of_nccls_channels(log, expected):
    assert nccl_log.transports(log) == expected


@pytest.mark.parametrize(
    ("mode", "over_verbs", "expected"),
    [
        ("require", True, ["fail"]),
        ("auto", True, ["warn"]),
        ("auto", False, []),
        ("off", False, []),
    ],
)
def test_sockets_fail_under_require(mode, over_verbs, expected):
    done = CollectiveResult("nccl", ["IB", "Socket"], ["a", "b"], 16)
    success = Success(done, {"a": {"IB"}, "b": {"Socket"}})
    found = list(judge_transports(success, mode, over_verbs=over_verbs))
    assert [(each.severity, each.hosts) for each in found] == [(s, ("b",)) for s in expected]


@pytest.mark.slow
def test_it_can_be_asked_for_without_gpus_and_has_a_rank_for_each_worker(local):
    config = local.config(mesh={"hosts_per_replica": 2, "procs_per_host": 2}, health=ON)
    report = local.json("rdma-check", config, env={"CUDA_VISIBLE_DEVICES": ""})
    done = report["collective"]
    assert (done["backend"], done["transports"], done["ranks"]) == ("gloo", ["TCP"], 4)
    assert (report["stages"][-1]["verdict"], done["gbps"] > 0) == ("pass", True)
    local.assert_nothing_left()


# The workers' settings reach the all_reduce, so `setup` can break one host's torch.
WRONG_SUMS = """
import sys
if "meshctl.worker.collective" in sys.orig_argv:
    import torch.distributed as dist
    honest = dist.all_reduce
    def all_reduce(tensor):
        tensor[5] += dist.get_world_size() > 1
        honest(tensor)
    dist.all_reduce = all_reduce
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "source", "words"),
    [
        ("sitecustomize.py", WRONG_SUMS, "sums came out wrong"),
        pytest.param(
            "torch.py",
            "import time; time.sleep(600)",
            "torch did not load within",
            marks=pytest.mark.long,
        ),
        ("torch.py", "raise OSError('libcudart is gone')", "OSError: libcudart is gone"),
    ],
    ids=["wrong sums", "stuck", "broken"],
)
def test_a_host_with_a_bad_torch_is_named_and_the_rest_pass(local, file, source, words):
    (local.folder / "bad").mkdir()
    local.write(f"bad/{file}", source)
    config = local.config(
        mesh={"hosts_per_replica": 3},
        setup=on_host("local1", f"export PYTHONPATH={local.folder}/bad"),
        recovery={"host_timeout": 5},
        health=ON,
    )
    report = local.json("rdma-check", config, status=4)
    assert failures(report) == [("collective-failed", "local1")]
    assert words in report["findings"][0]["message"]
    assert report["collective"]["hosts"] == ["local0", "local2"]
    local.assert_nothing_left()


def test_a_warm_host_sets_no_deadline_for_a_cold_ones_torch(monkeypatch):
    async def load(host, _):
        await asyncio.sleep(0.2 if host.name == "cold" else 0)
        return backend.Capabilities({}, 0, mpirun=False)

    monkeypatch.setattr(backend, "ask", load)
    hosts = [types.SimpleNamespace(name=name) for name in ("warm", "cold")]
    assert asyncio.run(Torches(warm={"warm"}).of(hosts, None, grace=0)).unable == {}


@pytest.mark.slow
def test_a_newcomer_whose_torch_is_broken_fails_although_it_is_checked_alone(local):
    (local.folder / "bad").mkdir()
    local.write("bad/torch.py", "raise OSError('libcudart is gone')")
    config = local.config(
        mesh={"replicas": 1, "hosts_per_replica": 2},
        trainer={"command": "sleep 600"},
        setup=on_host("local2", f"export PYTHONPATH={local.folder}/bad"),
        health=ON,
    )
    local.cli("up", config, "--detach")
    local.wait_event("replica_started")
    local.cli("inject", "mesh", "kill-supervisor")
    local.wait_event("supervisor_started", count=2)
    local.cli("inject", "mesh", "kill-agent", "--host", "local1")
    local.wait_event("checked", count=2)
    assert "libcudart is gone" in local.events("checked")[1]["failed"]["local2"]


@pytest.mark.slow
def test_a_failure_of_all_hosts_stops_no_run_that_did_not_ask_for_the_stage(local):
    program = "import os, torch; del os.environ['GLOO_SOCKET_IFNAME']; print('trained')"
    trainer = {"command": ["python", "-c", program], "env": {"GLOO_SOCKET_IFNAME": "nosuch0"}}
    config = local.config(mesh={"hosts_per_replica": 2}, trainer=trainer)
    done = local.cli("up", config, env={"CUDA_VISIBLE_DEVICES": "98,99"})
    assert done.stdout.count("trained") == 2
    assert "no one host can be singled out" in " ".join(done.stderr.split())
    local.cli("up", config, "--set", "health.collective=yes", status=4)


@pytest.mark.long
def test_a_host_whose_firewall_passes_only_the_probes_is_swapped(slurm):
    config = slurm.config(
        mesh={"hosts_per_replica": 3, "spares": 1},
        setup=supervisor_on("node1"),
        recovery={"host_timeout": 5},
        health={**ON, "command": ["sh", "-c", "until [ -e walled ]; do sleep 0.1; done"]},
        trainer={"command": ["python", "-c", "import os, torch; print(os.uname().nodename)"]},
    )
    up = slurm.start_cli("up", config)
    eventually(lambda: slurm.events("host_joined")[3:])
    ports = ", ".join(str(joined["port"]) for joined in slurm.events("host_joined"))
    wall = f"tcp dport != {{ 6817, 6818, 61001-63000, {ports} }} tcp flags == syn drop"
    rules = (
        "add table ip narrow; "
        "add chain ip narrow in { type filter hook input priority 0; }; "
        "add chain ip narrow out { type filter hook output priority 0; }; "
        f"add rule ip narrow in iif != lo {wall}; add rule ip narrow out oif != lo {wall}"
    )
    nft = ["ip", "netns", "exec", f"{slurm.lab.name}-node2", "nft"]
    subprocess.run([*nft, rules], env=slurm.lab.env, check=True)
    try:
        slurm.write("walled", "")
        output, _ = up.communicate(timeout=400)
    finally:
        subprocess.run([*nft, "delete table ip narrow"], env=slurm.lab.env, check=True)
    report = json.loads((slurm.run_dir() / "checks" / "1.json").read_text())
    assert failures(report) == [("collective-failed", "node2")]
    assert report["stages"][2]["verdict"] == "pass"
    assert sorted(line.split()[-1] for line in output.splitlines()) == ["node1", "node3", "node4"]
    slurm.assert_nothing_left()
