import io

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import asdict, replace
from rich.console import Console

from meshctl.client.why import WhyDocument
from meshctl.diagnosis import stacks, stalls
from meshctl.diagnosis.records import Frame, Pace
from meshctl.report import why
from tests.diagnosis.model import ANYWHERE, LOADING, group, rank, three_dimensions


def judge(*ranks):
    return stalls.judge(ranks, with_replicas=False)


def culprits(*ranks):
    return [culprit.rank for culprit in judge(*ranks).diagnosis.culprits]


def waiting(numbers, size):
    return [rank(number, group("world", size, pending=25)) for number in numbers]


def behind(number, size, **fields):
    return rank(number, group("world", size, finished=24), **{"stack": LOADING, **fields})


def test_the_sentence():
    stall = judge(*waiting([n for n in range(64) if n != 58], 64), behind(58, 64))
    assert stall.diagnosis.summary == (
        "rank 58 on gpu07 has not entered all_reduce 25; it is in __getitem__ (data.py:41), "
        "and 63 ranks have waited 48.0s"
    )
    assert (stall.diagnosis.verdict, stall.holdup.is_deadlock) == ("hung", False)


@pytest.mark.parametrize(("absence", "waited"), [(37.0, 36.0), (25.0, 25.0), (5.0, 17.0)])
def test_a_wait_goes_on_past_a_discarded_step_while_its_cause_does(absence, waited):
    survivor = rank(0, group("world", 2, pending=25), still_for=17.0, discarding_for=36.0)
    assert judge(survivor, behind(1, 2, still_for=absence)).seconds == waited


def test_frames_do_not_decide():
    assert culprits(*waiting([0, 1, 3], 4), behind(2, 4, stack=ANYWHERE)) == [2]


@given(st.integers(2, 12).map(lambda hosts: 8 * hosts), st.data())
def test_a_wait_is_followed_through_several_groups(size, data):
    culprit = data.draw(st.integers(0, size - 1))
    assert culprits(*data.draw(st.permutations(three_dimensions(size, culprit)))) == [culprit]


def test_ranks_that_look_alike_are_told_and_not_blamed():
    found = judge(*waiting(range(8), 16), *(behind(n, 16) for n in range(8, 16))).diagnosis
    assert found.culprits == []
    assert "ranks 8-15 on gpu01" in found.summary
    assert "look alike" in found.summary


def test_a_collective_that_all_have_entered_blames_nobody():
    stall = judge(*waiting(range(4), 4))
    assert (stall.diagnosis.culprits, stall.holdup.is_deadlock) == ([], False)
    assert "all 4 ranks have entered all_reduce 25" in stall.diagnosis.summary


@pytest.mark.parametrize(("size", "blamed"), [(2, []), (3, [0])])
def test_of_two_sides_only_a_minority_is_blamed(size, blamed):
    skipped = rank(0, group("world", size, pending=26), group("metrics", size, finished=19))
    groups = group("world", size, finished=25), group("metrics", size, pending=20)
    others = [rank(number, *groups) for number in range(1, size)]
    mismatched = rank(0, group("world", size, pending=25, name="broadcast"))
    for ranks in ([skipped, *others], [mismatched, *waiting(range(1, size), size)]):
        assert culprits(*ranks) == blamed
        assert judge(*ranks).holdup.is_deadlock


def test_a_skip_within_a_pair_does_not_blame_the_partner():
    at_the_barrier = group("world", 8, pending=26)
    partner = rank(3, group("world", 8, finished=25), group("pair", 2, pending=20))
    skipper = rank(2, at_the_barrier, group("pair", 2, finished=19))
    assert culprits(partner, skipper, *(rank(n, at_the_barrier) for n in (0, 1, 4, 5, 6, 7))) == []


def test_a_cycle_through_an_asynchronous_collective_is_no_proof():
    def on_gloo(each):
        return replace(each, is_on_gpu=False)

    busy = rank(
        0, *map(on_gloo, [group("a", 2, pending=5), group("b", 2, finished=4)]), stack=LOADING
    )
    other = rank(1, *map(on_gloo, [group("a", 2, finished=4), group("b", 2, pending=5)]))
    assert not judge(busy, other).holdup.is_deadlock
    assert culprits(busy, other) == [0]


