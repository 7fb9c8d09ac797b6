import itertools
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshctl.health import culprits


def search(count, passes):
    """The conclusion, and the number of rounds."""
    rounds = culprits.search([f"h{i}" for i in range(count)])
    groups = next(rounds)
    for number in itertools.count(1):
        members = [host for group in groups for host in group]
        assert len(members) == len(set(members)), "groups of one round must share no host"
        try:
            groups = rounds.send([passes(set(group)) for group in groups])
        except StopIteration as end:
            return end.value, number
    raise AssertionError


def test_sound_hosts_take_one_round():
    assert search(100, lambda _: True) == (({}, True), 1)


@given(st.data(), st.integers(3, 64), st.booleans())
def test_bad_hosts_are_found_and_no_others(data, count, fails_alone):
    numbers = data.draw(st.sets(st.integers(0, count - 1), min_size=1, max_size=count // 3))
    bad = {f"h{i}" for i in numbers}
    found, rounds = search(count, lambda g: not g & bad or (len(g) == 1 and not fails_alone))
    assert (set(found.culprits), found.works) == (bad, True)
    assert rounds <= 8


@given(st.data(), st.integers(3, 64))
def test_of_two_hosts_that_fail_only_together_one_is_given_up(data, count):
    pair = {f"h{i}" for i in data.draw(st.sets(st.integers(0, count - 1), min_size=2, max_size=2))}
    found, rounds = search(count, lambda group: not pair <= group)
    assert found.works
    assert len(found.culprits) == 1
    assert set(found.culprits) < pair
    assert rounds <= 12 + math.log2(count)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
@pytest.mark.parametrize("works_up_to", ["none", "one", "all but one"])
def test_a_fault_of_all_blames_nobody(count, works_up_to):
    most = min(count - 1, {"none": 0, "one": 1}.get(works_up_to, count))
    assert search(count, lambda group: len(group) <= most)[0] == ({}, False)


@pytest.mark.parametrize("count", [1, 2, 3, 8])
def test_a_failure_that_does_not_come_again_blames_nobody(count):
    tries = itertools.count()
    assert search(count, lambda _: next(tries) > 0)[0] == ({}, True)


def test_of_two_hosts_the_one_that_fails_alone_is_named():
    assert search(2, lambda group: "h0" not in group)[0] == ({"h0": ("h0",)}, True)
