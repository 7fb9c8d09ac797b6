"""Public captures of real machines. They are not in the project, so these skip without them."""

import tarfile
from collections import Counter

import pytest

from meshctl.rdma.analysis import fleet
from meshctl.rdma.host import affinity
from tests.rdma.sysfs import codes, survey_of


@pytest.fixture(scope="module")
def capture(data, tmp_path_factory):
    def unpack(name):
        folder = tmp_path_factory.mktemp(name)
        with tarfile.open(data / "sysfs" / f"{name}.tar.gz") as archive:
            archive.extractall(folder)
        return folder / "sys"

    return unpack


def chosen(found):
    return [(port.name, port.rate_gbps) for port in found.selected]


def test_h100_leaves_out_its_ethernet_bond(capture, local):
    document = local.json("devices", "--sysfs", capture("gpud-h100"))
    ports = {port["device"]: port for port in document["ports"]}
    assert [port["rate_gbps"] for port in ports.values() if port["selected"]] == [400] * 8
    assert ports["mlx5_bond_0"]["reason"] == "its link layer is Ethernet, not InfiniBand"
    (blind,) = document["findings"]
    assert (blind["device"], "link_downed at its maximum" in blind["message"]) == ("mlx5_1", True)


def test_a100_hosts_alone(capture):
    good = survey_of(capture("gcm-a100-good"))
    assert ([rate for _, rate in chosen(good)], good.findings) == ([200] * 8, [])
    assert survey_of(capture("gcm-a100-bad-rate")).findings == []
    stuck = survey_of(capture("gcm-a100-stuck"))
    assert sorted((f.code, f.device) for f in stuck.findings) == [
        ("no-subnet-manager", "mlx5_6"),
        ("no-subnet-manager", "mlx5_8"),
    ]
    down = survey_of(capture("gcm-a100-operstate-down"))
    assert (len(down.selected), codes(down, "info"), codes(down)) == (
        8,
        ["netdev-down"],
        ["netdev-down"],
    )


def test_a100_hosts_as_a_fleet(capture):
    kinds = ("good", "bad-rate", "stuck", "operstate-down", "misbound")
    assigned = fleet.assign_rails(
        {kind: survey_of(capture(f"gcm-a100-{kind}")) for kind in kinds}, "auto"
    )
    failures = Counter((f.hosts, f.code) for f in assigned.findings if f.severity == "fail")
    assert failures == {(("bad-rate",), "slow-link"): 8, (("stuck",), "no-subnet-manager"): 2}
    (renamed,) = (rail for rail in assigned.rails if rail["good"].device == "mlx5_2")
    assert renamed["misbound"].device == "mlx5_12"


def test_old_and_odd_hardware(capture):
    mlx4 = survey_of(capture("hwloc-mlx4"))
    assert [(p.rate_gbps, len(p.gids), bool(p.pci)) for p in mlx4.selected] == [(56, 1, True)]
    assert chosen(survey_of(capture("hwloc-qib"))) == [("qib0:1", 40)]
    assert {port.name for port in survey_of(capture("procfs")).ports} >= {
        "mlx4_0:2",
        "hfi1_0:1",
        "mlx5_0:1",
    }
    rates = {port.name: port.rate_gbps for port in survey_of(capture("node-exporter")).ports}
    assert rates["i40iw0:1"] == 10


@pytest.mark.parametrize(
    ("name", "gpus_per_nic", "distances"),
    [
        ("azure-ndv2", [8], {"PHB": 4, "SYS": 4}),
        ("aws-p4d", [2] * 4, {"PIX": 8}),
        ("azure-ndv4", [1] * 8, {"PIX": 8}),
        ("azure-ndv5", [1] * 8, {"PIX": 8}),
        ("oci-flattened-b4", [1] * 8, {"PIX": 8}),
        ("oci-h100", [1] * 8, {"PIX": 8}),
    ],
)
def test_topologies(data, name, gpus_per_nic, distances):
    slots = affinity.from_topology(data / "topology" / f"{name}.xml")
    nics = {address: 200 for address, slot in slots.items() if slot.kind == "nic"}
    nearest = affinity.nearest(slots, nics).values()
    assert list(Counter(nic for nic, _ in nearest).values()) == gpus_per_nic
    assert Counter(distance for _, distance in nearest) == distances
