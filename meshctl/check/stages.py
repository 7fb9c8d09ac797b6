"""A whole check: the stages host, GPU, fabric and collective in turn, and their joint report."""

import dataclasses
import time
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from meshctl import text
from meshctl.check import collective, fabric, gpus, host
from meshctl.check.stage import Outcome, Subjects
from meshctl.rdma.analysis.results import HostResult, Report, StageResult
from meshctl.rdma.host import findings
from meshctl.rdma.host.findings import Finding, StageName, finding


@dataclasses.dataclass(frozen=True)
class Scope:
    absent: Mapping[str, str]  # further hosts, each with the reason why it cannot take part
    unfit: Mapping[str, str]  # hosts with a fatal GPU alarm, which may have left no other trace
    switches: Mapping[str, str]
    full: bool
    is_ready: bool  # the mesh is in use
    backend: str | None  # that the run's workers have been given
    collective_has_worked: bool
    spans_jobs: bool


class _Sheet:
    """The stages' outcomes as they come."""

    def __init__(self, subjects: Subjects, scope: Scope) -> None:
        self._subjects = subjects
        self._began = self._last = time.monotonic()
        self._outcomes: dict[StageName, tuple[Outcome, float]] = {}
        self._found = [
            replace(finding("host-timeout", "fail", reason, hosts=[name]), stage="host")
            for name, reason in scope.absent.items()
        ]
        self._found += [
            replace(finding("gpu-reset", "fail", f"earlier, {alarm}", hosts=[name]), stage="gpu")
            for name, alarm in scope.unfit.items()
        ]
        self._names = [*(each.name for each in subjects.hosts), *scope.absent]

    def enter(self, name: StageName, outcome: Outcome) -> None:
        now = time.monotonic()
        self._outcomes[name], self._last = (outcome, round(now - self._last, 2)), now
        for each in outcome.findings:
            # The fabric's survey also counts GPUs, and reads their ECC errors.
            self._found.append(replace(each, stage="gpu" if each.code.startswith("gpu-") else name))

    def without(self, names: Collection[str]) -> Subjects:
        hosts = [each for each in self._subjects.hosts if each.name not in names]
        return dataclasses.replace(self._subjects, hosts=hosts)

    def silent(self) -> set[str]:
        """Those that no later stage is to wait for again."""
        return {name for each in self._found if each.code == "host-timeout" for name in each.hosts}

    def failed(self) -> set[str]:
        return {name for each in self._found if each.severity == "fail" for name in each.hosts}

    def report(self, probed: Report) -> Report:
        found = findings.merged(self._found)
        own: dict[str, list[Finding]] = {name: [] for name in self._names}
        for each in found:
            for name in each.hosts:
                own[name].append(each)
        results = {result.name: result for result in probed.hosts}
        return replace(
            probed,
            verdict=findings.verdict(found),
            findings=found,
            hosts=[_judged(results.get(n) or HostResult(n, "fail"), own[n]) for n in own],
            seconds=round(time.monotonic() - self._began, 2),
            stages=[self._stage(name, found) for name in self._outcomes],
            collective=self._outcomes["collective"][0].collective,
        )

    def _stage(self, name: StageName, found: Sequence[Finding]) -> StageResult:
        outcome, seconds = self._outcomes[name]
        verdict = findings.verdict(each for each in found if each.stage == name)
        is_known = outcome.tested or verdict == "fail"
        return StageResult(name, verdict if is_known else "untested", outcome.summary, seconds)


def _judged(result: HostResult, found: Sequence[Finding]) -> HostResult:
    verdict = findings.verdict(found)
    stays_untested = result.verdict == "untested" and verdict != "fail"
    return result if stays_untested else replace(result, verdict=verdict)


async def check(subjects: Subjects, scope: Scope) -> Report:
    """One stage at a time, so that none disturbs another's measurements."""
    sheet = _Sheet(subjects, scope)
    sheet.enter("host", await host.check(subjects, is_training=scope.is_ready))
    of_gpus = await gpus.check(sheet.without(sheet.silent()))
    sheet.enter("gpu", of_gpus)
    probed = await fabric.check(sheet.without(sheet.silent()), scope.switches, full=scope.full)
    sheet.enter("fabric", _of_the_fabric(probed))
    idle = sheet.without({*sheet.failed(), *subjects.busy, *of_gpus.occupied})
    if why := _why_no_collective(subjects, idle):
        sheet.enter("collective", Outcome(why, tested=False))
    else:
        env, over_verbs = {h.name: h.env for h in probed.hosts}, probed.transport == "verbs"
        known = collective.Background(
            env, over_verbs, scope.backend, scope.collective_has_worked, scope.spans_jobs
        )
        sheet.enter("collective", await collective.check(idle, known))
    return sheet.report(probed)


def _of_the_fabric(probed: Report) -> Outcome:
    tried = [link for link in probed.links if link.code != "untested"]
    over = "verbs" if probed.transport == "verbs" else "TCP"
    summary = f"{text.count(len(tried), 'link')} over {over}"
    return Outcome(summary, probed.findings, tested=bool(tried))


def _why_no_collective(everyone: Subjects, idle: Subjects) -> str | None:
    wanted = everyone.plan.config.health.collective
    if wanted == "off":
        return "health.collective is off"
    if wanted == "auto" and not any(each.gpus for each in everyone.hosts):
        return "there are no GPUs; health.collective: on asks for it"
    return None if idle.hosts else "every host is at work, or has failed"
