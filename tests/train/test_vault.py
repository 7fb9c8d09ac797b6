"""The pure rules of the vaults: which slot gives way, what is whole, and who keeps whose copy."""

import asyncio
from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from meshctl.remote.vaults import Part, Stock, Version
from meshctl.store.records import Host
from meshctl.supervisor.policy import placement
from meshctl.vault.circle import wholes
from meshctl.vault.copies import merged
from meshctl.vault.shelves import SLOTS, Shelves, checksum
from meshctl.wire import Address


def version(step, session="a"):
    return Version("/saved", 0, session, step, step, 2, 3, "python")


def save(shelves, step, *spare, session="a"):
    slot = shelves.take(version(step, session), 0, 100, [*map(version, spare)])
    slot.fill(Part(version(step, session), 0, [100]))
    return slot


def steps(shelves):
    return sorted(slot.part.version.step for slot in shelves)


def test_two_slots_do_while_copies_keep_up_and_three_however_they_lag():
    shelves = Shelves("host")
    for step in range(1, 6):
        copying = save(shelves, step, step - 1)
    assert steps(shelves) == [4, 5]
    with copying.pinned():
        for step in range(6, 20):
            save(shelves, step, 4, step - 1)
    assert (steps(shelves), SLOTS) == ([4, 5, 19], 3)

    save(shelves, 20, session="b")
    shelves.supersede(version(20, "b"))
    assert steps(shelves) == [20]


def test_a_copy_cannot_be_found_until_it_has_passed_its_checksum():
    async def arrive(damage):
        slot = Shelves("host").take(version(1), 0, 100, [])
        expected = checksum(slot.memory, [(0, 100)])
        slot.memory[7] ^= damage
        accepting = asyncio.ensure_future(slot.accept_copy(Part(version(1), 0, [100]), expected))
        await asyncio.sleep(0)
        assert slot.part is None
        return await accepting, slot.part is not None

    assert asyncio.run(arrive(damage=0)) == (True, True)
    assert asyncio.run(arrive(damage=1)) == (False, False)


def test_a_version_is_whole_if_each_part_is_somewhere():
    one, other = Address("one", 1), Address("other", 1)

    def parts(rank, *steps):
        return [Part(version(step), rank, [1]) for step in steps]

    stocks = {
        one: Stock(parts(0, 4, 5, 6), parts(1, 4, 5), []),
        other: Stock(parts(1, 4), parts(0, 4), []),
    }
    found = [(whole.version.step, whole.holders) for whole in wholes(stocks)]
    assert found == [(5, [[one], [one]]), (4, [[one, other], [other, one]])]


@given(st.lists(st.sampled_from(["a", "b", "c", None]), min_size=2, max_size=20))
def test_each_host_keeps_one_others_copies_and_across_switches_as_far_as_can_be(switches):
    hosts = {f"n{i}": Host(f"n{i}", "1", switch) for i, switch in enumerate(switches)}
    peers = placement.peers(list(hosts.values()))
    assert sorted(peers) == sorted(peers.values()) == sorted(hosts)
    assert all(host != peer for host, peer in peers.items())
    across = sum(hosts[host].switch != hosts[peer].switch for host, peer in peers.items())
    assert across == min(len(hosts), 2 * (len(hosts) - max(Counter(switches).values())))


@given(st.lists(st.tuples(st.integers(0, 1 << 20), st.integers(0, 1 << 17))))
def test_merged_ranges_cover_the_wanted_ones_and_never_overlap(spans):
    found = merged([(start, start + length) for start, length in spans])
    edges = [edge for each in found for edge in each]
    assert edges == sorted(set(edges))
    for start, length in spans:
        assert not length or any(low <= start and start + length <= high for low, high in found)
