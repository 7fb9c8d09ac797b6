"""Failures that people have reported with RDMA and addresses, each with the right behaviour."""

import pytest
from msgspec.structs import replace

from meshctl.rdma.analysis import fleet
from meshctl.rdma.host import addresses, nccl, survey
from meshctl.rdma.host.addresses import Interface
from meshctl.rdma.verbs import Completion, Operation, VerbsError, causes
from meshctl.wire import Address
from tests.rdma.sysfs import adapter, codes, pci_device, put, roce, survey_of

BOND = {0: ("fe80::1", 1), 1: ("fe80::1", 2), 2: ("192.0.2.6", 1), 3: ("192.0.2.6", 2)}


def hosts(tmp_path, *names):
    return [tmp_path / name for name in names]


def assign_rails(roots, mode="auto"):
    return fleet.assign_rails({root.name: survey_of(root) for root in roots}, mode)


def blame(assigned):
    return [(f.code, f.severity, f.hosts, f.device) for f in assigned.findings]


def test_a_bond_gets_its_routable_v2_gid_and_a_forced_link_local_one_warns(tmp_path, monkeypatch):
    roce(tmp_path, "mlx5_bond_0", BOND)
    (port,) = survey_of(tmp_path).selected
    assert (port.gid_index, port.bond) == (3, True)

    monkeypatch.setenv("NCCL_IB_GID_INDEX", "1")
    (warning,) = survey_of(tmp_path).findings
    assert (warning.code, warning.severity) == ("bad-gid", "warn")
    assert "link-local" in warning.message


def test_each_host_gets_its_own_gid_index(tmp_path, monkeypatch):
    h1, h2 = roots = hosts(tmp_path, "h1", "h2")
    roce(h1, "mlx5_0", {0: ("fe80::1", 2), 5: ("192.0.2.1", 2)})
    roce(h2, "mlx5_0", {0: ("fe80::2", 2), 7: ("192.0.2.2", 2)})
    assigned = assign_rails(roots)
    indexes = [nccl.fabric_env(assigned.ports(h))["NCCL_IB_GID_INDEX"] for h in ("h1", "h2")]
    assert (indexes, assigned.findings) == (["5", "7"], [])

    monkeypatch.setenv("NCCL_IB_GID_INDEX", "5")
    assert blame(assign_rails(roots)) == [("bad-gid", "fail", ("h2",), "mlx5_0")]


def test_ports_whose_indexes_differ_are_described_by_range(tmp_path):
    roce(tmp_path, "a", {3: ("10.1.0.7", 2)})
    roce(tmp_path, "b", {5: ("10.1.3.7", 2)})
    env = nccl.fabric_env(survey_of(tmp_path).selected)
    assert "NCCL_IB_GID_INDEX" not in env
    assert (env["NCCL_IB_ADDR_FAMILY"], env["NCCL_IB_ADDR_RANGE"]) == ("AF_INET", "10.1.0.0/22")


def test_a_table_with_only_roce_v1_warns(tmp_path):
    roce(tmp_path, "mlx5_0", {0: BOND[0], 2: BOND[2]})
    found = survey_of(tmp_path)
    assert found.selected[0].gid_index == 2
    assert "cannot cross a router" in found.findings[0].message


@pytest.mark.parametrize(
    ("spec", "chosen", "warns"),
    [
        ("mlx5_1:1", "=mlx5_1:1,mlx5_11:1", True),
        ("=mlx5_1:1", "=mlx5_1:1", False),
        ("^=mlx5_1", "=mlx5_11:1", False),
    ],
)
def test_a_filter_without_an_equals_sign_is_a_prefix(tmp_path, spec, chosen, warns):
    adapter(tmp_path, "mlx5_1")
    adapter(tmp_path, "mlx5_11")
    found = survey_of(tmp_path, spec)
    assert nccl.fabric_env(found.selected) == {"NCCL_IB_HCA": chosen}
    assert codes(found) == ["nccl-setting"] * warns


def test_a_named_device_that_is_missing_or_down_fails(tmp_path):
    adapter(tmp_path, "mlx5_0", state="1: DOWN", phys_state="2: Polling")
    adapter(tmp_path, "mlx5_1")
    assert codes(survey_of(tmp_path), "fail") == []
    assert codes(survey_of(tmp_path, "=mlx5_0,mlx5_1,mlx5_9"), "fail") == ["port-down", "no-device"]


