"""A check, and one host's devices, in the terminal."""

import statistics
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import hostlist, text
from meshctl.rdma.analysis.results import Link, Report
from meshctl.rdma.host.findings import Finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.survey import Survey
from meshctl.report import terminal

_MAX_FINDINGS = 5
_HOSTS_WIDTH = 40  # characters, for the host list in a finding


def headline(report: Report) -> str:
    sizes = f"{text.count(len(report.hosts), 'host')}, {text.count(len(report.links), 'link')}"
    over = "verbs" if report.transport == "verbs" else "TCP"
    line = f"{report.verdict} over {over}: {sizes} in {text.duration(report.seconds)}"
    if done := report.collective:
        by = f" over {' and '.join(done.transports)}" if done.transports else ""
        line += f"; all_reduce by {done.backend}{by}"
    return line


def rails(report: Report) -> dict[int, list[Link]]:
    found: dict[int, list[Link]] = {}
    for link in report.links:
        found.setdefault(link.rail, []).append(link)
    return found


def summary(report: Report) -> RenderableType:
    """It fits a screen whatever the size: hosts are folded, and similar findings are counted."""
    by_verdict: dict[str, list[str]] = {}
    for host in report.hosts:
        by_verdict.setdefault(host.verdict, []).append(host.name)
    host_rows = [
        (terminal.mark(verdict), hostlist.brief(names)) for verdict, names in by_verdict.items()
    ]
    rail_rows = [
        _rail_row(str(rail) if report.transport == "verbs" else "tcp", links)
        for rail, links in rails(report).items()
    ]
    parts: list[RenderableType] = [
        Text(headline(report), f"bold {terminal.style_of(report.verdict)}"),
        terminal.table(("", ""), host_rows),
    ]
    if report.stages:  # which the first release's reports lack
        rows = [
            (s.name, terminal.mark(s.verdict), terminal.clean(s.summary)) for s in report.stages
        ]
        parts.append(terminal.table(("STAGE", "", ""), rows))
    if rail_rows:
        headings = ("RAIL", "LINKS OK", "Gb/s MIN / MEDIAN / MAX", "ROUND TRIP")
        parts.append(terminal.table(headings, rail_rows))
    return Group(*parts, *findings(report.findings))


def _rail_row(name: str, links: Sequence[Link]) -> tuple[str | None, ...]:
    spread = round_trip = None
    if speeds := [link.gbps for link in links if link.gbps]:
        spread = f"{min(speeds):.3g} / {statistics.median(speeds):.3g} / {max(speeds):.3g}"
    if latencies := [link.latency_us for link in links if link.latency_us]:
        round_trip = f"{statistics.median(latencies):.1f} us"
    links_ok = sum(link.ok for link in links)
    return name, f"{links_ok}/{len(links)}", spread, round_trip


def findings(found: Sequence[Finding], limit: int = _MAX_FINDINGS) -> list[RenderableType]:
    """Each finding with its fix. When there are too many, those of one code share a row."""
    too_many = len(found) > limit
    groups: dict[object, list[Finding]] = {}
    for finding in found:
        key = (finding.severity, finding.code) if too_many else finding
        groups.setdefault(key, []).append(finding)
    rows = [_finding_row(group) for group in list(groups.values())[:limit]]
    shown: list[RenderableType] = [terminal.table(("", ""), rows)] if rows else []
    if too_many:
        shown.append(Text(f"{len(found)} findings in all; --json and --html have each one", "dim"))
    return shown


def _finding_row(group: Sequence[Finding]) -> tuple[Text, Text]:
    """The hosts of the whole group, with its first finding as the example."""
    first = group[0]
    hosts = hostlist.brief((host for finding in group for host in finding.hosts), _HOSTS_WIDTH)
    title = f"{first.code} on {hosts}" if hosts else first.code
    message = first.message
    if len(group) > 1 and first.hosts:
        message = f"on {first.hosts[0]}, for one, {message}"
    body = Text(f"{title}: ", "bold")
    body.append(terminal.clean(message), "not bold")
    body.append(f"\nfix: {first.fix}", "not bold dim")
    return terminal.mark(first.severity), body


def devices(survey: Survey, found: Sequence[Finding], env: dict[str, str]) -> RenderableType:
    ports = [_port_row(port) for port in survey.ports]
    gpus = [
        (gpu.pci, gpu.numa, gpu.nic, gpu.distance, f"{gpu.gpudirect}: {gpu.reason}")
        for gpu in survey.gpus
    ]
    parts: list[RenderableType] = []
    if ports:
        parts.append(
            terminal.table(("PORT", "FABRIC", "STATE", "Gb/s", "MTU", "GID", "PCIe", "USED"), ports)
        )
    if gpus:
        parts.append(terminal.table(("GPU", "NUMA", "NIC", "DISTANCE", "GPUDIRECT"), gpus))
    parts += findings(found, limit=len(found))
    parts += [Text(f"{name}={value}") for name, value in env.items()]
    return Group(*parts)


def _port_row(port: Port) -> tuple[object, ...]:
    why_unused = port.reason.removeprefix(port.name).strip()
    return (
        port.name,
        f"{port.fabric} bond" if port.bond else port.fabric,
        Text(port.state or "-", "green" if port.state == "ACTIVE" else "yellow"),
        f"{port.rate_gbps:g}" if port.rate_gbps else None,
        port.mtu,
        port.gid_index,
        f"x{port.pcie_width}" if port.pcie_width else None,
        Text("yes", "green") if port.selected else f"no: {why_unused}",
    )
