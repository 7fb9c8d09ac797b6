"""Running a fabric check on live hosts: survey, probe what the planner asks for, and report."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from meshctl.check.link_probes import LinkProbes
from meshctl.config.spec import Config
from meshctl.errors import ConfigError, MeshError
from meshctl.rdma.analysis import diagnose, fleet, planner
from meshctl.rdma.analysis.results import HostResult, Report
from meshctl.rdma.host import findings, nccl
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing import prober
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost

Progress = Callable[[str], None]


async def check(
    hosts: Sequence[RemoteHost],
    config: Config,
    *,
    absent: Mapping[str, str],
    switches: Mapping[str, str],
    full: bool,
    progress: Progress,
) -> Report:
    """Check `hosts`. `absent` gives the reason for each further host that could not take part."""
    run = _Check({host.name: host for host in hosts}, config, switches, full, progress)
    try:
        return await run.report(absent)
    finally:
        dismissals = (host.call(protocol.DismissProber(), host.timeout) for host in hosts)
        await asyncio.gather(*dismissals, return_exceptions=True)


class _Check:
    def __init__(
        self,
        hosts: Mapping[str, RemoteHost],
        config: Config,
        switches: Mapping[str, str],
        full: bool,
        progress: Progress,
    ) -> None:
        self._hosts, self._config, self._switches = hosts, config, switches
        self._full, self._progress = full, progress
        self._timeout = max(3 * config.recovery.host_timeout, 20)
        self._surveys: dict[str, Survey] = {}
        self._rails: list[fleet.Rail] = []
        self._found: list[Finding] = []
        self._rounds = 0

    async def report(self, absent: Mapping[str, str]) -> Report:
        start, rdma = time.monotonic(), self._config.rdma
        for host, reason in absent.items():
            self._found.append(finding("host-timeout", "fail", reason, hosts=[host]))
        self._progress("surveying the hosts")
        surveys = await asyncio.gather(*map(self._survey, self._hosts.values()))
        self._surveys = {name: s for name, s in zip(self._hosts, surveys, strict=True) if s}
        lined = fleet.assign_rails(self._surveys, rdma.mode, named=bool(rdma.devices))
        self._found += lined.findings
        self._rails = [self._probeable(rail) for rail in lined.rails]

        evidence = await self._investigate([list(rail) for rail in self._rails], verbs=True)
        over_verbs = any(link.code != "untested" for e in evidence for link in e.links.values())
        proven = {link.src for e in evidence for link in e.links.values() if link.ok}
        if not over_verbs:
            evidence = await self._investigate([list(self._surveys)], verbs=False)
            self._found += self._without_verbs(bool(lined.rails))
        for name, survey in self._surveys.items():
            clashes = nccl.audit_sockets(survey.settings, self._hosts[name].interface)
            self._found += [replace(clash, hosts=(name,)) for clash in clashes]

        found = findings.merged(self._found)
        blamed: dict[str, list[Finding]] = {name: [] for name in (*self._hosts, *absent)}
        for item in found:
            for host in item.hosts:
                blamed[host].append(item)
        return Report(
            verdict=findings.verdict(found),
            transport="verbs" if over_verbs else "tcp",
            findings=found,
            hosts=[
                self._result(name, own, lined, tested=name in proven or not lined.rails)
                for name, own in blamed.items()
            ],
            links=[link for rail in evidence for link in rail.links.values()],
            rounds=self._rounds,
            seconds=round(time.monotonic() - start, 2),
        )

    async def _survey(self, host: RemoteHost) -> Survey | None:
        rdma, trainer = self._config.rdma, self._config.trainer
        own = {k: v for k, v in (trainer.env if trainer else {}).items() if k in nccl.SETTINGS}
        try:
            request = prober.TakeSurvey(rdma.devices, own, rdma.mode != "off")
            return await host.call(request, 2 * self._timeout)
        except MeshError as error:
            code = "verbs-error" if isinstance(error, ConfigError) else "host-timeout"
            self._found.append(finding(code, "fail", str(error), hosts=[host.name]))
            return None

    def _probeable(self, rail: fleet.Rail) -> fleet.Rail:
        for host, port in rail.items():
            if port.fabric == "iwarp":
                message = f"{port.name} is iWARP, which connects only through RDMA CM"
                self._found.append(finding("untested", "warn", message, hosts=[host]))
        able = {host for host in rail if self._surveys[host].binding}
        if able and (unable := rail.keys() - able):
            message = "has no libibverbs that sees its devices, though its peers do"
            self._found.append(finding("no-verbs", "fail", message, hosts=unable))
        return {host: p for host, p in rail.items() if p.fabric != "iwarp" and host in able}

    def _without_verbs(self, has_rails: bool) -> list[Finding]:
        rdma, found = self._config.rdma, []
        if (
            has_rails
            and rdma.mode == "require"
            and not any(s.binding for s in self._surveys.values())
        ):
            message = "RDMA is required, but no host can use verbs"
            found.append(finding("no-verbs", "fail", message, hosts=self._surveys))
        if rdma.min_gbps and rdma.mode != "off":
            message = "rdma.min_gbps was not judged, as no link was probed over RDMA"
            found.append(finding("untested", "warn", message, fix="set rdma.mode: require"))
        return found

    async def _investigate(
        self, members: Sequence[Sequence[str]], *, verbs: bool
    ) -> list[planner.RailEvidence]:
        evidence = [
            planner.RailEvidence(i, hosts, self._switches) for i, hosts in enumerate(members)
        ]
        rounds = planner.investigate(
            evidence, full=self._full, min_gbps=self._config.rdma.min_gbps, judge_speed=verbs
        )
        probes = LinkProbes(
            self._hosts, self._surveys, self._rails if verbs else None, self._timeout
        )
        with contextlib.suppress(StopIteration):
            turn = next(rounds)
            while True:
                self._rounds += 1
                doing = "retesting" if turn.retest else "probing"
                where = f"rail {turn.rail}" if verbs else "TCP"
                self._progress(f"round {self._rounds}: {doing} {where}")
                pairs = (probes.both_ways(turn.rail, *pair) for pair in turn.pairs)
                turn = rounds.send([link for two in await asyncio.gather(*pairs) for link in two])
        for rail in evidence:
            devices = (
                {host: p.device for host, p in self._rails[rail.rail].items()} if verbs else {}
            )
            self._found += diagnose.blame(rail, devices)
        return evidence

    def _result(
        self, name: str, found: list[Finding], lined: fleet.Fleet, *, tested: bool
    ) -> HostResult:
        verdict = findings.verdict(found)
        if (survey := self._surveys.get(name)) is None:
            return HostResult(name, verdict)
        used: dict[str, Port] = {port.name: port for port in lined.ports(name)}
        env = nccl.fabric_env(list(used.values())) | nccl.socket_env(self._hosts[name].interface)
        if not lined.rails and (self._config.rdma.mode == "off" or survey.ports):
            env["NCCL_IB_DISABLE"] = "1"  # or some hosts would choose RDMA and the others TCP
        return HostResult(
            name,
            verdict if tested or verdict == "fail" else "untested",
            ports=[used.get(port.name) or replace(port, selected=False) for port in survey.ports],
            env={key: survey.settings.get(key, value) for key, value in env.items()},
            gpus=list(survey.gpus),
            binding=survey.binding,
            rails=list(used),
            nccl=survey.nccl,
        )
