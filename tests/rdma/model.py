"""A modelled fabric, to run the pure schedule and blame at sizes that no lab has."""

import contextlib
import random

from meshctl.rdma.analysis import diagnose, planner
from meshctl.rdma.analysis.results import Link
from meshctl.rdma.host import findings

SYMPTOMS = ("unreachable", "mtu-black-hole", "slow-link", "corrupt-data", "link-errors")


def check(hosts, rails, probe, *, switches=None, full=False, min_gbps=None):
    """The findings and the rounds, where `probe(rail, src, dst)` gives a symptom or None."""

    def link(rail, src, dst):
        match probe(rail, src, dst):
            case None:
                return Link(src, dst, rail, True, 400, 2, 4096)
            case "slow-link":
                return Link(src, dst, rail, True, 90, 2, 4096)
            case ("host-timeout", host):
                return Link(src, dst, rail, False, code="host-timeout", culprit=host)
            case code:
                return Link(src, dst, rail, False, code=code)

    evidence = [planner.RailEvidence(rail, hosts, switches or {}) for rail in range(rails)]
    steps, rounds = planner.investigate(evidence, full=full, min_gbps=min_gbps), []
    with contextlib.suppress(StopIteration):
        turn = next(steps)
        while True:
            rounds.append(turn)
            both = [ends for a, b in turn.pairs for ends in {(a, b), (b, a)}]
            turn = steps.send([link(turn.rail, *ends) for ends in both])
    devices = [dict.fromkeys(hosts, f"nic{rail}") for rail in range(rails)]
    found = [f for rail in evidence for f in diagnose.blame(rail, devices[rail.rail])]
    return findings.merged(found), rounds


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