def test_fast_nics_with_different_names_pair_up_in_pci_order(tmp_path):
    roots = hosts(tmp_path, "h1", "h2")
    for root, fast in zip(roots, ([0, 3, 5, 8], [0, 1, 4, 5]), strict=True):
        for i in range(9):
            slot = pci_device(root, f"0000:{0x10 + i:02x}:00.0")
            adapter(root, f"mlx5_{i}", rate=400 if i in fast else (25, 200)[i % 2], pci=slot)
    assigned = assign_rails(roots)
    pairs = [(rail["h1"].device[-1], rail["h2"].device[-1]) for rail in assigned.rails]
    assert (pairs, assigned.findings) == ([("0", "0"), ("3", "1"), ("5", "4"), ("8", "5")], [])


def test_rails_pair_by_subnet_when_the_names_are_crossed(tmp_path):
    surveys = {}
    for host, nets in (("h1", (1, 2)), ("h2", (2, 1))):
        for i, net in enumerate(nets):
            roce(tmp_path / host, f"mlx5_{i}", {1: (f"10.0.{net}.{host[1]}", 2)})
        found = survey_of(tmp_path / host)
        ports = [
            replace(p, subnet=f"10.0.{n}.0/24") for p, n in zip(found.ports, nets, strict=True)
        ]
        surveys[host] = replace(found, ports=ports)
    rails = fleet.assign_rails(surveys, "auto").rails
    assert [(r["h1"].device, r["h2"].device) for r in rails] == [
        ("mlx5_0", "mlx5_1"),
        ("mlx5_1", "mlx5_0"),
    ]


def test_a_device_that_cannot_be_opened_names_its_node(tmp_path):
    roce(tmp_path / "sys", "mlx5_bond_0", BOND)
    put(tmp_path / "sys/class/infiniband_verbs/uverbs0", ibdev="mlx5_bond_0")
    (failure,) = survey_of(tmp_path / "sys", dev=tmp_path / "dev").findings
    assert (failure.code, failure.severity) == ("no-device-node", "fail")
    assert "dev/infiniband/uverbs0 is missing" in failure.message

    put(tmp_path / "dev/infiniband", uverbs0="")
    assert len(survey_of(tmp_path / "sys", dev=tmp_path / "dev").selected) == 1


def test_transports_are_never_mixed(tmp_path):
    roots = hosts(tmp_path, "h1", "h2", "h3", "h4")
    adapter(roots[0], "mlx5_0")
    assert assign_rails(roots).rails == []
    assert blame(assign_rails(roots)) == [("no-device", "warn", (), None)]
    assert {f.hosts for f in assign_rails(roots, "require").findings} == {("h2",), ("h3",), ("h4",)}

    adapter(roots[1], "mlx5_0")
    adapter(roots[2], "mlx5_0")
    assert blame(assign_rails(roots)) == [("no-device", "fail", ("h4",), "mlx5_0")]


def test_an_unreadable_gid_table_does_not_hide_a_missing_subnet_manager(tmp_path):
    roce(tmp_path, "mlx5_an0", {})
    (tmp_path / "class/infiniband/mlx5_an0/ports/1/gids/0").write_bytes(b"\xff\xfe")
    adapter(tmp_path, "mlx5_ib0", state="2: INIT", lid="0xffff")
    assert codes(survey_of(tmp_path), "fail") == ["bad-gid", "no-subnet-manager"]


def test_hosts_that_differ_from_their_peers_stand_out(tmp_path):
    roots = hosts(tmp_path, *"abcde")
    for root in roots:
        adapter(root, "mlx5_0", firmware="27.0" if root.name == "b" else "28.1")
        if root.name != "c":
            adapter(root, "mlx5_1", rate=100 if root.name == "d" else 400)
        for gpu in range(1 if root.name == "e" else 2):
            pci_device(root, f"0000:0{gpu}:00.0", vendor="0x10de", **{"class": "0x030200"})
    assert sorted(blame(assign_rails(roots))) == [
        ("firmware-mismatch", "warn", ("b",), "mlx5_0"),
        ("gpu-missing", "fail", ("e",), None),
        ("no-device", "fail", ("c",), "mlx5_1"),
        ("slow-link", "fail", ("d",), "mlx5_1"),
    ]


def test_a_port_that_is_down_everywhere_fails_nobody(tmp_path):
    roots = hosts(tmp_path, "h1", "h2")
    for root in roots:
        adapter(root, "mlx5_0")
        adapter(root, "mlx5_1", state="2: INIT")
    assert {f.severity for f in assign_rails(roots).findings} == {"warn"}


