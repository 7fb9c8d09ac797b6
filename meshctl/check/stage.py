"""What each stage of a check is given, and what it returns."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from meshctl.check.torches import TorchAnswers, Torches
from meshctl.config.spec import Plan
from meshctl.rdma.analysis.results import CollectiveResult
from meshctl.rdma.host.findings import Finding
from meshctl.remote.host import RemoteHost
from meshctl.remote.interpreter import Interpreter
from meshctl.remote.turnstile import NARROW, WIDTH, Turnstile


@dataclass(frozen=True)
class Subjects:
    plan: Plan
    hosts: Sequence[RemoteHost]
    busy: Collection[str]  # the run's own processes work there, so a stage may only look
    interpreter: Interpreter
    progress: Callable[[str], None]
    torches: Torches = field(default_factory=Torches)

    @property
    def timeout(self) -> float:
        """For an answer that a sound host gives at once."""
        return max(3 * self.plan.config.recovery.host_timeout, 20)

    @cached_property
    def turnstile(self) -> Turnstile:
        width = NARROW if self.plan.on_one_machine else WIDTH
        return Turnstile(self.plan.config.recovery.host_timeout, width)

    async def ask_torch(self, hosts: Sequence[RemoteHost]) -> TorchAnswers:
        self.progress("starting torch")
        return await self.torches.of(hosts, self.interpreter, self.timeout)


@dataclass(frozen=True)
class Outcome:
    summary: str  # what was tested, or why nothing was
    findings: Sequence[Finding] = ()
    tested: bool = True
    occupied: Collection[str] = ()  # hosts on whose GPUs others work, so later stages keep off
    collective: CollectiveResult | None = None
