"""A check, and one host's devices, in the terminal."""

import statistics
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.rdma.analysis.results import Link, Report
from meshctl.rdma.host.findings import Finding
from meshctl.rdma.host.survey import Survey
from meshctl.report import terminal

_MAX_FINDINGS = 5


def headline(report: Report) -> str:
    sizes = f"{text.count(len(report.hosts), 'host')}, {text.count(len(report.links), 'link')}"
    over = "verbs" if report.transport == "verbs" else "TCP"
    return f"{report.verdict} over {over}: {sizes} in {text.duration(report.seconds)}"


def rails(report: Report) -> dict[int, list[Link]]:
    found: dict[int, list[Link]] = {}
    for link in report.links:
        found.setdefault(link.rail, []).append(link)
    return found


def summary(report: Report) -> RenderableType:
    """It fits a screen whatever the size: hosts are folded, and like findings counted."""
    verdicts: dict[str, list[str]] = {}
    for host in report.hosts:
        verdicts.setdefault(host.verdict, []).append(host.name)
    rows = []
    for rail, links in rails(report).items():
        speeds = sorted(link.gbps for link in links if link.gbps)
        delays = [link.latency_us for link in links if link.latency_us]
        spread = (speeds[0], statistics.median(speeds), speeds[-1]) if speeds else ()
        rows.append(
            (
                rail if report.transport == "verbs" else "tcp",
                f"{sum(link.ok for link in links)}/{len(links)}",
                " / ".join(f"{speed:.3g}" for speed in spread) or None,
                f"{statistics.median(delays):.1f} us" if delays else None,
            )
        )
    headings = ("RAIL", "LINKS OK", "Gb/s MIN / MEDIAN / MAX", "ROUND TRIP")
    return Group(
        Text(headline(report), f"bold {terminal.style_of(report.verdict)}"),
        terminal.table(
            ("", ""), ((terminal.mark(v), terminal.hosts(n)) for v, n in verdicts.items())
        ),
        *([terminal.table(headings, rows)] if rows else []),
        *findings(report.findings),
    )


def findings(found: Sequence[Finding], limit: int = _MAX_FINDINGS) -> list[RenderableType]:
    """Each finding with its fix. When there are too many, those of one code share a row."""
    groups: dict[object, list[Finding]] = {}
    for item in found:
        groups.setdefault((item.severity, item.code) if len(found) > limit else item, []).append(
            item
        )
    rows = []
    for first, *rest in list(groups.values())[:limit]:
        hosts = terminal.hosts((host for item in (first, *rest) for host in item.hosts), 40)
        example = f"on {first.hosts[0]}, for one, " if rest and first.hosts else ""
        body = Text(f"{first.code}{f' on {hosts}' if hosts else ''}: ", "bold")
        body.append(terminal.clean(example + first.message), "not bold")
        body.append(f"\nfix: {first.fix}", "not bold dim")
        rows.append((terminal.mark(first.severity), body))
    shown: list[RenderableType] = [terminal.table(("", ""), rows)] if rows else []
    if len(found) > limit:
        shown.append(Text(f"{len(found)} findings in all; --json and --html have each one", "dim"))
    return shown


def devices(survey: Survey, found: Sequence[Finding], env: dict[str, str]) -> RenderableType:
    ports = [
        (
            port.name,
            port.fabric + " bond" * port.bond,
            Text(port.state or "-", "green" if port.state == "ACTIVE" else "yellow"),
            f"{port.rate_gbps:g}" if port.rate_gbps else None,
            port.mtu,
            port.gid_index,
            f"x{port.pcie_width}" if port.pcie_width else None,
            Text("yes", "green")
            if port.selected
            else f"no: {port.reason.removeprefix(port.name).strip()}",
        )
        for port in survey.ports
    ]
    gpus = [(g.pci, g.numa, g.nic, g.distance, f"{g.gpudirect}: {g.reason}") for g in survey.gpus]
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
