"""Rails against each other, on modelled hosts with eight: their speeds, and crossing them."""

import itertools
import random

import pytest

from tests.rdma.model import check, cross, isolated

UNEVEN = [380.0] * 4 + [170.0] * 4
CRAWLING = [40.0] * 8


def named(size):
    return [f"h{i:02}" for i in range(size)]


def fabric(speeds, slow_ports=(), *, cable=True, seed=0):
    """`probe` and `across`, with 5% of noise. A loopback does not go through the `cable`."""
    dice = random.Random(seed)

    def port(host, rail):
        return speeds[rail] / (3 if (host, rail) in slow_ports else 1)

    def across(src, rail, dst, other):
        gbps = speeds[rail] if src == dst and cable else min(port(src, rail), port(dst, other))
        return gbps * dice.uniform(0.95, 1.05)

    return (lambda rail, src, dst: across(src, rail, dst, rail)), across


def of(found, severity):
    return [(f.code, f.hosts, f.device) for f in found if f.severity == severity]


def slow_rails(numbers):
    return [("slow-rail", (), f"nic{n}") for n in numbers]


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("size", [2, 3, 4, 5, 24])
@pytest.mark.parametrize(("speeds", "slow"), [(UNEVEN, range(4, 8)), (CRAWLING, range(8))])
def test_rails_that_are_slower_on_every_host_warn_and_fail_none(speeds, slow, size, full):
    probe, routed = fabric(speeds)
    for across in (routed, isolated):
        found, _ = check(named(size), 8, probe, across=across, full=full)
        assert of(found, "fail") == []
        assert sorted(of(found, "warn")) == slow_rails(slow)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 16])
@pytest.mark.parametrize("rail", [1, 6])
@pytest.mark.parametrize("speeds", [UNEVEN, [380.0] * 8])
def test_one_slow_port_fails_on_a_fast_rail_and_on_a_slow_one(speeds, rail, size):
    for host in named(size):
        probe, routed = fabric(speeds, {(host, rail)})
        found, _ = check(named(size), 8, probe, across=routed if size == 2 else isolated)
        assert of(found, "fail") == [("slow-link", (host,), f"nic{rail}")]


def test_two_hosts_on_rails_that_are_apart_show_a_slow_adapter_but_not_whose_cable_is_slow():
    probe, _ = fabric([380.0] * 8, {("h01", 2)}, cable=False)
    assert of(check(named(2), 8, probe)[0], "fail") == [("slow-link", ("h01",), "nic2")]

    probe, _ = fabric([380.0] * 8, {("h01", 2)})
    (found,), _ = check(named(2), 8, probe)
    assert (found.code, found.severity) == ("slow-rail", "warn")
    assert "may be one cable" in found.message


def test_a_pair_that_loses_so_much_that_it_is_slow_fails_with_no_other_on_its_rail():
    found, _ = check(named(2), 8, lambda rail, *_: ("lossy", 30.0) if rail == 3 else None)
    assert of(found, "fail") == [("link-errors", ("h00", "h01"), "nic3")]


def test_slow_ports_in_every_pair_of_the_ring_do_not_pass_for_a_slow_rail():
    probe, _ = fabric([380.0] * 8, {("h00", 5), ("h02", 5)})
    found, _ = check(named(4), 8, probe)
    assert {host for f in found for host in f.hosts} == {"h00", "h02"}
    assert of(found, "warn") == []


@pytest.mark.parametrize("noisy_probes", [8, 12, 16])
def test_a_rail_that_was_slow_only_for_a_while_gets_no_warning(noisy_probes):
    noise = iter([100.0] * noisy_probes)
    found, _ = check(named(4), 2, lambda rail, *_: next(noise, None) if rail else None)
    assert of(found, "warn") == []


