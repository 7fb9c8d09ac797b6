"""Grouping the hosts' ports into rails, and finding the hosts that differ from the rest.

A rail is one port of each host, on one network. No file says what a host should have: what most
hosts have is taken to be right.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Literal, TypeVar

from msgspec import Struct
from msgspec.structs import replace

from meshctl import text
from meshctl.rdma.host import selection
from meshctl.rdma.host.findings import Finding, finding
from meshctl.rdma.host.inventory import Port
from meshctl.rdma.host.survey import Survey

Mode = Literal["auto", "require", "off"]
Rail = dict[str, Port]  # by host
T = TypeVar("T", bound=Hashable)

_QUORUM = 1 / 2  # of the hosts must have RDMA for `auto` to use it, or share a rail for it to count


class Fleet(Struct, frozen=True):
    rails: list[Rail]  # none if the fleet is to use TCP
    findings: list[Finding]

    def ports(self, host: str) -> list[Port]:
        return [rail[host] for rail in self.rails if host in rail]


def assign_rails(surveys: Mapping[str, Survey], mode: Mode, *, named: bool = False) -> Fleet:
    """`named` says that the user listed the devices, so every one of them is counted on."""
    equipped = {host: survey.selected for host, survey in surveys.items() if survey.selected}
    use_rdma = equipped and (mode == "require" or len(equipped) >= _QUORUM * len(surveys))
    rails = _rails(equipped) if use_rdma else []
    found = list(_fewer_gpus(surveys))
    for host, survey in surveys.items():
        own = [f if named else _unless_unused(f, survey) for f in survey.findings]
        if rails:
            gaps = [_gap(survey, host, rail, rails) for rail in rails if host not in rail]
            told = {(gap.code, gap.device) for gap in gaps}
            own = [*gaps, *(f for f in own if (f.code, f.device) not in told)]
            own += _extras(survey, host, rails)
        elif mode == "require" and not any(f.severity == "fail" for f in own):
            own.append(finding("no-device", "fail", "RDMA is required, but no port is usable"))
        found += [replace(f, hosts=(host,)) for f in own]
    if not rails and mode == "auto":
        found.append(_fallback(len(equipped), surveys))
    for rail in rails:
        found += _align_gids(rail, surveys)
        found += _outliers(rail)
    return Fleet(rails, found)


def _most_common(values: Iterable[T]) -> T:
    """The commonest value. A tie goes to the greatest, as faults take away and never add."""
    counts = Counter(values)
    most = max(counts.values())
    return max(value for value, n in counts.items() if n == most)  # type: ignore[type-var]


def _rails(equipped: Mapping[str, Sequence[Port]]) -> list[Rail]:
    width = _most_common(len(ports) for ports in equipped.values())
    keys: tuple[Callable[[Port], str | None], ...] = (
        lambda port: port.subnet,
        lambda port: port.pci and f"{port.pci}/{port.port}",
    )
    for key in keys:
        rails: dict[str | None, Rail] = {}
        for host, ports in equipped.items():
            for port in ports:
                rails.setdefault(key(port), {}).setdefault(host, port)
        # Routed fabrics give each leaf subnets of its own. Those do not name rails.
        shared = [k for k, rail in rails.items() if k and len(rail) >= _QUORUM * len(equipped)]
        whole = [h for h in equipped if all(h in rails[k] for k in shared)]
        if len(shared) == width and whole:
            # A host with all its ports but other keys is wired its own way, not broken.
            assigned = [rails[k] for k in sorted(shared, key=text.natural)]
            for host, ports in equipped.items():
                spare = [p for p in ports if not any(rail.get(host) is p for rail in assigned)]
                missing = [rail for rail in assigned if host not in rail]
                for rail, port in zip(missing, spare, strict=False):
                    rail[host] = port
            return assigned
    return _rails_by_order(equipped, width)


def _rails_by_order(equipped: Mapping[str, Sequence[Port]], width: int) -> list[Rail]:
    rails: list[Rail] = [{} for _ in range(width)]
    model = next(ports for ports in equipped.values() if len(ports) == width)
    places = {port.name: place for place, port in enumerate(model)}
    for host, ports in equipped.items():
        # With a port too few or too many, order says nothing, and names are the only hint.
        familiar = sum(port.name in places for port in ports)
        by_name = len(ports) != width and familiar >= min(len(ports), width)
        for place, port in enumerate(ports):
            at = places.get(port.name) if by_name else place
            if at is not None and at < width:
                rails[at][host] = port
    return rails


def _unless_unused(found: Finding, survey: Survey) -> Finding:
    """A broken port that no rail counts on only earns a warning, if the host has others."""
    in_use = {port.device for port in survey.selected}
    if in_use and found.device is not None and found.device not in in_use:
        return replace(found, severity="warn")
    return found


def _gap(survey: Survey, host: str, rail: Rail, rails: Sequence[Rail]) -> Finding:
    """Why `host` has no port on a rail that its peers have."""
    peer = next(iter(rail.values()))
    idle = [port for port in survey.ports if not port.selected and port.fabric == peer.fabric]
    same = [p for p in idle if (p.pci, p.port) == (peer.pci, peer.port) and p.pci]
    same = same or [port for port in idle if port.name == peer.name]
    missing = [other for other in rails if host not in other]
    if not same and len(idle) == len(missing):  # one idle port for each gap, so match them in order
        same = [idle[missing.index(rail)]]
    if not same:
        counts = f"{len(survey.selected)} of {len(rails)}"
        message = f"has no port where its peers have {peer.name} ({counts} ports are usable)"
        return finding("no-device", "fail", message, device=peer.device)
    port = same[0]
    message = f"{port.name} {port.reason}"
    return selection.fault(port) or finding("slow-link", "fail", message, device=port.device)


def _extras(survey: Survey, host: str, rails: Sequence[Rail]) -> Iterator[Finding]:
    used = {rail[host].name for rail in rails if host in rail}
    for port in survey.selected:
        if port.name not in used:
            message = f"{port.name} has no counterpart on most hosts, so it is not used"
            yield finding("extra-port", "warn", message, device=port.device)


def _fallback(equipped: int, surveys: Mapping[str, Survey]) -> Finding:
    if equipped:
        message = f"only {equipped} of {len(surveys)} hosts have RDMA, so all of them use TCP"
        return finding("no-device", "warn", message, fix="ask SLURM for hosts of one kind")
    fix = "none needed without an RDMA fabric; rdma.mode: require makes this an error"
    what = "usable RDMA port" if any(s.ports for s in surveys.values()) else "RDMA device"
    return finding("no-device", "info", f"no {what}, so the check ran over TCP", fix=fix)


def _align_gids(rail: Rail, surveys: Mapping[str, Survey]) -> Iterator[Finding]:
    """Move each RoCE port to the rail's address family, and drop those that have no such GID."""
    in_use = [port.gid for port in rail.values() if port.fabric == "roce" and port.gid]
    # A tie goes to the greatest, so the version is negated for IPv4 to win it.
    kinds = [(gid.routable, -gid.ip.version) for gid in in_use]
    if not kinds:
        return
    routable, negated_version = _most_common(kinds)
    family = -negated_version
    for host, port in list(rail.items()):
        if not port.gid or port.gid.ip.version == family:
            continue
        rail[host] = port = selection.with_gid(port, surveys[host].settings, family)
        if port.gid and port.gid.ip.version != family:
            wanted = f"{'routable' if routable else 'link-local'} IPv{family}"
            message = f"{port.name} uses GID {port.gid.index}, not a {wanted} one as its peers do"
            yield finding("bad-gid", "fail", message, hosts=[host], device=port.device)
            del rail[host]


