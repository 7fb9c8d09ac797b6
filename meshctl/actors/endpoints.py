"""The ways of calling one method on a mesh of actors."""

import asyncio
import concurrent.futures
import functools
import random
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, ParamSpec, TypeVar

from meshctl import future, wire
from meshctl.actors import allowance, messages
from meshctl.actors.line import Call
from meshctl.actors.replies import Callee, Replies
from meshctl.actors.shape import ValueMesh
from meshctl.actors.slot import UnsentError
from meshctl.errors import ConfigError
from meshctl.future import Future

P = ParamSpec("P")
R = TypeVar("R")

Hear = Callable[[Callee, Any], None]

_random = random.Random()  # the user may have seeded the shared one


class Stream(Generic[R]):
    """Replies in the order that they arrive. Use `for` or `async for`."""

    def __init__(self, replies: Sequence[Replies[R]]) -> None:
        self._replies = {reply._work: reply for reply in replies}

    def __iter__(self) -> Iterator[R]:
        for reply in self._replies.values():
            reply._refuse_if_inherited()
        for work in concurrent.futures.as_completed(self._replies):
            yield self._replies[work].get()

    async def __aiter__(self) -> AsyncIterator[R]:
        for reply in asyncio.as_completed(list(self._replies.values())):
            yield await reply


class _Parcel:
    """A call's request, encoded once and on the caller's thread."""

    def __init__(self, request: messages.CallActor) -> None:
        self._request, self._encoded = request, wire.codec.encode(request)
        self._cost = len(self._encoded) + allowance.PER_CALL

    def send(self, members: Sequence[Callee], hear: Hear) -> None:
        """Blocks while one of them has too much unanswered."""
        allowance.take([self._allowance(member) for member in members], self._cost)
        future.soon(lambda: self._hand_over(members, hear))

    def redirect(self, member: Callee, hear: Hear) -> None:
        self._allowance(member).add(self._cost)
        self._hand_over([member], hear)

    def _allowance(self, member: Callee) -> allowance.Allowance:
        return member.slot.allowances[self._request.name]

    def _hand_over(self, members: Sequence[Callee], hear: Hear) -> None:
        for member in members:
            answer = functools.partial(_answer, self._allowance(member), self._cost, member, hear)
            member.slot.send(Call(self._request, answer, self._encoded))


def _answer(
    taken: allowance.Allowance, cost: int, member: Callee, hear: Hear, outcome: Any
) -> None:
    taken.give_back(cost)
    hear(member, outcome)


class Endpoint(Generic[P, R]):
    """One method of every actor in a mesh. Calls from one caller arrive in the order made."""

    def __init__(
        self, members: Sequence[Callee], sizes: Mapping[str, int], actor: str, method: str
    ) -> None:
        self._members, self._sizes, self._actor, self._method = members, sizes, actor, method

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        raise ConfigError(f"use {self._method}.call(...), or call_one, choose, broadcast or stream")

    def call(self, *args: P.args, **kwargs: P.kwargs) -> Future[ValueMesh[R]]:
        """Call every actor. The earliest error is raised without waiting for the others."""
        members, sizes = self._members, self._sizes
        replies = Replies(members, lambda got: ValueMesh(sizes, [got[m.rank] for m in members]))
        self._parcel(args, kwargs).send(members, replies.hear)
        return replies

    def call_alive(self, *args: P.args, **kwargs: P.kwargs) -> Future[dict[int, R]]:
        """Call every actor that is up, and give the replies of those that lived, by rank."""
        up = [member for member in self._members if not member.slot.mending] or self._members
        replies = Replies(up, dict[int, R], skips_dead=True)
        self._parcel(args, kwargs).send(up, replies.hear)
        return replies

    def call_one(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call the actor of a mesh that has exactly one."""
        if len(self._members) != 1:
            raise ConfigError(
                f"call_one needs one actor, not {len(self._members)}; slice the mesh, or use choose"
            )
        replies: Replies[R] = Replies(self._members, _only)
        self._parcel(args, kwargs).send(self._members, replies.hear)
        return replies

    def choose(self, *args: P.args, **kwargs: P.kwargs) -> Future[R]:
        """Call one living actor, of those with the fewest unanswered calls from this process."""
        parcel, untried = self._parcel(args, kwargs), list(self._members)
        first = self._pick(untried)
        replies: Replies[R] = Replies([first], _only)

        def hear(member: Callee, outcome: Any) -> None:
            if isinstance(outcome, UnsentError) and untried:
                parcel.redirect(self._pick(untried), hear)
            else:
                replies.hear(member, outcome)

        parcel.send([first], hear)
        return replies

    def broadcast(self, *args: P.args, **kwargs: P.kwargs) -> None:
        """Call every actor without waiting. An exception goes to that actor's output."""
        self._parcel(args, kwargs, wants_reply=False).send(self._members, lambda *_: None)

    def stream(self, *args: P.args, **kwargs: P.kwargs) -> Stream[R]:
        """Call every actor, and take the replies as they come."""
        each: dict[Callee, Replies[R]] = {m: Replies([m], _only) for m in self._members}
        parcel = self._parcel(args, kwargs)
        parcel.send(self._members, lambda member, outcome: each[member].hear(member, outcome))
        return Stream(list(each.values()))

    def _pick(self, untried: list[Callee]) -> Callee:
        """Take the best out of `untried`: one that is up, or else one that is being mended."""

        def burden(member: Callee) -> tuple[bool, bool, int, float]:
            slot = member.slot
            is_down = slot.is_down
            if is_down:
                future.soon(slot.revisit)
            return is_down, not slot.mending, slot.allowances[self._actor].calls, _random.random()

        picked = min(untried, key=burden)
        untried.remove(picked)
        return picked

    def _parcel(self, args: object, kwargs: object, *, wants_reply: bool = True) -> _Parcel:
        arguments = messages.dumps((args, kwargs), f"an argument of {self._method}")
        return _Parcel(messages.CallActor(self._actor, self._method, arguments, wants_reply))


def _only(values: dict[int, R]) -> R:
    return values.popitem()[1]
