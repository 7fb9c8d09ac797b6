"""The schedule and the blame, on modelled fabrics."""

import itertools
from collections import Counter

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from meshctl.rdma.analysis import schedule
from meshctl.rdma.analysis.results import Report, unusable
from tests.rdma.model import check, random_faults, with_bad_ports

EIGHT = [f"h{i}" for i in range(8)]


def blamed(found):
    return {(f.code, f.hosts) for f in found if f.severity != "info"}


@settings(max_examples=30)
@given(st.integers(0, 2**32), st.integers(20, 1024))
@example(0, 1024)
@example(1, 1024)
def test_every_faulty_port_is_found_and_no_healthy_one_blamed(seed, size):
    hosts, switches, ports = random_faults(seed, size, 8)
    found, rounds = check(hosts, 8, with_bad_ports(ports), switches=switches)
    named = {(host, int(f.device[3:])): f.code for f in found for host in f.hosts}
    assert named == ports
    for turn in rounds:
        assert set(Counter(itertools.chain(*turn.pairs)).values()) == {1}


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("size", [3, 4, 5, 6])
def test_small_meshes_with_any_minority_of_bad_hosts(size, full):
    hosts = EIGHT[:size]
    for count in range(1, size - 1):
        for bad in itertools.combinations(hosts, count):
            ports = {(host, 0): "unreachable" for host in bad}
            found, _ = check(hosts, 1, with_bad_ports(ports), full=full)
            assert sorted(host for f in found for host in f.hosts) == list(bad)


@pytest.mark.parametrize("size", [1, 2, 3, 4, 5, 16, 1023, 1024])
def test_a_clean_mesh_takes_two_rounds_whatever_its_size_but_for_three_hosts(size):
    found, rounds = check([f"h{i}" for i in range(size)], 1, lambda *_: None)
    assert (found, len(rounds)) == ([], {1: 1, 2: 1, 3: 3}.get(size, 2))


@given(st.integers(2, 40))
def test_full_covers_every_pair_once(size):
    rounds = schedule.all_pairs([str(i) for i in range(size)])
    pairs = [frozenset(pair) for pairs in rounds for pair in pairs]
    assert len(pairs) == len(set(pairs)) == size * (size - 1) // 2
    assert len(rounds) <= size


def test_two_halves_that_cannot_reach_each_other_do_not_pass():
    found, _ = check(EIGHT, 1, lambda _, a, b: "unreachable" if (a < "h3") != (b < "h3") else None)
    assert {host for f in found for host in f.hosts} == {"h0", "h1", "h2"}


@pytest.mark.parametrize("leaves", [2, 5])
def test_failures_that_line_up_with_a_switch_blame_it(leaves):
    switches = {f"h{i:02}": f"leaf{i // 4}" for i in range(4 * leaves)}

    def probe(_, a, b):
        return "unreachable" if (switches[a] == "leaf1") != (switches[b] == "leaf1") else None

    (finding,), rounds = check(list(switches), 1, probe, switches=switches)
    assert all(switches[a] != switches[b] for a, b in rounds[0].pairs)
    assert "switch leaf1" in finding.message
    assert finding.hosts == ("h04", "h05", "h06", "h07")


def test_a_fault_between_two_sound_hosts_costs_only_one_of_them():
    found, _ = check(
        EIGHT, 1, lambda _, a, b: "unreachable" if (a, b) == ("h2", "h5") else None, full=True
    )
    assert blamed(found) == {("unreachable", ("h2", "h5"))}
    report = Report(verdict="fail", transport="verbs", findings=found, hosts=[], links=[])
    assert list(unusable(report, EIGHT)) == ["h5"]
    assert list(unusable(report, ["h2"])) == ["h2"]


@pytest.mark.parametrize("symptom", ["slow-link", "unreachable"])
def test_one_bad_probe_blames_nobody(symptom):
    once = iter([symptom])
    found, _ = check(EIGHT, 1, lambda *_: next(once, None))
    assert blamed(found) == set()


def test_a_stuck_host_is_waited_for_once():
    asked = []

    def probe(_, a, b):
        if "h3" in (a, b):
            asked.append((a, b))
            return "host-timeout", "h3"
        return None

    found, _ = check(EIGHT, 4, probe)
    assert (blamed(found), len(asked)) == ({("host-timeout", ("h3",))}, 2)


def test_a_stated_rate_catches_a_fabric_that_is_slow_everywhere():
    assert check(EIGHT, 1, lambda *_: 200.0)[0] == []
    assert blamed(check(EIGHT, 1, lambda *_: "slow-link", min_gbps=350)[0]) == {
        ("slow-link", tuple(EIGHT))
    }


def test_a_port_that_is_slow_because_it_loses_packets_is_called_lossy():
    def probe(rail, src, dst):
        if "h2" in (src, dst):
            return "link-errors" if (src, dst) in (("h2", "h0"), ("h2", "h1")) else "slow-link"
        return None

    (found,), _ = check([f"h{i}" for i in range(4)], 1, probe, full=True)
    assert (found.code, list(found.hosts)) == ("link-errors", ["h2"])
