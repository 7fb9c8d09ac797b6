"""From a rail's evidence to findings: the host, the pair or the switch that is to blame."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from meshctl import text
from meshctl.rdma.analysis.planner import RailEvidence
from meshctl.rdma.analysis.results import Link
from meshctl.rdma.analysis.schedule import Pair
from meshctl.rdma.host.findings import Finding, Severity, finding

# Lost acknowledgements move no counter, so many of a lossy port's probes look merely slow. It is
# called lossy if it has this many probes with errors for each slow one.
_ERRORS_PER_SLOW_PROBE = 1 / 4
_FAILED_FRACTION = 1 / 2  # of the probes with one symptom; fewer than that make only a warning
_FLAKY_PAIRS = 2  # a host in this many broken pairs is blamed instead of the pairs

_SYMPTOMS = {
    "unreachable": "cannot exchange traffic with",
    "mtu-black-hole": "passes small packets but loses full ones to and from",
    "slow-link": "is slow with",
    "link-errors": "loses or damages packets with",
    "corrupt-data": "delivered wrong bytes with",
}


def blame(rail: RailEvidence, devices: Mapping[str, str]) -> list[Finding]:
    """`devices` names each host's device on this rail. It is empty for TCP."""
    return list(_Diagnosis(rail, devices).findings())


def _typical(links: Sequence[Link]) -> tuple[Link, Severity]:
    """The latest link with the commonest symptom. Only one that stopped traffic is a failure."""
    counts = Counter(link.code for link in links)
    code = counts.most_common(1)[0][0]
    if code == "slow-link" and counts["link-errors"] >= _ERRORS_PER_SLOW_PROBE * counts[code]:
        code = "link-errors"
    alike = [link for link in links if link.code == code]
    failed = [link for link in alike if not link.ok]
    if len(failed) >= _FAILED_FRACTION * len(alike):
        return failed[-1], "fail"
    return alike[-1], "warn"


class _Diagnosis:
    def __init__(self, rail: RailEvidence, devices: Mapping[str, str]) -> None:
        self._rail, self._devices = rail, devices
        self._fabric, outside = rail.groups()
        self._outside = [host for group in outside for host in group]
        self._broken: dict[str, list[Pair]] = defaultdict(list)
        for edge in rail.broken():
            for host in set(edge):
                self._broken[host].append(edge)

    def findings(self) -> Iterator[Finding]:
        for host, link in self._rail.withdrawn.items():
            assert link.code
            severity: Severity = "warn" if link.code == "untested" else "fail"
            device = None if link.code == "host-timeout" else self._devices.get(host)
            message = f"{device}: {link.detail}" if device else link.detail
            yield finding(link.code, severity, message, hosts=[host], device=device)
        if self._fabric:
            yield from self._outsiders()
            yield from self._paths()
            yield from self._glitches()
        elif suspects := [host for host in self._outside if host in self._broken]:
            yield self._nobody_passed(suspects)

    def _evidence(self, hosts: Iterable[str]) -> list[Link]:
        edges = {edge: None for host in hosts for edge in self._broken[host]}
        outside = set(self._outside)
        # A failure against another suspect might be that suspect's doing.
        telling = [edge for edge in edges if not outside.issuperset(edge)] or list(edges)
        return [link for edge in telling for link in self._rail.failures[edge]]

    def _describe(self, subject: str, link: Link, others: str) -> str:
        symptom = _SYMPTOMS.get(link.code or "", "fails with")
        message = f"{subject} {symptom} {others}"
        return f"{message}: {link.detail}" if link.detail else message

    def _host(self, host: str) -> Finding:
        links = self._evidence([host])
        if not links:
            message = "was not probed against any working host"
            return finding("untested", "warn", message, hosts=[host], fix="run the check again")
        link, severity = _typical(links)
        partners = {link.dst if link.src == host else link.src for link in links}
        device = self._devices.get(host)
        others = text.count(len(partners), "working host")
        message = self._describe(device or "its TCP address", link, others)
        return finding(link.code or "", severity, message, hosts=[host], device=device)

    def _outsiders(self) -> Iterator[Finding]:
        switches = self._rail.switches
        sizes = Counter(switches.get(host) for host in self._rail.present)
        under: dict[str | None, list[str]] = defaultdict(list)
        for host in self._outside:
            under[switches.get(host)].append(host)
        for switch, hosts in under.items():
            whole_switch = switch and len(hosts) > 1 and len(hosts) == sizes[switch]
            links = self._evidence(hosts) if whole_switch else []
            if links:
                link, severity = _typical(links)
                subject = f"every host under switch {switch}"
                yield finding(
                    link.code or "",
                    severity,
                    self._describe(subject, link, f"the rest of rail {self._rail.rail}"),
                    hosts=hosts,
                    device=self._devices.get(hosts[0]),
                    fix=f"check switch {switch} and its uplinks",
                )
            else:
                yield from map(self._host, hosts)

    def _paths(self) -> Iterator[Finding]:
        """Pairs that fail although both ends pass with others."""
        fabric = set(self._fabric)
        edges = [edge for edge in self._rail.broken() if fabric.issuperset(edge)]
        # A host that most of these have in common is flaky, and its partners are not.
        while edges:
            host, times = Counter(host for edge in edges for host in edge).most_common(1)[0]
            if times < _FLAKY_PAIRS:
                break
            yield self._host(host)
            edges = [edge for edge in edges if host not in edge]
        yield from map(self._between, edges)

    def _between(self, edge: Pair) -> Finding:
        link, severity = _typical(self._rail.failures[edge])
        device = self._devices.get(link.src)
        subject = f"{link.src} {device}" if device else link.src
        message = self._describe(subject, link, link.dst)
        return finding(link.code or "", severity, message, hosts=edge, device=device, between=True)

    def _glitches(self) -> Iterator[Finding]:
        for edge in self._rail.clean & self._rail.failures.keys():
            link = self._rail.failures[edge][0]
            if link.code == "corrupt-data":  # a fault even if a retest passed
                yield self._between(edge)
            elif link.code != "slow-link":
                message = f"{link.src} to {link.dst} passed only when retested: {link.detail}"
                yield finding("link-errors", "info", message, device=self._devices.get(link.src))

    def _nobody_passed(self, hosts: Sequence[str]) -> Finding:
        if len(hosts) == 2:
            return self._between(self._broken[hosts[0]][0])
        link, severity = _typical(self._evidence(hosts))
        device = self._devices.get(hosts[0])
        if len(hosts) > 1:
            message = self._describe(f"every host on rail {self._rail.rail}", link, "its partners")
        else:
            message = self._describe(device or "TCP", link, "itself")
        return finding(link.code or "", severity, message, hosts=hosts, device=device)