def test_a_narrow_pcie_link_warns(tmp_path):
    adapter(
        tmp_path,
        "mlx5_0",
        pci=pci_device(tmp_path, "0000:01:00.0", current_link_width=8, max_link_width=16),
    )
    assert survey_of(tmp_path).findings[0].message == "mlx5_0:1 has 8 of 16 PCIe lanes"


def test_efa_and_iwarp_are_known_by_what_they_are_and_never_called_bad(tmp_path):
    slot = pci_device(tmp_path / "efa", "0000:10:1b.0", vendor="0x1d0f")
    adapter(tmp_path / "efa", "rdmap16s27", layer="Unknown", node_type="7: unspecified", pci=slot)
    adapter(tmp_path / "iwarp", "irdma0", layer="Ethernet", node_type="4: RNIC")
    efa, iwarp = survey_of(tmp_path / "efa"), survey_of(tmp_path / "iwarp")
    assert [found.selected[0].fabric for found in (efa, iwarp)] == ["efa", "iwarp"]
    assert (efa.findings, nccl.fabric_env(efa.selected)) == ([], {})
    for number in (95, 22):
        assert causes.classify(VerbsError(Operation.CREATE_QP, number)).code == "untested"


def test_the_first_real_completion_error_is_the_one_reported():
    with pytest.raises(
        causes.CompletionError, match=r"status 4, vendor error 81.*ACS.*GDR_LEVEL=0"
    ):
        causes.check([Completion(0, 5, 0), Completion(1, 4, 81), Completion(2, 5, 0)])


def test_any_finite_memlock_limit_is_flagged():
    (warning,) = survey.memlock_findings(8 << 20)
    assert ("8 MiB" in warning.message, "LimitMEMLOCK=infinity" in warning.fix) == (True, True)
    assert survey.memlock_findings(None) == []


@pytest.mark.parametrize(
    ("name", "value", "warning"),
    [
        ("NCCL_IB_HCA", "=mlx5_0", "takes mlx5_0:1, but the check chose mlx5_0:1, mlx5_1:1"),
        ("NCCL_IB_HCA", "mlx4", "fall back to TCP"),
        ("NCCL_IB_DISABLE", "1", "fall back to TCP"),
        ("NCCL_NET", "Socket", "use TCP"),
        ("NCCL_IB_HCA", "mlx5", ""),
    ],
)
def test_the_users_nccl_settings_are_audited(tmp_path, monkeypatch, name, value, warning):
    adapter(tmp_path, "mlx5_0")
    adapter(tmp_path, "mlx5_1")
    monkeypatch.setenv(name, value)
    assert [warning in found.message for found in survey_of(tmp_path).findings] == [True] * bool(
        warning
    )


def test_container_bridges_lose_to_a_real_interface():
    found = [
        Interface("docker0", "172.17.0.1", ""),
        Interface("br-1a2b", "172.18.0.1", ""),
        Interface("lo", "127.0.0.1", ""),
        Interface("eth0", "192.0.2.11", ""),
    ]
    for named in ((), ("172.17.0.1",), ("127.0.1.1",)):
        assert addresses.ranked(found, named)[0].name == "eth0"
    assert nccl.socket_env("eth0") == {"NCCL_SOCKET_IFNAME": "=eth0", "GLOO_SOCKET_IFNAME": "eth0"}


def test_ipv6_only_hosts(tmp_path):
    (best,) = addresses.ranked(
        [Interface("eth0", "fe80::5", ""), Interface("eth0", "2001:db8::5", "")]
    )
    assert f"http://{Address(best.ip, 29510)}" == "http://[2001:db8::5]:29510"
    roce(tmp_path, "mlx5_0", {1: ("fe80::5", 2), 3: ("2001:db8::5", 2)})
    assert nccl.fabric_env(survey_of(tmp_path).selected)["NCCL_IB_ADDR_FAMILY"] == "AF_INET6"


def test_a_rail_agrees_on_one_address_family(tmp_path):
    both, only_six, other = roots = hosts(tmp_path, "both", "six", "also-six")
    roce(both, "a", {1: ("192.0.2.1", 2), 3: ("2001:db8::1", 2)})
    roce(only_six, "a", {1: ("2001:db8::2", 2)})
    roce(other, "a", {1: ("2001:db8::3", 2)})
    assigned = assign_rails(roots)
    assert (assigned.rails[0]["both"].gid_index, assigned.findings) == (3, [])
