import math
from dataclasses import replace

import pytest

from meshctl.remote.witnesses import Witnesses
from meshctl.store import events as ev
from meshctl.supervisor.policy import liveness
from meshctl.supervisor.policy.liveness import Mandate, MemberView, NewcomerView
from meshctl.supervisor.policy.voters import Electorate

NOW = 100
SILENT = MemberView("h", timeout=10, longest_wait=1800, heard_at=89)
CUT_OFF = Mandate()
HALF = Mandate(NOW, True, True, disk_since=0, disk_at=NOW, has_scheduler=True)
MOST = replace(HALF, majority_since=0)
TIED = {"heard_at": 30, "on_disk_at": 99, "has_workers": True}


@pytest.mark.parametrize(
    ("changes", "mandate", "verdict"),
    [
        ({"heard_at": 90}, MOST, "keep"),
        ({}, MOST, "silent"),
        ({}, CUT_OFF, "wait"),
        ({"draining": True}, CUT_OFF, "reclaimed"),
        ({"refused": True, "heard_at": 99}, CUT_OFF, "agent-gone"),
        ({"refused": True}, CUT_OFF, "wait"),
        ({"refused": True}, HALF, "agent-gone"),
        ({"on_disk_at": 99}, MOST, "silent"),
        ({"vouched_at": 95}, MOST, "wait"),
        ({"has_last_copy": True}, MOST, "silent"),
        ({"has_last_copy": True, "on_disk_at": 99}, MOST, "wait"),
        ({"has_last_copy": True, "kernel_at": 99}, MOST, "wait"),
        ({"has_last_copy": True, "kernel_at": 99, "dropped": True}, MOST, "silent"),
        ({}, HALF, "silent"),
        ({}, replace(HALF, disk_at=97), "fence"),  # it may have come to life since
        (TIED | {"heard_at": 80}, HALF, "wait"),
        (TIED, HALF, "fence"),
        (TIED, replace(HALF, has_scheduler=False), "wait"),
        (TIED | {"fenced_at": 89}, HALF, "silent"),
    ],
)
def test_the_verdict_on_a_member(changes, mandate, verdict):
    decided = liveness.decide(replace(SILENT, **changes), mandate, NOW)
    assert (decided.kind if isinstance(decided, ev.HostLost) else decided) == verdict


def test_a_loss_names_the_last_problem():
    lost = liveness.decide(replace(SILENT, problem="no route to host"), MOST, NOW)
    assert (lost.reason, lost.since) == ("silent for 11.0s (no route to host)", 89)


@pytest.mark.parametrize("others_live", [False, True])
def test_a_minority_acts_only_if_the_others_are_dead_on_the_disk(others_live):
    seen = Witnesses(10, scheduler_at=NOW)
    for now in range(90, NOW + 1):
        seen.disk_answered(now, now, {"b": 0, "c": now if others_live else 0})
    mandate = liveness.mandate(Mandate(), seen, [NOW, 80, 80], NOW, missing=True, silent="bc")
    assert (mandate.in_touch, mandate.majority_since) == (False, math.inf)
    assert mandate.may_act is not others_live


def test_half_of_a_run_yields_to_the_half_that_has_the_model():
    holder = replace(SILENT, has_workers=True, has_last_copy=True, on_disk_at=99)
    assert liveness.should_yield([holder], HALF, NOW)
    assert not liveness.should_yield([holder], MOST, NOW)
    assert not liveness.should_yield([replace(holder, on_disk_at=90)], HALF, NOW)


def test_voters_are_added_one_at_a_time_and_count_once_all_know_of_them():
    members = {n: replace(SILENT, host=n, answered_poll_at=NOW, is_configured=True) for n in "abc"}
    voters = Electorate(members, ["a"])
    voters.add_one([*"abc"])
    voters.add_one([*"abc"])
    assert (voters.names, voters.answered_at()) == (["a", "b"], [NOW, -math.inf])
    members["a"].known_voters = members["b"].known_voters = voters.names
    assert voters.answered_at() == [NOW, NOW]
    voters.add_one([*"ac"])
    assert voters.names == ["a", "b"]
    voters.add_one([*"abc"])
    assert voters.names == ["a", "b", "c"]


def test_a_newcomer_has_until_start_timeout_unless_its_script_has_failed():
    decide = liveness.decide_on_newcomer
    assert decide(NewcomerView("h", 300, 0), now=300) is None
    assert decide(NewcomerView("h", 300, 0), now=301).kind == "no-agent"
    assert decide(NewcomerView("h", 300, 0, announced=True), now=301).kind == "unreachable"
    failed = decide(NewcomerView("h", 300, 0, failed_with="first\nlast"), now=0)
    assert failed.reason.splitlines() == ["its agent could not start: last", "first", "last"]
