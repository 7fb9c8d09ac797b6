"""A modelled fabric, to run the pure schedule and blame at sizes that no lab has."""

import random

from meshctl.rdma.analysis import crossings, diagnose, planner, slow_rails
from meshctl.rdma.analysis.results import Link
from meshctl.rdma.host import findings
from meshctl.rdma.host.inventory import Port

SYMPTOMS = ("unreachable", "mtu-black-hole", "slow-link", "corrupt-data", "link-errors")


def ports_of(hosts, rails, *, hardware=True, fabric="infiniband"):
    adapter = {"pci": "0000:18:00.0", "firmware": "28.1"} if hardware else {}
    ports = (Port(device=f"nic{n}", rate_gbps=400, fabric=fabric, **adapter) for n in range(rails))
    return [dict.fromkeys(hosts, port) for port in ports]


def drive(steps, probe, across, rounds):
    """What `steps` concludes. `across(src, its rail, dst, its rail)` is `probe` between rails."""

    def link(src, rail, dst, other):
        match probe(rail, src, dst) if rail == other else across(src, rail, dst, other):
            case None:
                return Link(src, dst, rail, True, 400, 2, 4096)
            case "slow-link":
                return Link(src, dst, rail, True, 90, 2, 4096)
            case float(gbps):
                return Link(src, dst, rail, True, gbps, 2, 4096)
            case ("lossy", gbps):
                return Link(src, dst, rail, True, gbps, 2, 4096, code="link-errors")
            case ("host-timeout", host):
                return Link(src, dst, rail, False, code="host-timeout", culprit=host)
            case code:
                return Link(src, dst, rail, False, code=code)

    try:
        turn = next(steps)
        while True:
            rounds.append(turn)
            other, links = turn.rail if turn.across is None else turn.across, []
            for a, b in turn.pairs:
                links.append(link(a, turn.rail, b, other))
                if a != b and not turn.brief:
                    links.append(link(b, other, a, turn.rail))
            turn = steps.send(links)
    except StopIteration as end:
        return end.value


def isolated(*_):
    return "unreachable"


def check(
    hosts, rails, probe, *, switches=None, full=False, min_gbps=None, across=isolated, hardware=True
):
    """The findings and the rounds, where `probe(rail, src, dst)` gives Gb/s, a symptom or None."""
    evidence = [planner.RailEvidence(rail, hosts, switches or {}) for rail in range(rails)]
    rounds = []
    drive(planner.investigate(evidence, full=full, min_gbps=min_gbps), probe, across, rounds)
    devices = [dict.fromkeys(hosts, f"nic{rail}") for rail in range(rails)]
    found = [f for rail in evidence for f in diagnose.blame(rail, devices[rail.rail])]
    if not min_gbps:
        slow = slow_rails.investigate(evidence, ports_of(hosts, rails, hardware=hardware))
        found += drive(slow, probe, across, rounds)
    return findings.merged(found), rounds


def cross(hosts, rails, across, *, users_value=None, fabric="infiniband"):
    """What crossing sound rails shows, and its rounds."""
    evidence = [planner.RailEvidence(rail, hosts, {}) for rail in range(rails)]
    drive(planner.investigate(evidence, full=False, min_gbps=None), lambda *_: None, None, [])
    rounds = []
    steps = crossings.investigate(evidence, ports_of(hosts, rails, fabric=fabric), (), users_value)
    return drive(steps, None, across, rounds), rounds


def random_faults(seed, size, rails):
    """Hosts, their switches, and the symptoms of the bad ports on up to 5% of them."""
    dice = random.Random(seed)
    hosts = [f"gpu{i:04}" for i in range(size)]
    switches = {host: f"leaf{i // 32}" for i, host in enumerate(hosts)} if seed % 2 else {}
    faulty = dice.sample(hosts, dice.choice([size // 20, dice.randint(0, size // 20)]))
    ports = {
        (host, rail): dice.choice(SYMPTOMS)
        for host in faulty
        for rail in dice.sample(range(rails), dice.choice([1, 1, 2, rails]))
    }
    return hosts, switches, ports


def with_bad_ports(ports):
    return lambda rail, src, dst: ports.get((src, rail)) or ports.get((dst, rail))
