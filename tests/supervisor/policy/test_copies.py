from dataclasses import replace

from meshctl.remote.protocol import QuorumMembership
from meshctl.store.records import Replica
from meshctl.supervisor.policy import lost_answers
from meshctl.supervisor.policy.copies import (
    Frontier,
    Makeweights,
    ReplicaView,
    last_copies,
    membership,
)

A, B = (ReplicaView([name], True, name.upper(), committed_in=5) for name in "ab")
OLDER, FRESH = replace(B, committed_in=4), replace(B, committed_in=None)
QUIET = replace(B, torchft_id=None)


def test_only_a_heard_replica_of_the_latest_quorum_is_another_copy():
    assert last_copies([A, B], {"a"}) == set()
    assert last_copies([A, B], {"a", "b"}) == {"a", "b"}
    assert last_copies([A, OLDER], {"a"}) == last_copies([A, FRESH], {"a"}) == {"a", "b"}


def test_without_torchft_every_replica_is_a_last_copy_even_before_a_step_is_seen():
    assert last_copies([ReplicaView(["a"], committed_in=0), ReplicaView(["b"])], {"b"}) == {*"ab"}


def test_the_quorum_may_shrink_only_while_every_holder_can_be_counted_on():
    assert membership([A, B], (), in_touch=True) == QuorumMembership(["A", "B"], hold=False)
    assert membership([A, B], {"b"}, in_touch=True) == QuorumMembership(["A", "B"], hold=True)
    assert membership([A, QUIET], (), in_touch=True) == QuorumMembership(["A"], hold=True)
    assert membership([A, B], (), in_touch=False).hold
    assert not membership([A, FRESH], {"b"}, in_touch=True).hold


def test_a_replica_is_behind_only_on_news_that_is_later_than_the_quorums():
    frontier = Frontier()
    frontier.note([None, 4, 5], now=10)
    frontier.note([5], now=20)
    assert not frontier.leaves_behind(OLDER, 9, [A, OLDER])
    assert frontier.leaves_behind(OLDER, 11, [A, OLDER])
    assert frontier.is_held([A]) and not frontier.is_held([OLDER, FRESH])


def test_a_replica_is_taken_back_for_a_new_step_in_the_latest_quorum():
    frontier, replica = Frontier(5), Replica(0, "replica_0", incarnation=0)
    assert not frontier.takes_back(replica, 3, [5])
    replica.behind_at = 12
    assert not frontier.takes_back(replica, 12, [5])
    assert not frontier.takes_back(replica, 13, [4])
    assert frontier.takes_back(replica, 13, [5])


def test_a_new_supervisor_takes_no_replica_back_for_steps_from_before_it_was_left():
    frontier, replica = Frontier(5), Replica(0, "replica_0", incarnation=0, behind_at=12)
    assert not frontier.takes_back(replica, 15, [5])
    assert not frontier.takes_back(replica, 15, [5])
    assert frontier.takes_back(replica, 16, [5])


def test_a_quiet_replica_is_left_behind_only_for_another_holder():
    assert Frontier(5).leaves_behind(QUIET, 0, [A, QUIET])
    assert not Frontier(5).leaves_behind(QUIET, 0, [replace(A, committed_in=None), QUIET])


def test_replicas_that_lack_the_model_come_to_need_its_holder_for_a_majority():
    holder = ReplicaView(["a"], True, "holder", committed_in=3)
    replicas = [holder, ReplicaView(["b"], True, "new"), ReplicaView(["c"])]
    makeweights = Makeweights(join_timeout=60)
    assert len(makeweights.ids(replicas, now=0)) == 2  # so 3 of 4 or of 5 must ask
    assert makeweights.ids([holder], now=1) == []
    assert [len(makeweights.ids(replicas, now)) for now in (2, 32, 33)] == [0, 0, 2]


def test_a_group_is_broken_only_if_all_have_waited_since_the_lighthouse_was_replaced():
    a, b = (replace(view, is_waiting=True, stepped_at=9) for view in (A, B))
    assert lost_answers.member_to_break([a, b], 10) == "A"
    assert lost_answers.member_to_break([a], 10) is None
    assert lost_answers.member_to_break([], 10) is None
    assert lost_answers.member_to_break([a, replace(b, stepped_at=11)], 10) is None
    assert lost_answers.member_to_break([a, replace(b, is_waiting=False)], 10) is None
