"""The supervisor's fabric checks, and what it keeps from them."""

import asyncio
import contextlib

import msgspec

from meshctl import files
from meshctl.check import fabric
from meshctl.rdma.analysis import results
from meshctl.store import events as ev
from meshctl.store import history
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.heartbeats import Roster


class Checks:
    def __init__(self, ledger: Ledger, roster: Roster) -> None:
        self._ledger, self._roster = ledger, roster
        self._turn = asyncio.Lock()  # a host has one prober

    async def decided(self, check: ev.CheckStarted) -> None:
        ledger, state = self._ledger, self._ledger.state
        first = state.check is None
        names = list(state.hosts) if first else [*check.hosts, *check.references]
        async with self._turn:
            number, report = await self._run(names, full=first and ledger.plan.full_check)
            if state.checking is None or state.checking.hosts != check.hosts:
                return  # the allocation was renewed meanwhile
            failed = results.unusable(report, check.hosts)
            passed = {
                result.name: _settings(result, state.hosts[result.name].agent)
                for result in report.hosts
                if result.name in check.hosts and result.name not in failed
            }
            ledger.record(ev.Checked(number, report.verdict, report.transport, passed, failed))
        # When every host fails, the config or the site is at fault, and not the hosts.
        if ledger.config.allocator == "slurm" and len(failed) < len(report.hosts):
            for host, reason in failed.items():
                history.record(ledger.folder, host, reason)

    async def requested(self, *, full: bool) -> int:
        state = self._ledger.state
        names = [name for name, host in state.hosts.items() if state.jobs[host.job].live]
        async with self._turn:
            number, report = await self._run(names, full=full)
            self._ledger.record(
                ev.Checked(number, report.verdict, report.transport, requested=True)
            )
        return number

    async def _run(self, names: list[str], *, full: bool) -> tuple[int, results.Report]:
        ledger, records = self._ledger, self._ledger.state.hosts
        names = [name for name in names if name in records]
        present = [name for name in names if name in self._roster.links]
        report = await fabric.check(
            [self._roster.host(name) for name in present],
            ledger.config,
            absent={
                name: records[name].reason.partition("\n")[0] or "its agent has not started"
                for name in names
                if name not in self._roster.links
            },
            switches={name: switch for name in names if (switch := records[name].switch)},
            full=full,
            progress=self._show,
        )
        number = ledger.state.checks + 1
        with contextlib.suppress(OSError):
            files.replace(ledger.folder.report(number), msgspec.json.encode(report))
        return number, report

    def _show(self, doing: str) -> None:
        with contextlib.suppress(OSError):
            self._ledger.folder.check_progress.write_text(doing)


def _settings(result: results.HostResult, agent: ev.HostJoined | None) -> ev.HostSettings:
    def near(visible: str) -> tuple[int | None, str | None]:
        for gpu in result.gpus:
            if gpu.health and visible in (str(gpu.health.index), gpu.health.uuid):
                return gpu.numa, gpu.nic
        return None, None

    return ev.HostSettings(
        result.env, result.rails, [near(gpu) for gpu in (agent.gpus if agent else [])]
    )
