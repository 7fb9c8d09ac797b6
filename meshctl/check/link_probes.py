"""Probing one link, by leading the agents at its two ends through the steps."""

import asyncio
import logging
import secrets
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from meshctl import wire
from meshctl.check.stage import Subjects
from meshctl.errors import MeshError, SupervisionError
from meshctl.future import together
from meshctl.process_log import tolerate
from meshctl.rdma.analysis.fleet import Rail
from meshctl.rdma.analysis.planner import Round
from meshctl.rdma.analysis.results import Link
from meshctl.rdma.host import counters, nccl
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing import prober
from meshctl.rdma.probing.prober import Step
from meshctl.remote import protocol

log = logging.getLogger(__name__)


class _StepError(Exception):
    def __init__(self, host: str, step: Step) -> None:
        self.host, self.step = host, step

    def link(self, src: str, dst: str, rail: int) -> Link:
        step = self.step
        culprit = self.host if step.own_fault else None
        return Link(src, dst, rail, False, code=step.code, detail=step.detail, culprit=culprit)


class LinkProbes:
    """With `rails` None, links are probed over TCP."""

    def __init__(
        self, subjects: Subjects, surveys: Mapping[str, Survey], rails: Sequence[Rail] | None
    ) -> None:
        self._hosts = {host.name: host for host in subjects.hosts}
        self._surveys, self._rails = surveys, rails
        self._timeout, self._turnstile = subjects.timeout, subjects.turnstile
        self.silent: dict[str, Step] = {}  # hosts that timed out, and are not waited for again

    async def run(self, turn: Round) -> list[Link]:
        pairs = await self._turnstile.map(lambda pair: self._both_ways(turn, *pair), turn.pairs)
        return [link for links in pairs for link in links]

    async def _both_ways(self, turn: Round, a: str, b: str) -> list[Link]:
        rails = {b: turn.rail if turn.across is None else turn.across, a: turn.rail}

        async def probe(src: str, dst: str) -> Link:
            for host in (src, dst):
                if host in self.silent:
                    return _StepError(host, self.silent[host]).link(src, dst, rails[src])
            if self._rails is None:
                return await self._over_tcp(turn.rail, src, dst)
            return await self._over_verbs(rails, src, dst, brief=turn.brief)

        there = await probe(a, b)
        return [there] if a == b or there.culprit or turn.brief else [there, await probe(b, a)]

    async def _step(self, host: str, request: wire.Request[Step]) -> Step:
        try:
            step = await self._hosts[host].call(request, self._timeout)
        except MeshError as error:
            code = "host-timeout" if isinstance(error, SupervisionError) else "verbs-error"
            step = Step(code, str(error), own_fault=True)
        if step.code == "host-timeout":
            self.silent.setdefault(host, step)
        if step.code:
            raise _StepError(host, step)
        return step

    async def _over_tcp(self, rail: int, src: str, dst: str) -> Link:
        try:
            step = await self._step(src, protocol.ProbeTcp(dst, self._hosts[dst].address))
        except _StepError as error:
            return error.link(src, dst, rail)
        return Link(src, dst, rail, True, step.measurement.gbps, step.measurement.latency_us)

    async def _over_verbs(
        self, rails: Mapping[str, int], src: str, dst: str, *, brief: bool
    ) -> Link:
        rail = rails[src]
        active, passive = secrets.token_hex(6), secrets.token_hex(6)
        ends = {active: src, passive: dst}
        try:
            opening = (self._open(rails[host], host, key) for key, host in ends.items())
            here, there = await together(opening)
            assert here.target and there.target
            await together(
                [
                    self._step(src, prober.ConnectEnd(active, there.target, passive=False)),
                    self._step(dst, prober.ConnectEnd(passive, here.target, passive=True)),
                ]
            )
            seen = (await self._step(src, prober.RunProbe(active, brief))).measurement
            link = Link(src, dst, rail, True, seen.gbps, seen.latency_us, seen.mtu)
        except _StepError as error:
            link = error.link(src, dst, rail)
            if link.code == "host-timeout":  # do not wait for it a second time
                ends = {key: host for key, host in ends.items() if host != link.culprit}
        grown = await asyncio.gather(*(self._close(host, key) for key, host in ends.items()))
        return with_counters(link, dict(zip(ends.values(), grown, strict=True)))

    async def _open(self, rail: int, host: str, key: str) -> Step:
        assert self._rails
        port = self._rails[rail][host]
        local = nccl.local_port(port, self._surveys[host].settings)
        return await self._step(host, prober.OpenEnd(key, local, datagrams=port.fabric == "efa"))

    async def _close(self, host: str, key: str) -> dict[str, int]:
        with tolerate(log, f"close a probe's end on {host}", MeshError):
            return await self._hosts[host].call(prober.CloseEnd(key), self._timeout)
        return {}


def with_counters(link: Link, grown: Mapping[str, Mapping[str, int]]) -> Link:
    """Let the error counters that grew during a probe explain its result, or spoil it."""
    for host, counts in grown.items():
        if not link.culprit and any(counters.MEANING[name] == "flap" for name in counts):
            detail = f"the link flapped during a probe: {counters.describe(counts)}"
            return replace(link, ok=False, code="link-errors", detail=detail, culprit=host)
    total = {name: count for counts in grown.values() for name, count in counts.items()}
    if not total or link.code:
        return link
    # Some loss under load is normal on a lossy fabric. Damaged packets never are.
    damaged = any(counters.MEANING[name] == "corruption" for name in total)
    return replace(link, ok=not damaged, code="link-errors", detail=counters.describe(total))
