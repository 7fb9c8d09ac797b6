"""What the workers' NCCL is told: GIDs, its network, and the interface for its sockets."""

import asyncio
import dataclasses
import os
import subprocess
import sys

import pytest
from msgspec.structs import replace

from meshctl.check import nccl_settings
from meshctl.config.spec import Config, RdmaConfig, TrainerConfig
from meshctl.rdma.analysis.fleet import Fleet
from meshctl.rdma.host import addresses, inventory, nccl
from meshctl.rdma.host.addresses import Interface
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.plugins import Installation
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing.prober import Prober
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import Interpreter
from tests.rdma.sysfs import adapter, pci_device, roce, survey_of

USUAL = {0: ("fe80::1", 1), 1: ("fe80::1", 2), 2: ("192.0.2.6", 1), 3: ("192.0.2.6", 2)}


@pytest.mark.parametrize(
    ("table", "version", "index"),
    [
        (USUAL, "2.21.5", None),
        (USUAL, "3.0.1", None),
        (USUAL, "2.20.5", "3"),
        (USUAL, None, "3"),
        ({0: ("fe80::1", 2), 1: ("169.254.0.9", 2), 2: ("192.0.2.6", 2)}, "2.27.5", None),
        ({0: ("fe80::1", 2), 1: ("2001:db8::5", 1), 2: ("2001:db8::5", 2)}, "2.27.5", None),
        ({0: ("fe80::1", 1), 1: ("fe80::1", 2)}, "2.27.5", "1"),  # NCCL's search would stay at 0
    ],
)
def test_the_gid_is_pinned_only_if_nccl_might_not_find_it(tmp_path, table, version, index):
    roce(tmp_path, "mlx5_0", table)
    env = nccl.fabric_env(survey_of(tmp_path).selected, version)
    assert env.get("NCCL_IB_GID_INDEX") == index


def test_the_settings_still_hold_when_a_flap_has_moved_the_gid(tmp_path, monkeypatch):
    roce(tmp_path / "before", "mlx5_0", USUAL)
    roce(tmp_path / "after", "mlx5_0", {2: ("10.0.0.1", 2), 4: USUAL[2], 5: USUAL[3]})
    for name, value in nccl.fabric_env(survey_of(tmp_path / "before").selected, "2.27.5").items():
        monkeypatch.setenv(name, value)
    assert [port.gid_index for port in survey_of(tmp_path / "after").selected] == [5]


def build(folder, name, source, *flags):
    folder.mkdir(parents=True, exist_ok=True)
    command = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", folder / name, *flags]
    subprocess.run(command, input=source, text=True, check=True)


def plugin(network, more=""):
    return f'struct {{ const char *name; }} ncclNetPlugin_v9 = {{"{network}"}}; {more}'


