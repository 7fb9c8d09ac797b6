"""A check as an HTML page: the findings, and a host-by-host heat map for each rail."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from meshctl import hostlist, text
from meshctl.rdma.analysis.results import Link, Report
from meshctl.report import fabric, page

_MAX_CELLS = 64  # along one side; beyond that, a cell shows the worst link of several hosts
_MAX_LABELS = 16  # along one side
_LABEL_CHARACTERS = 11  # a longer name keeps its end, which is where names differ

# Lengths, in the units of the SVG's viewBox.
_SIDE = 256  # of the square grid
_MARGIN = 74  # above the grid and to its left, for the labels
_LABEL_GAP = 4  # between a label and the grid
_BASELINE_SHIFT = 4  # from the middle of a label to its baseline
_CELL_FILL = 0.94  # the share of a cell's side that is painted; the rest shows as grid lines

_AMBER, _RED = "#e0a93b", "#d1322d"
_SLOWEST_LIGHTNESS, _FASTEST_LIGHTNESS = 88, 36  # of the blue, in percent


@dataclass(frozen=True)
class _Cell:
    x: float
    y: float
    colour: str
    tooltip: str


@dataclass(frozen=True)
class _Label:
    name: str
    position: int  # y for the host's row, and x for its column


@dataclass(frozen=True)
class _HeatMap:
    title: str
    links: int
    links_ok: int
    hosts_per_cell: int
    cell_side: float
    cells: list[_Cell]
    labels: list[_Label]


@dataclass(frozen=True)
class _HostGroup:
    verdict: str
    count: int
    hosts: str
    settings: str


def render(report: Report) -> str:
    names = sorted((host.name for host in report.hosts), key=text.natural)
    top_gbps = max((link.gbps or 0 for link in report.links), default=0)
    heat_maps = []
    for rail, links in fabric.rails(report).items():
        title = f"Rail {rail}" if report.transport == "verbs" else "TCP"
        heat_maps.append(_heat_map(title, names, links, top_gbps))
    return page.render(
        "fabric.html",
        report=report,
        headline=fabric.headline(report),
        findings=[(finding, hostlist.fold(finding.hosts)) for finding in report.findings],
        top_gbps=top_gbps,
        heat_maps=heat_maps,
        side=_SIDE,
        margin=_MARGIN,
        label_edge=_MARGIN - _LABEL_GAP,
        host_groups=_host_groups(report),
    )


def _host_groups(report: Report) -> list[_HostGroup]:
    """Hosts with the same verdict and the same settings share a row."""
    alike: dict[tuple[str, str], list[str]] = {}
    for host in report.hosts:
        settings = " ".join(f"{name}={value}" for name, value in host.env.items())
        alike.setdefault((host.verdict, settings), []).append(host.name)
    return [
        _HostGroup(verdict, len(names), hostlist.fold(names), settings)
        for (verdict, settings), names in alike.items()
    ]


def _heat_map(title: str, names: Sequence[str], links: Sequence[Link], top_gbps: float) -> _HeatMap:
    hosts_per_cell = math.ceil(len(names) / _MAX_CELLS)
    cells_per_side = math.ceil(len(names) / hosts_per_cell)
    pitch = _SIDE / cells_per_side
    index_of = {name: i // hosts_per_cell for i, name in enumerate(names)}

    worst: dict[tuple[int, int], Link] = {}
    for link in sorted(links, key=_badness):  # a worse link overwrites a better one
        worst[index_of[link.src], index_of[link.dst]] = link
    cells = [
        _Cell(
            x=round(_MARGIN + column * pitch, 1),
            y=round(_MARGIN + row * pitch, 1),
            colour=_colour(link, top_gbps),
            tooltip=_tooltip(link),
        )
        for (row, column), link in worst.items()
    ]

    labels = []
    cells_per_label = math.ceil(cells_per_side / _MAX_LABELS)
    for index in range(0, cells_per_side, cells_per_label):
        first_host = names[index * hosts_per_cell]
        middle = _MARGIN + (index + 0.5) * pitch
        labels.append(_Label(first_host[-_LABEL_CHARACTERS:], round(middle + _BASELINE_SHIFT)))

    return _HeatMap(
        title=title,
        links=len(links),
        links_ok=sum(link.ok for link in links),
        hosts_per_cell=hosts_per_cell,
        cell_side=round(pitch * _CELL_FILL, 1),
        cells=cells,
        labels=labels,
    )


def _badness(link: Link) -> tuple[bool, bool, float]:
    """A sort key: clean links, then those with errors, then failed ones, each from fast to slow."""
    return not link.ok, bool(link.code), -(link.gbps or 0)


def _tooltip(link: Link) -> str:
    speed = f"{link.gbps:.3g} Gb/s " if link.gbps else ""
    return f"{link.src} to {link.dst}: {speed}{link.detail or 'ok'}"


def _colour(link: Link, top_gbps: float) -> str:
    if link.code:
        return _AMBER if link.ok else _RED
    share_of_top = link.gbps / top_gbps if link.gbps else 1  # an unmeasured link is not slow
    lightness = _SLOWEST_LIGHTNESS - (_SLOWEST_LIGHTNESS - _FASTEST_LIGHTNESS) * share_of_top
    return f"hsl(212 65% {lightness:.0f}%)"