@pytest.mark.parametrize("size", [2, 3, 4, 8])
def test_load_that_slows_every_link_from_some_moment_on_blames_nobody(size):
    for calm_probes in range(1, 2 * size):
        calm = iter([380.0] * calm_probes)
        found, _ = check(named(size), 1, lambda *_, calm=calm: next(calm, 150.0))
        assert found == [], calm_probes


def test_a_software_device_is_not_held_to_its_ports_rate():
    assert check(named(4), 2, lambda *_: 0.2, hardware=False)[0] == []


def in_disjoint_pairs(rounds):
    hosts = [list(itertools.chain(*turn.pairs)) for turn in rounds]
    return all(len(set(busy)) == len(busy) for busy in hosts)


@pytest.mark.parametrize("size", [2, 3, 4, 5, 64, 1023])
def test_one_fabric_is_crossed_from_every_port_in_a_round_or_two_for_each_rail(size):
    crossed, rounds = cross(named(size), 8, lambda *_: None)
    assert (crossed.findings, crossed.avoid) == ([], False)
    assert len(rounds) == 8 * (1 + size % 2)
    ports = {end for c in crossed.probes for end in ((c.src, c.src_rail), (c.dst, c.dst_rail))}
    assert len(ports) == 8 * size


@pytest.mark.parametrize("size", [2, 3, 4, 5, 64])
@pytest.mark.parametrize("rails_in_a_plane", [1, 4])
def test_rails_that_are_apart_blame_nobody(size, rails_in_a_plane):
    def across(_a, rail, _b, other):
        return None if rail // rails_in_a_plane == other // rails_in_a_plane else "unreachable"

    crossed, rounds = cross(named(size), 8, across)
    assert (crossed.avoid, of(crossed.findings, "info")) == (True, [("cross-rail", (), None)])
    assert len(rounds) <= 2 * rails_in_a_plane + 1


def test_the_users_own_leave_to_cross_rails_that_are_apart_is_a_warning():
    (found,) = cross(named(4), 8, isolated, users_value="1")[0].findings
    assert (found.severity, "NCCL_CROSS_NIC=1" in found.message) == ("warn", True)


@pytest.mark.parametrize("size", [3, 4, 5, 6, 17])
@pytest.mark.parametrize("rails", [range(8), [0], [5]])
def test_a_host_that_alone_cannot_cross_is_at_fault(size, rails):
    for host in named(size):
        bad = {(host, rail) for rail in rails}

        def across(a, rail, b, other, bad=bad):
            return "unreachable" if bad & {(a, rail), (b, other)} else None

        crossed, rounds = cross(named(size), 8, across)
        (found,) = crossed.findings
        assert (found.severity, found.hosts, crossed.avoid) == ("fail", (host,), False)
        assert (host, int(found.device[3:])) in bad
        assert in_disjoint_pairs(rounds)
        assert len(rounds) <= 24


@pytest.mark.parametrize("size", [4, 8, 64])
@pytest.mark.parametrize("leaf", [2, 3])
def test_rails_that_meet_only_within_a_leaf_never_fail_most_hosts(size, leaf):
    def across(a, _rail, b, _other):
        return None if int(a[1:]) // leaf == int(b[1:]) // leaf else "unreachable"

    crossed, _ = cross(named(size), 8, across)
    failed = [hosts for _, hosts, _ in of(crossed.findings, "fail")]
    assert failed == ([("h03",)] if (size, leaf) == (4, 3) else [])


@pytest.mark.parametrize("size", [2, 3, 8])
@pytest.mark.parametrize("once", ["unreachable", ("host-timeout", "h01")])
def test_one_failed_crossing_says_nothing_of_the_rails(size, once):
    answers = iter([once])
    crossed, _ = cross(named(size), 8, lambda *_: next(answers, None))
    assert (crossed.findings, crossed.avoid) == ([], False)


def test_efa_and_a_single_rail_are_not_crossed():
    assert cross(named(4), 4, isolated, fabric="efa")[1] == cross(named(4), 1, isolated)[1] == []
