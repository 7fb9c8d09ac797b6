"""The fabric stage of a check: survey, probe what the planner asks for, and report."""

import logging
from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from meshctl.check import nccl_settings, socket_interfaces
from meshctl.check.link_probes import LinkProbes
from meshctl.check.stage import Subjects
from meshctl.errors import ConfigError, MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.analysis import crossings, diagnose, fleet, planner, slow_rails
from meshctl.rdma.analysis.results import HostResult, Report
from meshctl.rdma.host import findings, nccl
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing import prober
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost

log = logging.getLogger(__name__)

T = TypeVar("T")


async def check(subjects: Subjects, switches: Mapping[str, str], *, full: bool) -> Report:
    """The report of this stage alone."""
    try:
        return await _Check(subjects, switches, full).report()
    finally:
        await subjects.turnstile.map(_dismiss_prober, subjects.hosts)


async def _dismiss_prober(host: RemoteHost) -> None:
    with tolerate(log, f"dismiss the prober of {host.name}", MeshError):
        await host.call(protocol.DismissProber(), host.timeout)


class _Check:
    def __init__(self, subjects: Subjects, switches: Mapping[str, str], full: bool) -> None:
        self._hosts = {host.name: host for host in subjects.hosts}
        self._subjects, self._config, self._switches = subjects, subjects.plan.config, switches
        self._full, self._progress, self._timeout = full, subjects.progress, subjects.timeout
        self._surveys: dict[str, Survey] = {}
        self._rails: list[fleet.Rail] = []
        self._found: list[Finding] = []
        self._crossed = crossings.Crossed()
        self._interfaces: dict[str, str] = {}  # for NCCL, where it is not the agent's
        self._rounds = 0

    async def report(self) -> Report:
        rdma = self._config.rdma
        self._progress("surveying the hosts")
        surveys = await self._subjects.turnstile.map(self._survey, self._hosts.values())
        self._surveys = {name: s for name, s in zip(self._hosts, surveys, strict=True) if s}
        lined_up = fleet.assign_rails(self._surveys, rdma.mode, named=bool(rdma.devices))
        self._found += lined_up.findings
        self._rails = [self._probeable(rail) for rail in lined_up.rails]

        evidence = await self._investigate([list(rail) for rail in self._rails], verbs=True)
        over_verbs = any(link.code != "untested" for e in evidence for link in e.links.values())
        proven = {link.src for e in evidence for link in e.links.values() if link.ok}
        if not over_verbs:
            evidence = await self._investigate([list(self._surveys)], verbs=False)
            self._found += self._without_verbs(bool(lined_up.rails))
        installed = {}
        if lined_up.rails or rdma.mode == "off":
            installed = await nccl_settings.look(
                self._hosts, self._working(), self._subjects.interpreter, 2 * self._timeout
            )
        lone = self._subjects.plan.hosts == 1
        networks = nccl_settings.Networks(self._config, self._surveys, lined_up, installed, lone)
        self._found += networks.findings()
        await self._choose_interfaces()

        found = findings.merged(self._found)
        blamed: dict[str, list[Finding]] = {name: [] for name in self._hosts}
        for item in found:
            for host in item.hosts:
                blamed[host].append(item)
        return Report(
            verdict=findings.verdict(found),
            transport="verbs" if over_verbs else "tcp",
            findings=found,
            hosts=[
                self._result(name, own, networks, tested=name in proven or not lined_up.rails)
                for name, own in blamed.items()
            ],
            links=[link for rail in evidence for link in rail.links.values()],
            crossings=self._crossed.probes,
            rounds=self._rounds,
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
        probes = LinkProbes(self._subjects, self._surveys, self._rails if verbs else None)
        await self._drive(rounds, probes, verbs=verbs)
        for rail in evidence:
            devices = (
                {host: p.device for host, p in self._rails[rail.rail].items()} if verbs else {}
            )
            self._found += diagnose.blame(rail, devices)
        if verbs:
            await self._compare_rails(evidence, probes)
        return evidence

    async def _drive(self, rounds: planner.Probing[T], probes: LinkProbes, *, verbs: bool) -> T:
        try:
            turn = next(rounds)
            while True:
                self._rounds += 1
                doing = "retesting" if turn.retest else "probing"
                where = f"rail {turn.rail}" if verbs else "TCP"
                if turn.across is not None:
                    where += f" to rail {turn.across}"
                self._progress(f"round {self._rounds}: {doing} {where}")
                turn = rounds.send(await probes.run(turn))
        except StopIteration as end:
            concluded: T = end.value
            return concluded

    async def _compare_rails(
        self, evidence: Sequence[planner.RailEvidence], probes: LinkProbes
    ) -> None:
        reported = set(probes.silent)
        if not self._config.rdma.min_gbps:
            slow = slow_rails.investigate(evidence, self._rails)
            self._found += await self._drive(slow, probes, verbs=True)

        # The setting is "0" where NCCL is already kept from crossing rails: by the user, or by us.
        own = [s.settings.get(crossings.SETTING) for s in self._surveys.values()]
        given = [host.settings.env.get(crossings.SETTING) for host in self._hosts.values()]
        uses_nccl = any(host.gpus for host in self._hosts.values())
        if self._full or (uses_nccl and "0" not in (*own, *given)):
            failed = self._surveys.keys() - self._working().keys()
            users_value = next(filter(None, own), None)
            across = crossings.investigate(evidence, self._rails, failed, users_value)
            self._crossed = await self._drive(across, probes, verbs=True)
            self._found += self._crossed.findings
        self._crossed.avoid |= "0" in given  # hosts that join a run must do as the others do

        for host in probes.silent.keys() - reported:
            detail = probes.silent[host].detail
            self._found.append(finding("host-timeout", "fail", detail, hosts=[host]))

    def _working(self) -> dict[str, Survey]:
        """The hosts that have not failed by themselves so far."""
        failures = (f for f in self._found if f.severity == "fail" and not f.between)
        failed = {host for failure in failures for host in failure.hosts}
        return {name: survey for name, survey in self._surveys.items() if name not in failed}

    async def _choose_interfaces(self) -> None:
        for name, survey in self._surveys.items():
            clashes = nccl.audit_sockets(survey.settings, self._hosts[name].interface)
            self._found += [replace(clash, hosts=(name,)) for clash in clashes]
        if not any("NCCL_SOCKET_IFNAME" in s.settings for s in self._surveys.values()):
            hosts = [self._hosts[name] for name in self._working()]
            self._interfaces, found = await socket_interfaces.choose(
                hosts, self._timeout, self._subjects.turnstile
            )
            self._found += found

    def _result(
        self, name: str, found: list[Finding], networks: nccl_settings.Networks, *, tested: bool
    ) -> HostResult:
        verdict = findings.verdict(found)
        if (survey := self._surveys.get(name)) is None:
            return HostResult(name, verdict)
        used: dict[str, Port] = {port.name: port for port in networks.fleet.ports(name)}
        env = networks.env(name)
        env |= nccl.socket_env(self._hosts[name].interface, self._interfaces.get(name))
        if self._crossed.avoid:
            env[crossings.SETTING] = "0"
        return HostResult(
            name,
            verdict if tested or verdict == "fail" else "untested",
            ports=[used.get(port.name) or replace(port, selected=False) for port in survey.ports],
            env={key: survey.settings.get(key, value) for key, value in env.items()},
            gpus=list(survey.gpus),
            binding=survey.binding,
            rails=list(used),
            nccl=networks.version(name),
        )
