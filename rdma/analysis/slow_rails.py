"""Rails that are slow on every host. That is no host's fault, so it only earns a warning."""

from collections.abc import Iterator, Sequence

from meshctl.rdma.analysis.planner import SLOW_FRACTION, RailEvidence, upper_quartile
from meshctl.rdma.host.findings import Finding, finding


def find(rails: Sequence[RailEvidence]) -> Iterator[Finding]:
    usual = {}
    for rail in rails:
        links = (link for link in rail.links.values() if link.ok and link.src != link.dst)
        if speeds := [link.gbps for link in links if link.gbps]:
            usual[rail.rail] = upper_quartile(speeds)
    best = max(usual.values(), default=0)
    for number, gbps in usual.items():
        if gbps < SLOW_FRACTION * best:
            message = f"rail {number} reaches {gbps:.3g} Gb/s, and the best rail {best:.3g}"
            yield finding("slow-rail", "warn", message)
