from types import SimpleNamespace

import pytest

from meshctl.supervisor.policy import evictions
from meshctl.supervisor.policy.copies import ReplicaView
from meshctl.supervisor.policy.liveness import Mandate, MemberView

NOW = 100


@pytest.mark.parametrize(
    ("reached", "voters", "verdict"),
    [
        ([False, False], 3, True),
        ([False], 1, False),  # one host's word is not enough
        ([False, False], 4, False),  # half may be the side that is cut off
        ([False, False, False, True], 5, False),
    ],
)
def test_most_voters_must_fail_and_none_succeed(reached, voters, verdict):
    assert evictions.is_unreachable(reached, voters) == verdict


def cut_off(min_replicas=1, in_touch=True, **others):
    """Replica 1 on host b has not answered for three seconds."""
    members = {
        "a": MemberView("a", 10, 60, heard_at=NOW),
        "b": MemberView("b", 10, 60, heard_at=NOW - 3, unreached_at=NOW - 1),
    }
    roster = SimpleNamespace(members=members, mandate=Mandate(in_touch=in_touch, majority_since=0))
    replicas = {
        0: ReplicaView(["a"], True, "A", **{"committed_in": 5, "is_waiting": True} | others),
        1: ReplicaView(["b"], True, "B", 5),
    }
    return evictions.Evictions(roster, min_replicas), replicas, members


def test_it_is_evicted_once_and_taken_back_when_it_is_heard():
    rule, replicas, members = cut_off()
    assert rule.review(replicas, NOW) == {1: ["b"]}
    assert (rule.review(replicas, NOW), list(rule.out)) == ({}, ["B"])
    members["b"].heard_at = NOW + 0.5
    assert (rule.review(replicas, NOW + 0.5), list(rule.out)) == ({}, [])


@pytest.mark.parametrize(
    "reason",
    [{"is_waiting": False}, {"committed_in": 4}, {"min_replicas": 2}, {"in_touch": False}],
    ids=["nobody waits for it", "it has the last copy", "too few would be left", "we cannot judge"],
)
def test_it_stays(reason):
    rule, replicas, _ = cut_off(**reason)
    assert rule.review(replicas, NOW) == {}
