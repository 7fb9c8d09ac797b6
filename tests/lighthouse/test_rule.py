import pytest

from meshctl.lighthouse.rule import Ask, Quorums, Roll, Settings

BEAT, JOIN = 1, 60


def granted(quorums, names, now=0, **ask):
    for name in names:
        quorums.ask(Ask(name, **ask), now)
    grant = quorums.grant(now)
    return grant and (grant.quorum_id, "".join(member.id for member in grant.members))


def training(names, min_replicas=1):
    quorums = Quorums(Settings(min_replicas, BEAT, JOIN, expected=len(names)))
    quorums.roll = Roll(list(names))
    assert granted(quorums, names) == (1, names)
    return quorums


def test_the_id_moves_on_only_with_the_members_or_a_failed_commit():
    quorums = training("ab")
    assert granted(quorums, "ab") == (1, "ab")
    assert granted(quorums, "ab", commit_failures=1) == (2, "ab")
    assert granted(quorums, "cab") == (3, "abc")


def test_a_late_member_is_awaited_for_the_join_timeout_though_it_is_not_heard():
    quorums = training("abc")
    assert granted(quorums, "ab", now=10) is None
    assert granted(quorums, "", now=9 + JOIN) is None
    assert granted(quorums, "", now=10 + JOIN) == (2, "ab")


def test_half_of_the_members_are_no_majority():
    quorums = training("ab")
    assert granted(quorums, "a") is None
    assert granted(quorums, "", now=10 * JOIN) is None


def test_one_that_is_out_is_neither_awaited_nor_admitted_until_it_is_back():
    quorums = training("ab")
    quorums.roll = Roll(["a", "b"], out=["b"])
    assert granted(quorums, "ba") == (2, "a")
    quorums.roll = Roll(["a", "b"])
    assert granted(quorums, "a") == (3, "ab")


@pytest.mark.parametrize("doubt", [{"hold": True}, {"valid_until": -1}])
def test_in_doubt_the_quorum_goes_on_and_grows_but_never_shrinks(doubt):
    quorums = training("ab")
    quorums.roll = Roll(leaving=["b"], **doubt)
    assert granted(quorums, "abc") == (2, "abc")
    quorums.roll = Roll(out=["c"], **doubt)
    assert granted(quorums, "ab") is None
    assert granted(quorums, "ab", now=10 * JOIN) is None


def test_one_that_leaves_finishes_its_step_first():
    quorums = training("ab")
    quorums.roll = Roll(["a"], leaving=["b"])
    assert granted(quorums, "a") is None
    assert granted(quorums, "b") == (2, "a")
    assert granted(quorums, "a") == (2, "a")


def test_too_few_get_no_quorum():
    quorums = training("ab", min_replicas=2)
    quorums.roll = Roll(["a"], out=["b"])
    assert granted(quorums, "a") is None
    assert granted(quorums, "c") == (2, "ac")


def test_shrink_only_admits_nobody():
    quorums = training("ab")
    assert granted(quorums, "cab", shrink_only=True) == (1, "ab")


def test_one_that_returns_at_the_others_step_has_to_heal():
    quorums = training("ab")
    assert granted(quorums, "cab", step=5) == (1, "ab")
    assert granted(quorums, "ab", step=6) == (2, "abc")


def test_unless_they_cannot_commit_without_it():
    quorums = training("a")
    quorums.ask(Ask("b", step=5), 0)
    assert granted(quorums, "a", step=5, commit_failures=1) == (2, "ab")


@pytest.mark.parametrize(("used_ids", "patience"), [(0, JOIN), (100, BEAT)])
def test_the_first_quorum_waits_for_all_that_are_expected(used_ids, patience):
    quorums = Quorums(Settings(1, BEAT, JOIN, used_ids, expected=2))
    quorums.roll = Roll(["a"])
    assert granted(quorums, "a") is None
    assert granted(quorums, "", now=0.9 * patience) is None
    assert granted(quorums, "", now=patience) == (used_ids + 1, "a")


def test_replicas_that_all_start_anew_wait_for_each_other():
    quorums = Quorums(Settings(1, BEAT, JOIN, expected=2))
    quorums.roll = Roll()
    for name in ("a", "b"):
        quorums.ask(Ask(name), 0)
    assert quorums.grant(0)

    quorums.roll = Roll(out=["a", "b"], starting=2)
    quorums.ask(Ask("quick"), 1)
    assert quorums.grant(1) is None
    quorums.ask(Ask("slow", step=9), 1)
    assert [member.id for member in quorums.grant(1).members] == ["quick", "slow"]
