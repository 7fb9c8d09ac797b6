"""Choosing NCCL_SOCKET_IFNAME: the best interface that is shown to work between the hosts.

NCCL starts up over it, and trains over it if RDMA is lacking. All hosts of a run must be on one
network, so those that have their settings already bind those that come later.
"""

import asyncio
import logging
from collections.abc import Mapping, Sequence

from meshctl import hostlist, wire
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.rdma.host import addresses
from meshctl.rdma.host.addresses import Interface
from meshctl.rdma.host.findings import Finding, Severity, finding
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.remote.turnstile import Turnstile

log = logging.getLogger(__name__)

_CHOICES = 2  # networks that are tried
_TRIAL_SECONDS = 5  # for one that nothing depends on yet
_FIX = "check that interface's address, routes and firewall, or set NCCL_SOCKET_IFNAME"

_Offers = Mapping[RemoteHost, Sequence[Interface]]
# Each host's interface, and the findings. A host that is left out keeps its agent's interface.
Choice = tuple[dict[str, str], list[Finding]]


async def choose(hosts: Sequence[RemoteHost], timeout: float, turnstile: Turnstile) -> Choice:
    settled = {host: name for host in hosts if (name := _given_earlier(host))}
    moved = any(name != host.interface for host, name in settled.items())
    if len(hosts) < 2 or hosts[0].interface == addresses.LOOPBACK.name or (settled and not moved):
        return {}, []
    listed = await turnstile.map(lambda host: _better_interfaces(host, timeout), hosts)
    offers = dict(zip(hosts, listed, strict=True))
    return await (_join(offers, settled, timeout) if settled else _agree(offers, turnstile))


def _given_earlier(host: RemoteHost) -> str:
    return host.settings.env.get("NCCL_SOCKET_IFNAME", "").removeprefix("=")


async def _better_interfaces(host: RemoteHost, timeout: float) -> list[Interface]:
    with tolerate(log, f"list the interfaces of {host.name}", MeshError):
        info = await host.call(protocol.Hello(), timeout)
        return addresses.better_than(host.interface, info.interfaces)
    return []


async def _agree(offers: _Offers, turnstile: Turnstile) -> Choice:
    hosts = list(offers)
    if lacking := [host.name for host in hosts if not offers[host]]:
        best = next((own[0].name for own in offers.values() if own), None)
        if not best:
            return {}, []
        return {}, [_passed_over(best, f"{hostlist.fold(lacking)} lacks it")]
    found = []
    for place in range(min(_CHOICES, *map(len, offers.values()))):
        chosen = {host: own[place] for host, own in offers.items()}
        if len({interface.ip for interface in chosen.values()}) < len(hosts):
            continue  # hosts share an address there, so it is local to each, like a bridge
        ring = list(zip(hosts, [*hosts[1:], hosts[0]], strict=True))
        trials = [(a, b, chosen[b]) for a, b in ring]
        passed = await turnstile.map(lambda trial: _reaches(*trial, _TRIAL_SECONDS), trials)
        if all(passed):
            return {host.name: interface.name for host, interface in chosen.items()}, []
        a, b = ring[passed.index(False)]
        found.append(_passed_over(chosen[b].name, f"{a.name} cannot reach {b.name} there"))
    return {}, found[:1]


def _passed_over(interface: str, reason: str) -> Finding:
    message = f"NCCL's sockets stay on the agents' network and not on {interface}: {reason}"
    return finding("unreachable", "info", message, fix=_FIX)


async def _join(offers: _Offers, settled: Mapping[RemoteHost, str], timeout: float) -> Choice:
    names = {host.name: name for host, name in settled.items()}
    in_use = [(h, i) for h, name in settled.items() for i in offers[h] if i.name == name]
    found = []

    async def join(host: RemoteHost) -> None:
        for peer, theirs in in_use[:_CHOICES]:  # one of them may be the one that is broken
            own = _most_like(theirs, offers[host])
            if own is None:
                break
            both_ways = _reaches(host, peer, theirs, timeout), _reaches(peer, host, own, timeout)
            if all(await asyncio.gather(*both_ways)):
                names[host.name] = own.name
                return
        severity: Severity = "fail" if host.gpus and in_use else "warn"
        network = next(iter(settled.values()))
        message = f"was not shown to reach the run's other hosts on {network}, which NCCL uses"
        found.append(finding("unreachable", severity, message, hosts=[host.name], fix=_FIX))

    await asyncio.gather(*(join(host) for host in offers if host not in settled))
    return names, found


def _most_like(theirs: Interface, offered: Sequence[Interface]) -> Interface | None:
    """One on the same network, or else one of the same name, or else the first."""
    return min(
        offered, key=lambda i: (i.network != theirs.network, i.name != theirs.name), default=None
    )


async def _reaches(src: RemoteHost, dst: RemoteHost, at: Interface, seconds: float) -> bool:
    request = protocol.ProbeTcp(dst.name, wire.Address(at.ip, dst.address.port))
    with tolerate(log, f"probe {at.name} of {dst.name} from {src.name}", MeshError, TimeoutError):
        async with asyncio.timeout(seconds):
            return not (await src.call(request, None)).code
    return False
