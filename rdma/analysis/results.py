"""What a check returns. These are the JSON documents of `rdma-check`."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct, field

from meshctl.rdma.host.findings import Finding, StageName
from meshctl.rdma.host.gpus import Gpu
from meshctl.rdma.host.inventory import Port


class Link(Struct, frozen=True):
    """One direction between two hosts on one rail."""

    src: str
    dst: str
    rail: int
    ok: bool
    gbps: float | None = None
    latency_us: float | None = None
    mtu: int | None = None
    code: str | None = None  # a finding code, for what went wrong
    detail: str = ""
    culprit: str | None = None  # an end that failed by itself, whatever the path


class Crossing(Struct, frozen=True):
    """One probe from a host's port on one rail to another host's port on another."""

    src: str
    dst: str
    src_rail: int
    dst_rail: int
    ok: bool
    detail: str = ""


class HostResult(Struct, frozen=True):
    name: str
    verdict: Literal["pass", "warn", "fail", "untested"]
    ports: list[Port] = field(default_factory=list)
    env: dict[str, str] = field(default_factory=dict)
    gpus: list[Gpu] = field(default_factory=list)
    binding: str | None = None
    rails: list[str] = field(default_factory=list)  # its port on each, as device:port
    nccl: str | None = None  # the version that its workers would load


class StageResult(Struct, frozen=True):
    name: StageName
    verdict: Literal["pass", "warn", "fail", "untested"]
    summary: str  # what was tested, or why nothing was
    seconds: float = 0


class CollectiveResult(Struct, frozen=True):
    """The all_reduce that the most hosts completed together."""

    backend: str
    transports: list[str]  # between hosts, as the backend itself names them
    hosts: list[str]
    ranks: int
    gbps: float | None = None  # bus bandwidth, as nccl-tests has it


class Report(Struct, frozen=True, kw_only=True):
    version: int = 1
    verdict: Literal["pass", "warn", "fail"]
    transport: Literal["verbs", "tcp"]
    findings: list[Finding]
    hosts: list[HostResult]
    links: list[Link]
    rounds: int = 0
    seconds: float = 0
    stages: list[StageResult] = field(default_factory=list)
    collective: CollectiveResult | None = None
    crossings: list[Crossing] = field(default_factory=list)

    def __repr__(self) -> str:
        sizes = f"{len(self.hosts)} hosts, {len(self.links)} links, {len(self.findings)} findings"
        return f"Report({self.verdict} over {self.transport}: {sizes})"


def unusable(report: Report, among: Collection[str]) -> dict[str, str]:
    """The fewest hosts of `among` to give up so that no failure is left, each with its reason."""
    bad: dict[str, str] = {}
    failures = [found for found in report.findings if found.severity == "fail"]
    for found in sorted(failures, key=lambda found: found.between):
        hosts = [host for host in found.hosts or among if host in among]
        if found.between:
            # Giving up either end is enough, and one may have been given up already.
            hosts = [] if bad.keys() & hosts else hosts[-1:]
        for host in hosts:
            bad.setdefault(host, f"{found.message} ({found.code})")
    return bad
