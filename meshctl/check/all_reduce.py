"""One verified all_reduce among some hosts, with a rank for each of their workers."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec import Struct

from meshctl import text
from meshctl.errors import MeshError
from meshctl.future import together
from meshctl.rdma.analysis.results import CollectiveResult
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost
from meshctl.remote.interpreter import Interpreter, dismiss, gist, result_of
from meshctl.worker.collective import RankArgs

_MODULE = "meshctl.worker.collective"
_SECONDS_PER_RANK = 0.02  # NCCL's start grows with the world


class _RankResult(Struct, frozen=True):
    wrong: int
    bytes: int
    seconds: float
    transports: list[str]


@dataclass(frozen=True)
class Success:
    collective: CollectiveResult
    transports: Mapping[str, set[str]]  # of each host


@dataclass(frozen=True)
class AllReduce:
    interpreter: Interpreter
    backend: str
    on_gpus: bool
    env: Mapping[str, Mapping[str, str]]  # for each host, what passed its probes
    timeout: float

    async def among(self, hosts: Sequence[RemoteHost]) -> Success | str:
        """Run it, and return the result or what went wrong first. No rank outlives the call."""
        places = [(host, local) for host in hosts for local in range(self.interpreter.procs(host))]
        timeout = self.timeout + _SECONDS_PER_RANK * len(places)
        started: list[Proc] = []

        async def start(rank: int, port: int) -> Proc:
            (host, local), master = places[rank], hosts[0].address.ip
            gpu = local if self.on_gpus else -1
            arguments = RankArgs(self.backend, rank, len(places), gpu, master, port, 2 * timeout)
            proc = self.interpreter.name(host, _MODULE, local)
            started.append(proc)
            await self.interpreter.start(proc, _MODULE, arguments, self.env[host.name])
            return proc

        try:
            async with asyncio.timeout(timeout):
                first = await start(0, 0)
                told = await first.host.call(protocol.Wait(first.key, for_port=True), None)
                ranks = range(1, len(places)) if told.port else ()
                others = await together(start(rank, told.port or 0) for rank in ranks)
                results = await together(map(_result, [first, *others]))
        except TimeoutError:
            return f"it did not finish within {text.duration(timeout)}"
        except MeshError as error:
            return str(error)
        finally:
            await asyncio.gather(*map(dismiss, started))
        if wrong := sum(each.wrong for each in results):
            return f"{text.count(wrong, 'sum')} came out wrong"
        return self._success([host.name for host, _ in places], results)

    def _success(self, hosts_by_rank: Sequence[str], results: Sequence[_RankResult]) -> Success:
        transports: dict[str, set[str]] = {name: set() for name in hosts_by_rank}
        for name, each in zip(hosts_by_rank, results, strict=True):
            transports[name].update(each.transports)
        names = sorted(set().union(*transports.values()))
        if self.backend == "gloo" and len(transports) > 1:
            names = ["TCP"]
        ranks, seconds = len(results), max(each.seconds for each in results)
        # Bus bandwidth, as nccl-tests reports it: each rank moves 2(n - 1)/n times the tensor.
        bits = 8 * results[0].bytes * 2 * (ranks - 1) / ranks
        gbps = float(f"{bits / seconds / 1e9:.3g}") if bits else None
        return Success(
            CollectiveResult(self.backend, names, list(transports), ranks, gbps), transports
        )


async def _result(proc: Proc) -> _RankResult:
    try:
        return result_of(await proc.host.call(protocol.Wait(proc.key), None), _RankResult)
    except MeshError as error:
        raise MeshError(f"on {proc.host.name}, {gist(error)}") from None
