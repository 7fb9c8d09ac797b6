"""What one host can tell about itself: garbled files, GPUs, counters and C layouts."""

import ctypes
import shutil
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from meshctl.rdma.host import counters, gpus, inventory, nccl
from meshctl.rdma.host.gpus import Health, share_of
from meshctl.rdma.host.watch import PortWatch
from meshctl.rdma.verbs import structs
from meshctl.rdma.verbs.channel import QueuePairAddress
from tests.rdma.sysfs import adapter, codes, pci_device, put, roce, survey_of

GPU = {"vendor": "0x10de", "class": "0x030200"}


@settings(max_examples=60)
@given(st.data())
def test_no_garbled_or_missing_file_crashes_a_survey(tmp_path_factory, data):
    root = tmp_path_factory.mktemp("sys")
    slot = pci_device(
        root, "0000:01:00.0", numa_node=0, current_link_width=16, max_link_speed="32 GT/s"
    )
    roce(root, "mlx5_0", {1: ("192.0.2.1", 2)}, pci=slot)
    paths = sorted(path for path in root.rglob("*") if path.is_file())
    for path in data.draw(st.lists(st.sampled_from(paths), min_size=5, max_size=25, unique=True)):
        junk = st.binary(max_size=30) | st.sampled_from([b"N/A (no PMA)", b"-1", b"9" * 400, b"4:"])
        content = data.draw(st.none() | junk)
        path.unlink() if content is None else path.write_bytes(content)
    (port,) = survey_of(root).ports
    assert port.reason


@pytest.fixture
def machine(tmp_path):
    """Two GPUs and a NIC under one switch, a GPU under another, and one on the other socket."""
    up = "0000:00:01.0", "0000:01:00.0"
    adapter(
        tmp_path,
        "mlx5_0",
        pci=pci_device(tmp_path, *up, "0000:02:00.0", "0000:03:00.0", numa_node=0),
    )
    pci_device(tmp_path, *up, "0000:02:01.0", "0000:04:00.0", numa_node=0, **GPU)
    deeper = "0000:02:02.0", "0000:05:00.0", "0000:06:00.0"
    pci_device(tmp_path, *up, *deeper, "0000:07:00.0", numa_node=0, **GPU)
    pci_device(tmp_path, "0000:00:02.0", "0000:08:00.0", numa_node=0, **GPU)
    pci_device(tmp_path, "0000:80:01.0", "0000:81:00.0", numa_node=1, **GPU)
    return tmp_path


def test_gpudirect_needs_a_route_and_a_near_nic(machine):
    assert {gpu.gpudirect for gpu in survey_of(machine).gpus} == {"unknown"}
    put(machine / "module/nvidia_peermem", version="550")
    found = [(gpu.nic, gpu.distance, gpu.gpudirect) for gpu in survey_of(machine).gpus]
    distances = {"PIX": "likely", "PXB": "likely", "PHB": "no", "SYS": "no"}
    assert found == [("mlx5_0", *pair) for pair in distances.items()]


@pytest.mark.parametrize(
    ("health", "nics", "reason", "expected"),
    [
        ({"exports_dmabuf": True}, ["mlx5_0"], "by dma-buf", []),
        ({"exports_dmabuf": True}, [], "neither", ["no-gpudirect"]),
        (
            {"exports_dmabuf": True, "bar1_covers_memory": False},
            ["mlx5_0"],
            "BAR1",
            ["no-gpudirect"],
        ),
        ({"exports_dmabuf": True, "uncorrected_errors": 2}, ["mlx5_0"], "by dma-buf", ["gpu-ecc"]),
    ],
)
def test_what_nvml_says_decides_the_rest(machine, health, nics, reason, expected):
    answers = {"0000:04:00.0": Health(0, "GPU-0", **health)}
    (gpu,) = gpus.describe(machine, survey_of(machine).selected, {}, answers, nics)
    assert reason in gpu.reason
    assert [found.code for found in gpus.findings([gpu])] == expected


def test_a_gpu_on_a_chip_to_chip_link_may_use_its_cpus_nic(machine):
    health = Health(0, "GPU-0", exports_dmabuf=True, chip_to_chip=True)
    answers = dict.fromkeys(["0000:08:00.0", "0000:81:00.0"], health)
    found = gpus.describe(machine, survey_of(machine).selected, {}, answers, ["mlx5_0"])
    assert [(gpu.distance, gpu.gpudirect) for gpu in found] == [("PHB", "likely"), ("SYS", "no")]


def test_local_hosts_divide_the_gpus():
    assert [share_of(list("abcde"), i, 2) for i in range(3)] == [["a", "b"], ["c", "d"], ["a", "b"]]
    assert [share_of(["a"], i, 2) for i in range(2)] == [["a"], ["a"]]


def test_infiniband_crosses_routers_by_flid(tmp_path):
    adapter(tmp_path, "a", gids={0: ("fe80:0:0:1::5", None), 1: ("fec0:0:aa:1::5", None)})
    adapter(tmp_path, "b", gids={0: ("fe80::6", None)})
    routed, plain = (nccl.local_port(port, {}) for port in survey_of(tmp_path).ports)
    assert (routed.gid_index, plain.gid_index) == (1, 0)

    def route(local, gid):
        found = local.route_to(QueuePairAddress(1, 0, 7, gid, 4096, 1), needs_grh=False)
        return found.lid, found.gid

    assert route(plain, "fe80::9") == (7, None)
    assert route(routed, "fec0:0:bb:1::9") == (7, None), "another leaf of the same subnet"
    assert route(routed, "fec0:0:bb:2::9") == (0xBB, "fec0:0:bb:2::9")


