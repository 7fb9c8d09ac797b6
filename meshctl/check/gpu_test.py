"""Running `meshctl.worker.gpu_test` with the workers' own torch, one process for each GPU."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from meshctl import text
from meshctl.check.stage import Outcome, Subjects
from meshctl.errors import MeshError
from meshctl.health import gpu_trials
from meshctl.health.gpu_readings import TrialResult
from meshctl.health.gpu_trials import PlacedGpu
from meshctl.rdma.host.findings import Finding, finding
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import gist

_SECONDS_PER_GPU = 10  # the driver makes a host's CUDA contexts one at a time


async def run(subjects: Subjects, gpus: Sequence[PlacedGpu]) -> Outcome:
    names = {each.hosts[0] for each in gpus}
    hosts = {host.name: host for host in subjects.hosts if host.name in names}
    able, unable, start_seconds = await subjects.ask_torch(list(hosts.values()))
    with_cuda = {name for name, each in able.items() if each.gpus}
    unable |= {
        name: "the workers' torch sees no GPU" if each.backends else "the workers have no torch"
        for name, each in able.items()
        if not each.gpus
    }
    if not with_cuda:
        return Outcome(f"no GPU was loaded: {next(iter(unable.values()))}", tested=False)

    subjects.progress("testing the GPUs")
    trials = _GpuTrials(subjects, hosts, start_seconds)
    await trials.run([each for each in gpus if each.hosts[0] in with_cuda])
    # A slow GPU is tried again, as other work on its host may have held it up.
    await trials.run(list(gpu_trials.slow(trials.results)))
    found: list[Finding] = [
        finding("gpu-test-failed", "warn", f"its GPUs were not tested: {why}", hosts=[name])
        for name, why in unable.items()
    ]
    found += gpu_trials.judge(trials.results, trials.errors)
    done = sum(result.had_room for result in trials.results.values())
    if not done:
        return Outcome("no GPU finished its test", found, tested=False)
    return Outcome(f"arithmetic and memory of {done}", found)


class _GpuTrials:
    def __init__(self, subjects: Subjects, hosts: dict[str, RemoteHost], start: float) -> None:
        self._subjects, self._hosts, self._start_seconds = subjects, hosts, start
        self.results: dict[PlacedGpu, TrialResult] = {}
        self.errors: dict[PlacedGpu, str] = {}

    async def run(self, gpus: Sequence[PlacedGpu]) -> None:
        await asyncio.gather(*map(self._run_one, gpus))

    async def _run_one(self, each: PlacedGpu) -> None:
        host = self._hosts[each.hosts[0]]
        # Without a fork server, each process imports torch, and all of them may share one core.
        timeout = self._subjects.timeout + len(host.gpus) * (self._start_seconds + _SECONDS_PER_GPU)
        earlier, device = self.results.pop(each, None), each.gpu.mig or each.gpu.uuid
        try:
            async with asyncio.timeout(timeout):  # its start may be what is stuck
                result = await self._subjects.interpreter.run(
                    host, "meshctl.worker.gpu_test", TrialResult, 2 * timeout, [device]
                )
        except TimeoutError:
            self.errors[each] = f"it took more than {text.duration(timeout)}"
        except MeshError as error:
            self.errors[each] = gist(error)
        else:
            best = max(result.tflops, earlier.tflops if earlier else 0)
            self.results[each] = replace(result, tflops=best)
