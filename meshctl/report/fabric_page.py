"""A check as an HTML page: the findings, and a host-by-host heat map for each rail."""

import math
from collections.abc import Sequence

from meshctl import hostlist, text
from meshctl.rdma.analysis.results import Link, Report
from meshctl.report import fabric, page
from meshctl.report.page import Markup, tag

_MAX_CELLS = 64  # along one side; beyond that, a cell shows the worst link of several hosts
_SIDE, _MARGIN = 256, 74
_HEADINGS = ("Severity", "Code", "Hosts", "Finding", "Fix")


def render(report: Report) -> str:
    names = sorted((host.name for host in report.hosts), key=text.natural)
    top = max((link.gbps or 0 for link in report.links), default=0)
    label = "Rail {}" if report.transport == "verbs" else "TCP"
    findings = [
        (page.verdict(f.severity), f.code, hostlist.fold(f.hosts) or None, f.message, f.fix)
        for f in report.findings
    ]
    alike: dict[tuple[str, str], list[str]] = {}
    for host in report.hosts:
        env = " ".join(f"{name}={value}" for name, value in host.env.items())
        alike.setdefault((host.verdict, env), []).append(host.name)
    return page.document(
        "Fabric check",
        tag("h1", "Fabric check: ", page.verdict(report.verdict)),
        tag("p", fabric.headline(report)),
        tag("h2", "Findings"),
        tag("div", page.table(_HEADINGS, findings), class_="findings") if findings else "None.",
        tag("h2", "Links"),
        tag(
            "p",
            f"Rows send and columns receive. Deeper blue is faster, up to {top:.3g} Gb/s. "
            "Red failed, amber passed with errors, and grey was not probed. "
            "Point at a cell for its figures.",
        ),
        *(
            _heat_map(label.format(rail), names, links, top)
            for rail, links in fabric.rails(report).items()
        ),
        tag("h2", "Hosts"),
        page.table(
            ("Verdict", "Count", "Hosts", "Settings for workers"),
            (
                (page.verdict(v), len(hosts), hostlist.fold(hosts), env)
                for (v, env), hosts in alike.items()
            ),
        ),
    )


def _heat_map(title: str, names: Sequence[str], links: Sequence[Link], top: float) -> Markup:
    per_cell = math.ceil(len(names) / _MAX_CELLS)
    cells = math.ceil(len(names) / per_cell)
    size = _SIDE / cells
    place = {name: i // per_cell for i, name in enumerate(names)}
    worst_last = sorted(links, key=lambda link: (not link.ok, bool(link.code), -(link.gbps or 0)))
    shapes = [tag("rect", x=_MARGIN, y=_MARGIN, width=_SIDE, height=_SIDE, class_="well")]
    for (row, column), link in {(place[k.src], place[k.dst]): k for k in worst_last}.items():
        figures = f"{link.gbps:.3g} Gb/s " if link.gbps else ""
        tip = tag("title", f"{link.src} to {link.dst}: {figures}{link.detail or 'ok'}")
        x, y, side = (
            f"{n:.1f}" for n in (_MARGIN + column * size, _MARGIN + row * size, size * 0.94)
        )
        shapes.append(tag("rect", tip, x=x, y=y, width=side, height=side, fill=_colour(link, top)))
    for cell in range(0, cells, math.ceil(cells / 16)):
        name, at = names[cell * per_cell][-11:], round(_MARGIN + (cell + 0.5) * size + 4)
        shapes.append(tag("text", name, x=_MARGIN - 4, y=at, text_anchor="end"))
        shapes.append(tag("text", name, transform=f"translate({at} {_MARGIN - 4}) rotate(-90)"))
    box = f"0 0 {_SIDE + _MARGIN} {_SIDE + _MARGIN}"
    note = f", each cell the worst of {per_cell} hosts" if per_cell > 1 else ""
    caption = tag("figcaption", f"{title}: {sum(k.ok for k in links)} of {len(links)} ok{note}")
    return tag("figure", caption, tag("svg", *shapes, viewBox=box, role="img", aria_label=title))


def _colour(link: Link, top: float) -> str:
    if link.code:
        return "#e0a93b" if link.ok else "#d1322d"
    return f"hsl(212 65% {88 - 52 * (link.gbps / top if link.gbps else 1):.0f}%)"
