"""Probing from one rail to another, as NCCL's rings do unless NCCL_CROSS_NIC is 0.

Each rail is tried against the next, which uses every port once. In a pair, the first host sends
from the one rail, and the second receives on the other. Rails that do not meet are a design, so
only a few hosts that cannot do what the others can are at fault.
"""

from collections.abc import Collection, Iterable, Sequence
from itertools import pairwise

from msgspec import Struct, field

from meshctl.rdma.analysis import schedule
from meshctl.rdma.analysis.fleet import Rail
from meshctl.rdma.analysis.planner import Probing, RailEvidence, Round
from meshctl.rdma.analysis.results import Crossing
from meshctl.rdma.analysis.schedule import Pair
from meshctl.rdma.host.findings import Finding, Severity, finding

SETTING = "NCCL_CROSS_NIC"
_RETESTS = 2  # against proven hosts, all of which a port must fail
_SENDER, _RECEIVER = 0, 1  # the sides of a pair


class Crossed(Struct):
    probes: list[Crossing] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    avoid: bool = False  # the workers must keep to one rail


def investigate(
    evidence: Sequence[RailEvidence],
    rails: Sequence[Rail],
    failed: Collection[str],
    users_value: str | None,
) -> Probing[Crossed]:
    """Hosts that have `failed` already take no part. `users_value` is that of SETTING."""
    result, left_out = Crossed(), set(failed)
    proven = {rail.rail: rail.groups()[0] for rail in evidence}
    for here, there in _neighbours(rails):
        able = (set(proven[here]) & set(proven[there])) - left_out
        hosts = [host for host in evidence[here].hosts if host in able]
        if len(hosts) < 2:
            continue
        step = _TwoRails(here, there, result.probes)
        culprits = yield from step.culprits(hosts)
        if culprits is None:
            result.avoid = True
            result.findings.append(step.describe_gap(users_value))
            break  # with the setting given, the other rails make no difference
        for host, own in culprits.items():
            device = rails[own][host].device
            other = there if own == here else here
            message = f"{device} cannot reach rail {other}, though other hosts can"
            fix = "compare this host's routes, rp_filter, VLANs and P_Keys with the others'"
            result.findings.append(
                finding("cross-rail", "fail", message, hosts=[host], device=device, fix=fix)
            )
        left_out |= culprits.keys() | step.silent
    return result


def _neighbours(rails: Sequence[Rail]) -> list[tuple[int, int]]:
    """A ring through the rails of each link layer. EFA has no rails that could be apart."""
    ring: list[tuple[int, int]] = []
    for fabric in ("infiniband", "roce"):
        alike = [n for n, rail in enumerate(rails) if {p.fabric for p in rail.values()} == {fabric}]
        if len(alike) > 1:
            ring += pairwise([*alike, alike[0]])
    return ring


class _TwoRails:
    def __init__(self, here: int, there: int, probes: list[Crossing]) -> None:
        self._here, self._there, self._probes = here, there, probes
        self._passed: list[Pair] = []
        self.silent: set[str] = set()

    def culprits(self, hosts: Sequence[str]) -> Probing[dict[str, int] | None]:
        """The hosts that cannot cross, each with its rail. None if the fabric is the cause."""
        matching, *shifted = schedule.chain(hosts)
        odd_one = [(hosts[-1], hosts[0])] if len(hosts) % 2 else []
        failed = yield from self._failing([*matching, *odd_one], retest=False)
        if failed and not self._passed:
            yield from self._failing(shifted[0] if shifted else matching)
        if failed and not self._passed:
            return None
        if self._are_most(failed):
            failed = yield from self._failing(failed)
            if self._are_most(failed):
                return None

        culprits: dict[str, int] = {}
        # Senders come twice: among three hosts, one may have no proven partner at first.
        for side in (_SENDER, _RECEIVER, _SENDER):
            cleared = {pair[side] for pair in self._passed} | culprits.keys()
            suspects = [pair[side] for pair in failed if pair[side] not in cleared]
            stuck = yield from self._stuck(suspects, side)
            culprits |= dict.fromkeys(stuck, self._here if side == _SENDER else self._there)
        unexplained = [pair for pair in failed if culprits.keys().isdisjoint(pair)]
        still_failing = yield from self._failing(unexplained)
        are_few = len(culprits) < len(hosts) / 2
        return culprits if are_few and not still_failing else None

    def describe_gap(self, users_value: str | None) -> Finding:
        rails = f"rails {self._here} and {self._there}"
        if self._passed:
            message = f"{rails} reach each other only between some hosts"
        else:
            message = f"{rails} do not reach each other"
        if users_value not in (None, "0"):
            message += f", but {SETTING}={users_value} lets NCCL cross them"
            return finding("cross-rail", "warn", message)
        severity: Severity = "warn" if self._passed else "info"
        fix = "route between the rails if ranks on unlike GPUs must talk; else none is needed"
        return finding("cross-rail", severity, f"{message}, so workers get {SETTING}=0", fix=fix)

    def _are_most(self, failed: Sequence[Pair]) -> bool:
        return len(failed) > len(self._passed) + 1  # one host of three spoils two pairs

    def _stuck(self, suspects: list[str], side: int) -> Probing[list[str]]:
        """Those that keep failing, as the pair's `side`, with hosts that passed as the other."""
        other_side = _RECEIVER if side == _SENDER else _SENDER
        proven = list(dict.fromkeys(pair[other_side] for pair in self._passed))
        for attempt in range(_RETESTS):
            pairs = []
            for place, host in enumerate(suspects, attempt):
                choices = (proven[(place + shift) % len(proven)] for shift in (0, 1))
                if partner := next((other for other in choices if other != host), None):
                    pairs.append((host, partner) if side == _SENDER else (partner, host))
            failed = yield from self._failing(pairs)
            suspects = [pair[side] for pair in failed]
        return suspects

    def _failing(self, pairs: Iterable[Pair], *, retest: bool = True) -> Probing[list[Pair]]:
        failed = []
        for together in schedule.packed(pairs):
            for link in (yield Round(self._here, together, retest, self._there, brief=True)):
                self._probes.append(
                    Crossing(link.src, link.dst, self._here, self._there, link.ok, link.detail)
                )
                if link.code == "host-timeout" and link.culprit:
                    self.silent.add(link.culprit)  # which says nothing about the rails
                elif link.ok:
                    self._passed.append((link.src, link.dst))
                else:
                    failed.append((link.src, link.dst))
        return failed