@pytest.fixture
def look(shared_job, tmp_path):
    """Looks through a real agent, with `tmp_path` on the workers' paths."""
    view = shared_job._run._view
    record = next(iter(view.state.hosts.values()))
    env = {"LD_LIBRARY_PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    interpreter = Interpreter(sys.executable, str(tmp_path), lambda _: env, None)

    async def ask(gpus, settings):
        host = dataclasses.replace(RemoteHost.of(record, view.folder, 30), gpus=list(gpus))
        surveys = {host.name: Survey(settings=settings)}
        try:
            found = await nccl_settings.look({host.name: host}, surveys, interpreter, 60)
            return found.get(host.name)
        finally:
            host.disconnect()

    return lambda gpus=("0",), **settings: asyncio.run(ask(gpus, settings))


def test_the_look_finds_the_workers_nccl_and_the_plugin_that_it_would_load(look, tmp_path):
    version = "int ncclGetVersion(int *code) { *code = 22705; return 0; }"
    build(tmp_path / "nvidia/nccl/lib", "libnccl.so.2", version)
    build(tmp_path, "libnccl-net-ofi.so", plugin("Libfabric"))
    assert look() == Installation("2.27.5", [], [], "libnccl-net-ofi.so")
    build(tmp_path, "libnccl-net.so", plugin("IBext_v9"))
    assert look().networks == ["IBext_v9"]
    assert look(NCCL_NET_PLUGIN="absent,ofi").networks == ["Libfabric"]
    assert look(NCCL_NET_PLUGIN=str(tmp_path / "libnccl-net-ofi.so")).networks == ["Libfabric"]
    assert look(NCCL_NET_PLUGIN="none").networks == []
    assert look(gpus=()) is None


def test_the_look_shows_a_missing_dependency_and_outlives_a_plugin_that_crashes(look, tmp_path):
    build(tmp_path / "elsewhere", "libfabric-of-the-test.so", "int fi_getinfo(void) { return 0; }")
    source = plugin("Libfabric", "int fi_getinfo(void); int f(void) { return fi_getinfo(); }")
    build(tmp_path, "libnccl-net.so", source, f"-L{tmp_path}/elsewhere", "-lfabric-of-the-test")
    found = look()
    assert (found.networks, "libfabric-of-the-test.so" in found.errors[0]) == ([], True)

    dies = "void _exit(int); __attribute__((constructor)) void f(void) { _exit(9); }"
    build(tmp_path, "libnccl-net.so", dies)
    assert look() is None


BARE = Installation("2.27.5")
AWS, HPCX = replace(BARE, networks=["Libfabric"]), replace(BARE, networks=["IBext_v9"])


def networks(mode, fabric, found, *, lone=False, command=("python", "train.py"), settings=None):
    port = Port(device="nic0", fabric=fabric, selected=True) if fabric else None
    in_use = [port] if port and mode != "off" else []
    return nccl_settings.Networks(
        Config(rdma=RdmaConfig(mode), trainer=TrainerConfig(command)),
        {"h": Survey(ports=in_use, has_adapters=bool(port), settings=settings or {})},
        Fleet([{"h": port} for port in in_use], []),
        {"h": found} if found else {},
        lone,
    )


@pytest.mark.parametrize(
    ("mode", "fabric", "found", "network", "severity"),
    [
        ("require", "infiniband", BARE, "IB", None),
        ("require", "infiniband", HPCX, None, None),
        ("require", "infiniband", AWS, None, None),  # an image made for every cloud
        ("require", "infiniband", None, None, None),
        ("auto", "infiniband", BARE, None, None),
        ("require", "efa", AWS, "Libfabric", None),
        ("require", "efa", BARE, None, "fail"),
        ("require", "efa", HPCX, None, "fail"),
        ("require", "efa", None, None, None),  # no GPUs
        ("auto", "efa", BARE, None, "warn"),
        ("off", "efa", AWS, "Socket", None),
        ("off", None, None, "Socket", None),
        ("off", None, replace(BARE, networks=["FasTrak"]), None, None),
    ],
)
def test_nccl_net_and_the_efa_plugin(mode, fabric, found, network, severity):
    planned = networks(mode, fabric, found)
    assert planned.env("h").get("NCCL_NET") == network
    expected = [("no-efa-plugin", severity, ("h",))] if severity else []
    assert [(f.code, f.severity, f.hosts) for f in planned.findings()] == expected


@pytest.mark.parametrize(
    "case",
    [{"lone": True}, {"command": ("bash", "train.sh")}, {"settings": {"NCCL_IB_DISABLE": "1"}}],
)
def test_require_leaves_nccl_net_alone_where_it_could_break_a_run(case):
    assert "NCCL_NET" not in networks("require", "infiniband", BARE, **case).env("h")


def test_one_host_needs_no_efa_plugin():
    assert networks("require", "efa", BARE, lone=True).findings() == []


@pytest.mark.parametrize(
    ("others", "better"),
    [
        ({"ib0": 0}, ["ib0"]),
        ({"ens1": 400_000, "ib0": 200_000}, ["ib0", "ens1"]),
        ({"ib0": 10_000, "eth1": 25_000, "eth2": 0, "docker0": 100_000}, []),
    ],
)
def test_interfaces_that_beat_the_management_network(others, better):
    speeds = {"eth0": 25_000, **others}.items()
    offered = [Interface(name, f"10.{n}.0.1", "", mbps) for n, (name, mbps) in enumerate(speeds)]
    assert [interface.name for interface in addresses.better_than("eth0", offered)] == better


def test_the_prober_moves_to_each_adapters_numa_node_and_back(tmp_path, monkeypatch):
    for number, node in enumerate((1, 0, -1)):
        adapter(
            tmp_path, f"n{number}", pci=pci_device(tmp_path, f"0000:0{number}:00.0", numa_node=node)
        )
    allowed = os.sched_getaffinity(0)
    cpus = {0: {min(allowed)}, 1: {max(allowed)}}

    def bind_to_node(pid, node):  # this machine may have only one
        os.sched_setaffinity(pid, cpus[node] & os.sched_getaffinity(pid))

    monkeypatch.setattr(inventory, "SYSFS", tmp_path)
    monkeypatch.setattr("meshctl.system.bind_to_node", bind_to_node)
    prober, seen = Prober(), []
    for device in ("n0", "n1", "n2"):
        prober.move_next_to(device)
        seen.append(os.sched_getaffinity(0))
    os.sched_setaffinity(0, allowed)
    assert seen == [cpus[1], cpus[0], allowed]
