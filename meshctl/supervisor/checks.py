"""The supervisor's checks, and what it keeps from them."""

import asyncio
import logging
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

from meshctl import future
from meshctl.check import stages
from meshctl.check.stage import Subjects
from meshctl.check.torches import Torches
from meshctl.process_log import tolerate
from meshctl.rdma.analysis import results
from meshctl.remote.interpreter import Interpreter
from meshctl.store import atomic, history
from meshctl.store import events as ev
from meshctl.supervisor.context import Context
from meshctl.supervisor.heartbeats import Heartbeats

log = logging.getLogger(__name__)

_STORE_SECONDS = 0.3  # then the run goes on, and the report follows when the disk allows
_STORE_TRIES, _RETRY_SECONDS = 720, 5


class Checks:
    def __init__(self, context: Context, heartbeats: Heartbeats, interpreter: Interpreter) -> None:
        self._context, self._heartbeats, self._interpreter = context, heartbeats, interpreter
        self._turn = asyncio.Lock()  # a host has one prober
        self._showing: asyncio.Task[None] | None = None

    async def decided(self, check: ev.CheckStarted) -> None:
        context, state = self._context, self._context.state
        first = state.check is None
        names = list(state.hosts) if first else [*check.hosts, *check.references]
        async with self._turn:
            began = time.monotonic()
            number, report = await self._run(names, full=first and context.plan.full_check)
            if state.expiring_jobs:
                await self._warm_up(check.hosts)
            if state.checking is None or state.checking.hosts != check.hosts:
                return  # the allocation was renewed meanwhile
            failed = results.unusable(report, check.hosts)
            wanted = state.hosts.keys() & check.hosts
            passed = {
                result.name: self._settings(result)
                for result in report.hosts
                if result.name in wanted and result.name not in failed
            }
            if state.ready and self._fell_silent(names, began):
                failed = {}  # the trouble may not be theirs, so they are checked again
            context.record(replace(_checked(number, report), passed=passed, failed=failed))
        # When every host fails, the config or the site is at fault, and not the hosts.
        some_pass = any(result.verdict != "fail" for result in report.hosts)
        if some_pass and not context.plan.on_one_machine:
            for host, reason in failed.items():
                await future.in_thread(history.record, context.folder, host, reason)

    async def _warm_up(self, names: list[str]) -> None:
        """Import torch on these hosts now, so that a replica that moves there starts quickly."""
        members = (self._heartbeats.members.get(name) for name in names)
        await future.together(self._interpreter.warm_up(m.host) for m in members if m)

    async def requested(self, *, full: bool) -> int:
        state = self._context.state
        names = [name for name, host in state.hosts.items() if state.jobs[host.job].live]
        async with self._turn:
            number, report = await self._run(names, full=full)
            self._context.record(replace(_checked(number, report), requested=True))
        return number

    async def _run(self, names: list[str], *, full: bool) -> tuple[int, results.Report]:
        context, records = self._context, self._context.state.hosts
        names = [name for name in names if name in records]
        present = [name for name in names if name in self._heartbeats.members]
        hosts = [self._heartbeats.host(name) for name in present]
        busy, torches = self._busy(present), Torches({n for n in present if records[n].checked_at})
        subjects = Subjects(context.plan, hosts, busy, self._interpreter, self._show, torches)
        scope = stages.Scope(
            absent={
                name: records[name].short_reason or "its agent has not started"
                for name in names
                if name not in self._heartbeats.members
            },
            unfit={
                name: alarm.message
                for name, alarm in context.state.unfit.items()
                if name in present and not records[name].usable
            },
            switches={name: records[name].switch or "" for name in names if records[name].switch},
            full=full,
            is_ready=context.state.ready,
            backend=context.state.backend,
            collective_has_worked=context.state.collective_has_worked,
            spans_jobs=len({records[name].job for name in present}) > 1,
        )
        report = await stages.check(subjects, scope)
        number = context.state.checks + 1
        storing = context.spawn(self._store(context.folder.report(number), report))
        await asyncio.wait([storing], timeout=_STORE_SECONDS)
        return number, report

    def _busy(self, names: list[str]) -> set[str]:
        """Once the mesh is ready, work may start on any of a group's hosts at any moment."""
        state = self._context.state
        if not state.ready:
            return set()
        hosts = (state.hosts[name] for name in names)
        return {host.name for host in hosts if host.group and host.health != "unchecked"}

    async def _store(self, path: Path, report: results.Report) -> None:
        for _ in range(_STORE_TRIES):
            with tolerate(log, f"store {path}", OSError):
                return await future.in_thread(atomic.replace, path, msgspec.json.encode(report))
            await asyncio.sleep(_RETRY_SECONDS)
        return None

    def _show(self, doing: str) -> None:
        log.debug("check: %s", doing)
        if self._showing is None or self._showing.done():
            self._showing = self._context.spawn(self._write_progress(doing))

    async def _write_progress(self, doing: str) -> None:
        with tolerate(log, "show the check's progress", OSError):
            await future.in_thread(self._context.folder.check_progress.write_text, doing)

    def _fell_silent(self, names: list[str], since: float) -> bool:
        members = self._heartbeats.members
        return any(name not in members or members[name].overdue_at > since for name in names)

    def _settings(self, result: results.HostResult) -> ev.HostSettings:
        agent, trainer = self._context.state.hosts[result.name].agent, self._context.config.trainer
        binds = trainer is None or trainer.bind_numa

        def near(visible: str) -> tuple[int | None, str | None]:
            for gpu in result.gpus:
                if gpu.health and visible in (str(gpu.health.index), gpu.health.uuid):
                    return gpu.numa if binds else None, gpu.nic
            return None, None

        nearest = [near(gpu) for gpu in (agent.gpus if agent else [])]
        domains = (gpu.health.nvlink_domain for gpu in result.gpus if gpu.health)
        return ev.HostSettings(result.env, result.rails, nearest, next(filter(None, domains), None))


def _checked(number: int, report: results.Report) -> ev.Checked:
    failed: list[str] = [stage.name for stage in report.stages if stage.verdict == "fail"]
    has_worked = report.collective is not None and len(report.collective.hosts) > 1
    return ev.Checked(
        number, report.verdict, report.transport, failed_stages=failed, collective_passed=has_worked
    )
