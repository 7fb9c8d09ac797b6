"""The collective stage of a check: a real all_reduce, and a search for whoever breaks it."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from meshctl import hostlist, text
from meshctl.check import backend
from meshctl.check.all_reduce import AllReduce, Success
from meshctl.check.stage import Outcome, Subjects
from meshctl.errors import ConfigError
from meshctl.health import culprits
from meshctl.health.culprits import Conclusion, Group
from meshctl.rdma.host.findings import Finding, Severity, finding
from meshctl.worker.compat import nccl_log

_GPU_SECONDS = 60  # more for NCCL, which sets up each GPU and each adapter


@dataclass(frozen=True)
class Background:
    """What the fabric stage, and the run so far, have settled."""

    env: Mapping[str, Mapping[str, str]]  # for each host, what passed its probes
    over_verbs: bool
    backend: str | None  # that the workers have been given
    has_worked: bool  # an earlier check of this run completed a collective between hosts
    spans_jobs: bool


async def check(subjects: Subjects, background: Background) -> Outcome:
    """`subjects` has only hosts that are idle, and have failed no earlier stage."""
    config, hosts = subjects.plan.config, subjects.hosts
    wanted = background.backend or (config.trainer.backend if config.trainer else "auto")
    if wanted == "mpi":
        return _untested(subjects, "an all_reduce under mpirun is not tested")
    able, unable, start_seconds = await subjects.ask_torch(hosts)
    has_torch = any(each.backends.keys() - {"mpi"} for each in able.values())
    if not has_torch and not (unable and background.has_worked):
        why = next(iter(unable.values()), "the workers' Python has no torch.distributed")
        return _untested(subjects, why)
    procs = {host.name: subjects.interpreter.procs(host) for host in hosts}
    shared = backend.share_gpus(hosts, on_one_machine=subjects.plan.on_one_machine)
    if wanted in ("auto", "nccl") and not shared:
        others_can = wanted == "nccl" and background.has_worked
        unable |= backend.odd_ones_out(able, procs, others_can=others_can)
    able = {name: each for name, each in able.items() if name not in unable}
    found = [finding("collective-failed", "fail", why, hosts=[h]) for h, why in unable.items()]
    if not able:
        return Outcome("no host could start an all_reduce", found)
    try:
        chosen, _ = backend.choose(wanted, able, procs, shared_gpus=shared)
    except ConfigError as error:  # `up` ends with it, as it prepares the workers
        return _untested(subjects, str(error))

    # Each job has an IMEX channel of its own, so NCCL must not try NVLink between two.
    apart = {"NCCL_MNNVL_ENABLE": "0"} if background.spans_jobs else {}
    env = {name: {**background.env[name], **apart} for name in able}
    on_gpus = chosen == "nccl"
    timeout = subjects.timeout + 2 * start_seconds + (_GPU_SECONDS if on_gpus else 0)
    trials = _Trials(subjects, AllReduce(subjects.interpreter, chosen, on_gpus, env, timeout))
    conclusion = await trials.search(list(able))

    found += _blame(conclusion, trials.failures, list(able), _severity(subjects, background))
    if not (conclusion.works and trials.whole):
        return Outcome(f"{chosen} did not complete an all_reduce", found)
    found += judge_transports(trials.whole, config.rdma.mode, over_verbs=background.over_verbs)
    return Outcome(_summary(trials.whole), found, collective=trials.whole.collective)


def _untested(subjects: Subjects, why: str) -> Outcome:
    message, fix = f"no all_reduce was tried: {why}", "mend that, or set health.collective: auto"
    was_asked_for = subjects.plan.config.health.collective == "on"
    found = [finding("untested", "warn", message, fix=fix)] if was_asked_for else []
    return Outcome(why, found, tested=False)


class _Trials:
    def __init__(self, subjects: Subjects, all_reduce: AllReduce) -> None:
        self._hosts = {host.name: host for host in subjects.hosts}
        self._progress, self._all_reduce = subjects.progress, all_reduce
        self.failures: dict[Group, str] = {}
        # The latest success. If the search ends well, it is that of all hosts but the culprits.
        self.whole: Success | None = None

    async def search(self, names: Sequence[str]) -> Conclusion:
        rounds = culprits.search(names)
        groups = next(rounds)
        while True:
            doing = "retesting the all_reduce in" if self.failures else "an all_reduce in"
            size = text.count(len(groups[0]), "host")
            self._progress(f"{doing} {text.count(len(groups), 'group')} of {size}")
            passed = await asyncio.gather(*map(self._passes, groups))
            try:
                groups = rounds.send(passed)
            except StopIteration as end:
                conclusion: Conclusion = end.value
                return conclusion

    async def _passes(self, group: Group) -> bool:
        outcome = await self._all_reduce.among([self._hosts[name] for name in group])
        if isinstance(outcome, str):
            self.failures[group] = outcome
            return False
        self.whole = outcome
        return True


def _severity(subjects: Subjects, background: Background) -> Severity:
    """The severity of a failure that no single host can be blamed for.

    By default it only warns: the run's script, or a wrapper, may set what the all_reduce lacked.
    """
    config = subjects.plan.config
    was_asked_for = config.health.collective == "on" or config.rdma.mode == "require"
    return "fail" if was_asked_for or subjects.plan.check_only or background.has_worked else "warn"


def _blame(
    conclusion: Conclusion, failures: Mapping[Group, str], names: Sequence[str], severity: Severity
) -> Iterator[Finding]:
    for host, group in conclusion.culprits.items():
        partners = hostlist.brief(name for name in group if name != host)
        company = f"with {partners}, which can without it" if partners else "even alone"
        message = f"it cannot complete an all_reduce {company}: {failures[group]}"
        yield finding("collective-failed", "fail", message, hosts=[host])
    if not conclusion.works:
        rest = tuple(name for name in names if name not in conclusion.culprits)
        why = failures.get(rest) or [*failures.values()][-1]
        doubt = ", and no one host can be singled out" if len(rest) > 1 else ""
        message = f"the all_reduce fails{doubt}: {why}"
        yield finding("collective-failed", severity, message, hosts=rest, between=len(rest) == 2)


def judge_transports(success: Success, mode: str, *, over_verbs: bool) -> Iterator[Finding]:
    hosts = [name for name, used in success.transports.items() if nccl_log.SOCKETS in used]
    if hosts and (over_verbs or mode == "require"):
        severity: Severity = "fail" if mode == "require" else "warn"
        yield finding("collective-sockets", severity, "NCCL chose TCP, and not RDMA", hosts=hosts)


def _summary(success: Success) -> str:
    done = success.collective
    over = f" over {' and '.join(done.transports)}" if done.transports else ""
    if not over and len(done.hosts) > 1:
        over = " over a transport that it did not name"
    sizes = f"{text.count(done.ranks, 'rank')} on {text.count(len(done.hosts), 'host')}"
    speed = f", at {done.gbps:g} Gb/s" if done.gbps else ""
    return f"{done.backend}{over}: {sizes}{speed}"
