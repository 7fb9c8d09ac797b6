"""Heartbeats in a large run, where one exchange with a collector stands for those of a section.

A collector is one of the section's own agents. It is never trusted to tell of a loss: whoever its
answer lacks is polled directly, and judged as in a small run. Each member also keeps a poll of its
own open, which carries news at once and proves now and then that the direct path works.
"""

import asyncio
import logging
import random
import time
from collections.abc import Callable

from msgspec.structs import replace

from meshctl.errors import MeshError
from meshctl.remote import protocol
from meshctl.remote.turnstile import SingleFile
from meshctl.remote.witnesses import OVERDUE, POLL
from meshctl.supervisor.context import Context
from meshctl.supervisor.member import Member

log = logging.getLogger(__name__)

SIZE = 64  # members in a section. A run's first SIZE members are in none, and are polled directly

# Shares of host_timeout
_COLLECTORS_PATIENCE, _OWN_PATIENCE = 0.03, 0.06  # so that a direct poll is answered before OVERDUE
_SHORTEST_WAIT, _LONGEST_WAIT = 3, 6  # of a poll for news


def wait_for_news(host_timeout: float) -> float:
    """How long a member's own poll stays open. Random, so that they do not all end together."""
    return host_timeout * random.uniform(_SHORTEST_WAIT, _LONGEST_WAIT)


class MemberSection:
    """`grant` gives a member's `Poll.in_touch_at`. All sections share `nudging`."""

    def __init__(
        self, context: Context, grant: Callable[[Member], float | None], nudging: SingleFile
    ) -> None:
        self._context, self._grant, self._nudging = context, grant, nudging
        self._timeout = context.config.recovery.host_timeout
        self.members: dict[str, Member] = {}  # in the order in which they are tried as collectors
        self._collector: Member | None = None
        self._last_reply: dict[Member, protocol.HostState] = {}  # the next has only the changes

    async def keep(self) -> None:
        collecting = None
        while True:
            began = time.monotonic()
            if collecting is None or collecting.done():
                collecting = self._context.spawn(self._collect())
            await asyncio.wait([collecting], timeout=_OWN_PATIENCE * self._timeout)
            # When it is we who are slow, all collectors seem late. Polling everybody at once
            # would keep us slow, and their answers unread, for good.
            await self._nudging.wait()
            for member in self.members.values():
                # A new voter's poll for news may stay open for long, and lacks a voter's orders.
                if member.view.answered_poll_at < began or member.is_voter:
                    member.nudge()
            await asyncio.sleep(began + POLL * self._timeout - time.monotonic())

    async def _collect(self) -> None:
        sent_at, timeout = time.monotonic(), self._timeout
        # A member that only the collector can reach could be given no orders, so it must be lost.
        proven_since = sent_at - (_LONGEST_WAIT + OVERDUE) * timeout
        asked = {n: m for n, m in self.members.items() if m.direct_at > proven_since}
        if not asked:
            return
        collector = next(iter(asked.values()))
        last = self._last_reply if collector is self._collector else {}
        self._collector, self._last_reply = collector, {}
        request = protocol.PollSection(
            self._context.epoch,
            {name: self._grant(member) for name, member in asked.items()},
            {name: member.host.address for name, member in asked.items() if member not in last},
            _COLLECTORS_PATIENCE * timeout,
        )
        try:
            answers = await collector.host.call(request, OVERDUE * timeout)
        except MeshError as error:
            log.info("%s collects heartbeats no more: %s", collector.host.name, error)
            self._pass_over(collector.host.name)
            return
        for name, answer in answers.items():
            if (member := asked[name]) is self.members.get(name):
                seen = answer.state or replace(last[member], clock=answer.clock)
                self._last_reply[member] = seen
                member.hear(seen, sent_at, answer.age)

    def _pass_over(self, name: str) -> None:
        if name in self.members:
            self.members[name] = self.members.pop(name)