def _outliers(rail: Rail) -> Iterator[Finding]:
    ports = list(rail.values())
    rate = _most_common([p.rate_gbps for p in ports if p.rate_gbps] or [0])
    mtu = _most_common([p.mtu for p in ports if p.mtu] or [0])
    layer = _most_common(p.fabric for p in ports)
    firmware = {
        board: _most_common(p.firmware or "" for p in ports if p.board == board)
        for board in {p.board for p in ports}
    }
    for host, port in list(rail.items()):
        problems: list[Finding] = []
        if port.fabric != layer:
            message = f"is {port.fabric}, but its peers are {layer}"
            problems.append(finding("unreachable", "fail", message, fix="set the port's mode"))
            del rail[host]
        if port.rate_gbps and port.rate_gbps < rate:
            message = f"runs at {port.rate_gbps:g} Gb/s, its peers at {rate:g}"
            problems.append(finding("slow-link", "fail", message))
        if port.mtu and port.mtu != mtu:
            problems.append(finding("mtu-mismatch", "warn", f"has MTU {port.mtu}, its peers {mtu}"))
        if port.firmware and firmware[port.board] not in ("", port.firmware):
            message = f"has firmware {port.firmware}, its peers {firmware[port.board]}"
            problems.append(finding("firmware-mismatch", "warn", message))
        for found in problems:
            message = f"{port.name} {found.message}"
            yield replace(found, hosts=(host,), device=port.device, message=message)


def _fewer_gpus(surveys: Mapping[str, Survey]) -> Iterator[Finding]:
    usual = _most_common([len(survey.gpus) for survey in surveys.values()] or [0])
    for host, survey in surveys.items():
        if len(survey.gpus) < usual:
            message = f"has {text.count(len(survey.gpus), 'GPU')}, its peers {usual}"
            yield finding("gpu-missing", "fail", message, hosts=[host])
