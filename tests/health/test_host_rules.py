import pytest

from meshctl.health import host_rules
from meshctl.health.host import HostReading
from meshctl.health.host_rules import Offset
from meshctl.health.paths import PathReading, Room

GIB = 1 << 30
ROOMY = {"space": Room(500 * GIB, 1000 * GIB), "inodes": Room(10**6, 10**7)}
FULL = {**ROOMY, "space": Room(4096, 1000 * GIB)}


def reading(path="/data", disk=ROOMY, available=900 * GIB, promised=None, clock=0):
    return HostReading(
        paths=[PathReading(path, **disk)],
        available_memory=available,
        promised_memory=promised,
        strays=[],
        asked_at=clock,
        answered_at=clock + 5,
    )


def brief(found):
    return [(each.code, each.severity, *each.hosts) for each in found]


def of_paths(*disks, path="/data", is_training=False):
    readings = {f"h{i}": reading(path, disk) for i, disk in enumerate(disks)}
    return brief(host_rules.judge_paths(readings, ["/data"], is_training=is_training))


@pytest.mark.parametrize(
    ("disk", "expected"),
    [
        (FULL, [("disk-full", "fail", "h1")]),
        ({**ROOMY, "inodes": Room(3, 10**7)}, [("disk-full", "fail", "h1")]),
        ({**ROOMY, "space": Room(10 * GIB, 1000 * GIB)}, [("disk-full", "warn", "h1")]),
        ({"space": Room(1 << 20, 1 << 20)}, []),  # small, but empty
        ({}, []),  # read-only
        ({"stalled_for": 10}, [("path-stalled", "fail", "h1")]),
        ({"error": "Stale file handle"}, [("path-missing", "fail", "h1")]),
    ],
)
def test_a_named_path_on_one_host(disk, expected):
    assert of_paths(ROOMY, disk, ROOMY) == expected


def test_trouble_on_all_hosts_fails_them_only_for_a_named_path_and_before_training():
    def severities(**options):
        return {severity for _, severity, _ in of_paths(FULL, FULL, **options)}

    assert severities() == {"fail"}
    assert severities(is_training=True) == severities(path="/tmp") == {"warn"}
    assert of_paths(ROOMY, FULL, path="/tmp") == [("disk-full", "fail", "h1")]


def test_dockers_shared_memory_is_too_small():
    small = {"space": Room(64 << 20, 64 << 20)}
    assert of_paths(small, path="/dev/shm") == [("small-shm", "warn", "h0")]


def test_memory_is_judged_by_the_jobs_limit_or_else_by_the_other_hosts():
    def low(**readings):
        return brief(host_rules.judge_idle(readings))

    assert low(a=reading(), b=reading(available=100 * GIB)) == [("low-memory", "warn", "b")]
    assert low(a=reading(), b=reading(available=100 * GIB, promised=64 * GIB)) == []
    assert low(a=reading(available=GIB, promised=64 * GIB)) == [("low-memory", "warn", "a")]


def test_a_clock_is_blamed_for_its_skew_and_not_for_a_slow_answer():
    offsets = {name: Offset.of(reading(), -0.01, 5.01) for name in "abc"}
    offsets["slow"] = Offset.of(reading(clock=20), 0, 25.01)
    offsets["late"] = Offset.of(reading(clock=-90), -0.01, 5.01)
    (found,) = host_rules.judge_clocks(offsets)
    assert found.hosts == ("late",)
    assert found.message == "its clock is 1m30s behind the hosts' median"
