import random

from meshctl.diagnosis import stragglers
from meshctl.diagnosis.records import Pace, Rank


def ranks(busy, *, loading=None, transfer=0.01):
    step, loading = max(busy) + transfer, loading or {}
    return [
        Rank(
            0, number, f"gpu{number // 2}", pace=Pace(step, own, 0.99 * own, loading.get(number, 0))
        )
        for number, own in enumerate(busy)
    ]


def find(*arguments, **options):
    return stragglers.find(ranks(*arguments, **options), with_replicas=False)


def test_the_rank_that_waits_least_and_where_its_time_goes():
    slow = find([1, 1, 1.2, 1])
    assert (slow.cause, [(c.rank, c.host) for c in slow.culprits]) == ("compute", [(2, "gpu1")])
    assert find([1, 1.2], loading={1: 0.19}).cause == "data"


def test_a_whole_host_is_blamed_but_not_ranks_on_several():
    assert [culprit.rank for culprit in find([1, 1, 1.2, 1.2, 1, 1]).culprits] == [2, 3]
    assert find([1, 1.2, 1.2, 1, 1, 1]).culprits == []


def test_scatter_among_many_ranks_is_no_straggler():
    dice = random.Random(0)
    assert find([dice.gauss(1, 0.02) for _ in range(16384)]) is None


def test_ranks_that_wait_for_nobody_have_no_straggler():
    alone = [Rank(0, n, "gpu0", pace=Pace(own, own, own)) for n, own in enumerate([1.0, 2.0])]
    assert stragglers.find(alone, with_replicas=False) is None


def test_a_slow_link_delays_all_alike():
    best = stragglers.transfer_time(ranks([1] * 4, transfer=0.1))
    assert stragglers.slow_links(ranks([1, 1, 1, 2], transfer=0.1), best) is None
    slow = stragglers.slow_links(ranks([1] * 4, transfer=0.6), best)
    assert (slow.cause, slow.culprits) == ("link", [])
