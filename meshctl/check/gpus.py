"""The GPU stage of a check: what NVML says of each GPU, and then a test of those that are idle."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Collection, Iterable

from meshctl import text
from meshctl.check import gpu_test
from meshctl.check.stage import Outcome, Subjects
from meshctl.config.spec import Plan
from meshctl.errors import MeshError, SupervisionError
from meshctl.health import gpu_findings, gpu_rules
from meshctl.health.gpu_readings import GpuReading, HostGpus, ReadGpus
from meshctl.health.gpu_trials import PlacedGpu
from meshctl.rdma.host.findings import Finding, finding
from meshctl.remote.host import RemoteHost

log = logging.getLogger(__name__)

_SECONDS_PER_GPU = 5  # more for the driver, which without persistence mode must wake each
_LEFTOVER_SECONDS = 10  # for the processes of the job before ours to go
_LEFTOVER_POLL_SECONDS = 1


async def check(subjects: Subjects) -> Outcome:
    readings = _Readings(subjects)
    if any(host.gpus for host in subjects.hosts):
        subjects.progress("reading the GPUs")
    await readings.take(subjects.hosts)
    gpus = readings.distinct()
    if not gpus:
        return Outcome(readings.why_none(), readings.judge(), tested=False)

    read = f"NVML's readings of {text.count(len(gpus), 'GPU')}"
    of_use = readings.judge_use()
    occupied = _occupied(gpus, subjects.busy)
    failed = {h for each in readings.judge() if each.severity == "fail" for h in each.hosts}
    off_limits = {*occupied, *failed, *subjects.busy}
    idle = [each for each in gpus if off_limits.isdisjoint(each.hosts) and _may_load(each.gpu)]
    if not subjects.plan.config.health.gpu_test:
        test = Outcome("health.gpu_test is off")
    elif not idle:
        test = Outcome("no host is both idle and sound, so no GPU was loaded")
    else:
        test = await gpu_test.run(subjects, idle)
        if test.tested:  # the load may have brought out a fault, or heat
            loaded = {name for each in idle for name in each.hosts}
            await readings.take(host for host in subjects.hosts if host.name in loaded)
    found = [*readings.judge(), *of_use, *test.findings]
    return Outcome(f"{read}; {test.summary}", found, test.tested, occupied)


class _Readings:
    def __init__(self, subjects: Subjects) -> None:
        self._subjects = subjects
        self._hosts: dict[str, HostGpus] = {}
        self._silent: list[Finding] = []

    async def take(self, hosts: Iterable[RemoteHost]) -> None:
        await self._subjects.turnstile.map(self._take, hosts)

    def judge(self) -> list[Finding]:
        return [*self._silent, *gpu_findings.judge(self._hosts)]

    def judge_use(self) -> list[Finding]:
        is_ours_alone = _are_ours_alone(self._subjects.plan)
        return [
            found
            for name, host in self._hosts.items()
            if name not in self._subjects.busy
            for found in gpu_findings.judge_use(name, host, is_ours_alone=is_ours_alone)
        ]

    def distinct(self) -> list[PlacedGpu]:
        """Each GPU once, though hosts on one machine may share it."""
        sharing: dict[object, dict[str, GpuReading]] = defaultdict(dict)
        for host in self._subjects.hosts:
            machine = None if self._subjects.plan.on_one_machine else host.name
            for gpu in self._hosts[host.name].gpus if host.name in self._hosts else ():
                sharing[machine, gpu.index, gpu.mig][host.name] = gpu
        return [PlacedGpu(tuple(each), next(iter(each.values()))) for each in sharing.values()]

    def why_none(self) -> str:
        if not any(host.gpus for host in self._subjects.hosts):
            return "there are no GPUs"
        reasons = (host.reason for host in self._hosts.values() if host.reason)
        return next(reasons, "no GPU could be read")

    async def _take(self, host: RemoteHost) -> None:
        subjects, deadline = self._subjects, time.monotonic() + _LEFTOVER_SECONDS
        patience = subjects.timeout + _SECONDS_PER_GPU * len(host.gpus)
        expects_idle = _are_ours_alone(subjects.plan) and host.name not in subjects.busy
        try:
            while True:
                got = await host.call(ReadGpus(patience), patience + subjects.timeout)
                self._hosts[host.name] = got
                is_worth_waiting = any(map(gpu_findings.has_large_leftovers, got.gpus))
                if not (expects_idle and is_worth_waiting and time.monotonic() < deadline):
                    return
                await asyncio.sleep(_LEFTOVER_POLL_SECONDS)
        except SupervisionError as error:
            self._silent.append(finding("host-timeout", "fail", str(error), hosts=[host.name]))
        except MeshError as error:  # as from the agent of an older release
            log.warning("could not read the GPUs of %s: %s", host.name, error)


def _are_ours_alone(plan: Plan) -> bool:
    """Not a workstation's GPUs, nor those of a job that may be training, nor shares of one."""
    slurm = plan.config.slurm
    gres = str(slurm.options.get("gres", "")).replace("gres/", "").split(",")
    is_share = any(each.startswith(("mps", "shard")) for each in gres)
    return not plan.on_one_machine and slurm.allocation == "new" and not is_share


def _occupied(gpus: Iterable[PlacedGpu], busy: Collection[str]) -> set[str]:
    """The hosts, other than our busy ones, that have a GPU in use by others.

    A GPU that is shared with a busy host counts, as work may start on it at any moment.
    """
    in_use = (
        each
        for each in gpus
        if gpu_rules.is_occupied(each.gpu) or any(name in busy for name in each.hosts)
    )
    return {name for each in in_use for name in each.hosts if name not in busy}


def _may_load(gpu: GpuReading) -> bool:
    is_sound = not any(fault.is_fatal for fault in gpu_rules.faults(gpu))
    return is_sound and gpu_rules.is_known_idle(gpu) and bool(gpu.uuid)