def test_a_partition_is_found_by_its_key_on_each_port(tmp_path, monkeypatch):
    for name, keys in {"a": ["0xffff", "0x8600"], "b": ["0x0600"], "c": ["0xffff"]}.items():
        adapter(tmp_path, name)
        put(
            inventory.port_folder(name, 1, tmp_path) / "pkeys",
            **dict(zip("01", keys, strict=False)),
        )
    monkeypatch.setenv("NCCL_IB_PKEY", "3")
    assert [nccl.local_port(port, {}).pkey_index for port in survey_of(tmp_path).ports] == [3, 3, 3]
    monkeypatch.setenv("NCCL_IB_PKEY_VALUE", "0x8600")
    found = survey_of(tmp_path)
    assert [nccl.local_port(port, {}).pkey_index for port in found.selected] == [1, 0]
    assert codes(found, "fail") == ["unreachable"]


def test_roce_v1_is_used_when_asked_for(tmp_path, monkeypatch):
    roce(tmp_path, "a", {2: ("192.0.2.1", 1), 3: ("192.0.2.1", 2)})
    monkeypatch.setenv("NCCL_IB_ROCE_VERSION_NUM", "1")
    found = survey_of(tmp_path)
    assert (found.ports[0].gid_index, codes(found)) == (2, [])


def test_counters_are_read_again_after_a_port_was_gone(tmp_path):
    assert counters.read(tmp_path) == {}
    put(tmp_path / "counters", symbol_error=3, port_xmit_data=9)
    assert counters.read(tmp_path) == {"symbol_error": 3}


def test_only_growth_in_a_counter_counts():
    before = {"symbol_error": 7, "link_downed": 9, "port_rcv_errors": 3}
    after = {"symbol_error": 9, "link_downed": 0, "port_rcv_errors": 3, "rx_drops": 5}
    assert counters.growth(before, after) == {"symbol_error": 2}


def test_the_watch_reports_flaps_at_once_and_errors_once_a_minute(tmp_path):
    adapter(tmp_path, "a")
    port, watch = inventory.port_folder("a", 1, tmp_path), PortWatch(tmp_path)

    def after(now, errors, state="4: ACTIVE"):
        put(port, state=state)
        put(port / "counters", symbol_error=errors)
        return [message for _, message in watch.changes(["a:1"], now)]

    assert after(0, 40) == []
    assert after(5, 42) == ["a:1 counted errors: symbol_error +2"]
    assert after(10, 45, "1: DOWN") == ["a:1 went from ACTIVE to DOWN"]
    assert after(70, 46, "1: DOWN") == ["a:1 counted errors: symbol_error +4"]


def test_the_ctypes_structures_match_the_c_header(tmp_path, needs):
    header = Path("/usr/include/infiniband/verbs.h")
    needs(not (header.exists() and shutil.which("gcc")) and "no gcc and libibverbs-dev")

    def fields(kind, prefix="", base=0):
        for name, member in kind._fields_:
            if not name.startswith("_"):
                offset = base + getattr(kind, name).offset
                if member.__name__.startswith("_") and hasattr(member, "_fields_"):
                    yield from fields(member, f"{prefix}{name}.", offset)
                else:
                    yield prefix + name, offset, ctypes.sizeof(member)

    only_read = {"ibv_context", "ibv_qp"}
    claims = []
    for name, kind in vars(structs).items():
        if name.startswith("ibv_"):
            relation = ">=" if name in only_read else "<=" if name == "ibv_port_attr" else "=="
            claims.append(f"sizeof(struct {name}) {relation} {ctypes.sizeof(kind)}")
            for path, offset, size in fields(kind):
                claims.append(f"offsetof(struct {name}, {path}) == {offset}")
                claims.append(f"sizeof(((struct {name} *)0)->{path}) == {size}")
    asserts = "".join(f'_Static_assert({claim}, "");\n' for claim in claims)
    (tmp_path / "layout.c").write_text(f"#include <stddef.h>\n#include <{header}>\n{asserts}")
    done = subprocess.run(
        ["gcc", "-fsyntax-only", tmp_path / "layout.c"], capture_output=True, text=True
    )
    assert (done.returncode, len(claims) > 150) == (0, True), done.stderr


@pytest.mark.parametrize("vpd", ["V0 SMDL=SW_MNG", None], ids=["marked", "root's alone"])
@pytest.mark.parametrize("devices", [None, "^mlx5_bond"])
def test_the_ports_that_manage_an_nvswitch_are_never_chosen(tmp_path, vpd, devices):
    for function in range(4):
        pci = pci_device(tmp_path, f"0000:05:00.{function}", vpd=vpd)
        adapter(tmp_path, f"mlx5_z{function}", rate=100, pci=pci)
    assert survey_of(tmp_path, devices).selected == []
    for function in range(2):
        pci = pci_device(tmp_path, f"0000:20:00.{function}")
        adapter(tmp_path, f"mlx5_{function}", rate=100, pci=pci)
    assert [port.device for port in survey_of(tmp_path, devices).selected] == ["mlx5_0", "mlx5_1"]
