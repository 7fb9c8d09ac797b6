"""Rails that are slow on every host. That is no host's fault, so it only earns a warning."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from meshctl.rdma.analysis import speeds
from meshctl.rdma.analysis.fleet import Rail
from meshctl.rdma.analysis.planner import Probing, RailEvidence, Round
from meshctl.rdma.analysis.schedule import Pair
from meshctl.rdma.analysis.speeds import SLOW_FRACTION
from meshctl.rdma.host.findings import Finding, finding

QUIET_TRIES = 3  # a rail must be slow in all of them
# Of the port's rate. Not a half, which is all that one queue pair gets from a bond of two ports.
_RATE_FRACTION = 1 / 3


@dataclass
class _Measured:
    number: int
    ports: Rail
    pairs: list[Pair]  # that passed, fastest first
    usual_gbps: float
    kind: tuple[object, ...]  # rails of one kind should be equally fast
    rate_gbps: float | None  # None for a software device, whose rate is only a label
    quiet_gbps: list[float] = field(default_factory=list)

    def shortfall(self, gbps: float, like_rail_gbps: float) -> str | None:
        if gbps < SLOW_FRACTION * like_rail_gbps:
            return f"a like rail reaches {like_rail_gbps:.3g}"
        if self.rate_gbps and gbps < _RATE_FRACTION * self.rate_gbps:
            return f"its ports run at {self.rate_gbps:g}"
        return None


def investigate(evidence: Sequence[RailEvidence], rails: Sequence[Rail]) -> Probing[list[Finding]]:
    """Retest the rails that seemed slow, one pair at a time, and report those that still are."""
    kinds: dict[tuple[object, ...], list[_Measured]] = {}
    for shown, ports in zip(evidence, rails, strict=True):
        if rail := _summarise(shown, ports):
            kinds.setdefault(rail.kind, []).append(rail)
    found = []
    for alike in kinds.values():
        found += yield from _among(alike)
    return found


def _summarise(evidence: RailEvidence, ports: Rail) -> _Measured | None:
    pairs = evidence.fastest_pairs()
    links = speeds.measured(evidence.links[ends] for a, b in pairs for ends in ((a, b), (b, a)))
    if not links:
        return None
    port = ports[links[0].src]
    is_hardware = port.pci and port.firmware  # some kernels give rxe its interface's PCI address
    rate = port.rate_gbps if is_hardware else None
    kind = (port.fabric, port.rate_gbps, max(link.mtu or 0 for link in links))
    return _Measured(evidence.rail, ports, pairs, speeds.usual_gbps(links), kind, rate)


def _among(alike: Sequence[_Measured]) -> Probing[list[Finding]]:
    best = max(alike, key=lambda rail: rail.usual_gbps)
    suspects = [rail for rail in alike if rail.shortfall(rail.usual_gbps, best.usual_gbps)]

    def shortfall(rail: _Measured) -> str | None:
        """Its best try against the best rail's worst, since noise only ever takes away."""
        if not rail.quiet_gbps:
            return None
        return rail.shortfall(max(rail.quiet_gbps), min(best.quiet_gbps, default=0))

    for attempt in range(QUIET_TRIES):
        if not suspects:
            break
        for rail in [best, *(rail for rail in suspects if rail is not best)]:
            pair = rail.pairs[attempt * len(rail.pairs) // QUIET_TRIES]
            links = yield Round(rail.number, [pair], retest=True)
            rail.quiet_gbps += [link.gbps for link in links if link.gbps]
        suspects = list(filter(shortfall, suspects))

    found = []
    for rail in suspects:
        message = f"rail {rail.number} reaches {max(rail.quiet_gbps):.3g} Gb/s at best"
        message += f", where {shortfall(rail)}"
        if len(rail.pairs) == 1:
            if slow_port := (yield from _slower_port(rail, best)):
                found.append(slow_port)
                continue
            message += "; with only two hosts on it, that may be one cable"
        device = rail.ports[rail.pairs[0][0]].device
        found.append(finding("slow-rail", "warn", message, device=device))
    return found


def _slower_port(rail: _Measured, best: _Measured) -> Probing[Finding | None]:
    """Between two hosts, one slow port looks like a slow rail. So measure each port apart."""
    a, b = rail.pairs[0]
    ways = []
    if rail is not best and {a, b} <= best.ports.keys():
        across = [
            Round(rail.number, [pair], retest=True, across=best.number) for pair in ((a, b), (b, a))
        ]
        ways.append((f"with rail {best.number}", across))
    if rail.rate_gbps:  # a software device's loopback measures only the CPU
        ways.append(("in loopback", [Round(rail.number, [(h, h)], retest=True) for h in (a, b)]))
    for way, rounds in ways:
        gbps: dict[str, list[float]] = {a: [], b: []}
        for _ in range(QUIET_TRIES):
            for host, turn in zip(gbps, rounds, strict=True):
                gbps[host] += [link.gbps for link in (yield turn) if link.gbps]
            if not all(gbps.values()):
                break  # the rails do not meet
            slow, fast = sorted(gbps, key=lambda host: max(gbps[host]))
            if max(gbps[slow]) >= SLOW_FRACTION * min(gbps[fast]):
                return None
        else:
            device = rail.ports[slow].device
            message = f"{device} reaches {max(gbps[slow]):.3g} Gb/s {way}"
            message += f", where that of {fast} reaches {min(gbps[fast]):.3g}"
            return finding("slow-link", "fail", message, hosts=[slow], device=device)
    return None
