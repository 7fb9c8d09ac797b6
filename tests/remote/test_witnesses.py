import math

import pytest

from meshctl.remote.witnesses import Witnesses, majority_at

NOW, NEVER = 100, -math.inf


@pytest.mark.parametrize(
    ("heard", "of", "disk", "scheduler", "missing", "in_touch"),
    [
        (3, 3, False, False, False, True),
        (3, 3, False, False, True, False),
        (3, 3, False, True, True, True),
        (2, 3, False, False, False, False),
        (2, 3, False, True, False, True),
        (2, 4, False, True, False, False),
        (2, 4, True, False, False, True),
        (1, 3, True, True, False, False),
    ],
)
def test_who_is_in_touch(heard, of, disk, scheduler, missing, in_touch):
    seen = Witnesses(10, disk_at=NOW if disk else NEVER, scheduler_at=NOW if scheduler else NEVER)
    voters = [NOW] * heard + [NEVER] * (of - heard)
    assert seen.in_touch_at(voters, NOW, missing=missing) == (NOW if in_touch else NEVER)


def test_a_majority_is_as_old_as_its_oldest_answer():
    assert (majority_at([9, 5, 7]), majority_at([9, 5, 7, 8])) == (7, 7)


def test_a_heartbeat_stops_only_while_it_is_watched():
    seen = Witnesses(10)
    for now in range(20):
        seen.disk_answered(now, now, {"live": now, "dead": 0} | ({"new": 0} if now > 16 else {}))
    assert [host for host in ("live", "dead", "new") if seen.has_stopped(host)] == ["dead"]
    assert not seen.all_have_stopped(["dead", "unread"])
    seen.disk_answered(30, 30, {"dead": 0})
    assert (seen.disk_since, seen.has_stopped("dead")) == (30, False)


def test_the_scheduler_counts_again_a_timeout_after_it_failed():
    seen = Witnesses(10)
    seen.scheduler_failed(0)
    seen.scheduler_answered(10)
    assert seen.scheduler_at == NEVER
    seen.scheduler_answered(11)
    assert seen.scheduler_at == 11