def test_a_cycle_that_another_thread_can_end_is_no_proof():
    saving = {"threads": (LOADING,)}
    first = rank(0, group("world", 2, pending=5), group("side", 2, finished=4), sight=saving)
    stall = judge(first, rank(1, group("world", 2, finished=4), group("side", 2, pending=5)))
    assert (stall.holdup.is_deadlock, stall.is_alarming) == (False, False)
    assert "another thread: __getitem__ (data.py:41)" in stall.diagnosis.stacks[0].stack


def test_a_rank_that_has_exited_and_one_that_is_left_behind():
    gone = [rank(number, has_left=True, stack=()) for number in (1, 2, 3)]
    early = judge(*waiting([0, 2, 3], 4), gone[0])
    assert "rank 1 on gpu00 has exited without entering all_reduce 25" in early.diagnosis.summary
    extra = judge(*waiting([0], 4), *gone)
    assert [culprit.rank for culprit in extra.diagnosis.culprits] == [0]
    assert early.holdup.is_deadlock
    assert extra.holdup.is_deadlock


def test_ranks_that_keep_the_gil_may_only_be_waiting():
    silent = [rank(number, sight={"holds_gil": True}) for number in (1, 3)]
    assert culprits(*waiting([0], 4), *silent, behind(2, 4)) == [2]


@pytest.mark.parametrize(
    ("seconds", "culprit", "verdict", "is_alarming"),
    [
        (1, {}, "healthy", False),
        (5, {}, "hung", False),
        (21, {}, "hung", True),
        (200, {"sight": {"is_working": True}}, "slow", False),
        (301, {"sight": {"is_working": True}}, "hung", True),
        (50, {"pace": Pace(0.5, longest_pause=60)}, "slow", False),
        (1e5, {"phase": "evaluation"}, "healthy", False),
    ],
)
def test_how_soon_it_is_alarming(seconds, culprit, verdict, is_alarming):
    ranks = [*waiting([0], 2), behind(1, 2, **culprit)]
    stall = judge(*(replace(each, still_for=seconds) for each in ranks))
    assert (stall.diagnosis.verdict, stall.is_alarming) == (verdict, is_alarming)


def test_a_program_that_is_no_trainer_raises_no_alarm():
    assert not judge(rank(0, has_stepped=False, pace=None, still_for=1e6)).is_alarming


def test_a_thousand_ranks_in_a_thousand_places_fit_a_screen():
    deep = tuple(Frame(f"/work/model{depth}.py", depth, "forward") for depth in range(80))
    ranks = three_dimensions(1000, culprit=777)
    ranks[:700] = [
        replace(r, sight=replace(r.sight, stack=(Frame("/work/a.py", r.rank, "f"), *deep)))
        for r in ranks[:700]
    ]
    found = judge(*ranks).diagnosis
    assert sorted(n for each in found.stacks for n in each.ranks) == list(range(1000))
    console = Console(file=io.StringIO(), width=80)
    console.print(why.in_terminal(WhyDocument(**asdict(found), time=0), with_replicas=False))
    lines = console.file.getvalue().splitlines()
    assert len(lines) <= 32
    assert lines[lines.index("rank 777") + 1] == "  __getitem__ (work/data.py:41)"


def test_a_dump_of_a_file_with_an_odd_name():
    dump = 'Stack (most recent call first):\n  File "/d\\xe9j\\xe0/a\\udcff.py", line 7 in f\n'
    assert stacks.from_dump(dump) == (Frame("/déjà/a\\udcff.py", 7, "f"),)


def test_a_survivor_that_waits_for_a_quorum_is_not_blamed():
    stack = (Frame("/env/site-packages/torchft/manager.py", 1, "wait_quorum"), *ANYWHERE)
    found = judge(rank(0, stack=stack)).diagnosis
    assert (found.culprits, "waited 48.0s for another" in found.summary) == ([], True)


def test_an_idle_evaluator_beside_ranks_that_step_holds_nothing_up():
    ranks = rank(0, still_for=0.1), rank(1, has_stepped=False, pace=None, still_for=1e4)
    assert judge(*ranks).diagnosis.verdict == "healthy"
