import asyncio
import itertools

from meshctl.remote.turnstile import WIDTH, SingleFile, Turnstile


def test_quick_calls_pass_so_many_at_a_time_and_answer_in_order():
    inside, most = set(), []

    async def call(number):
        inside.add(number)
        await asyncio.sleep(0)
        most.append(len(inside))
        inside.remove(number)
        return -number

    answers = asyncio.run(Turnstile(3600).map(call, range(3 * WIDTH)))
    assert (answers, max(most)) == ([-number for number in range(3 * WIDTH)], WIDTH)


def test_calls_that_last_hold_up_no_others():
    everyone = asyncio.Barrier(3 * WIDTH)
    passing = Turnstile(0.01).map(lambda _: everyone.wait(), range(3 * WIDTH))
    assert len(asyncio.run(asyncio.wait_for(passing, 60))) == 3 * WIDTH


def test_other_work_gets_a_turn_between_any_two_in_single_file():
    file, order = SingleFile(), []

    async def pass_through():
        await file.wait()
        order.append("passed")

    async def crowd():
        everyone = asyncio.gather(*(pass_through() for _ in range(50)))
        while not everyone.done():
            order.append("other")
            await asyncio.sleep(0)

    asyncio.run(crowd())
    assert order.count("passed") == 50
    assert ("passed", "passed") not in itertools.pairwise(order)
