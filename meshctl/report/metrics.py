"""A run's summary as Prometheus metrics. Their names and labels are kept for good.

What is unknown has no sample. docs/metrics.md and configs/grafana.json use these names.
"""

import heapq
import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from meshctl.client.status import Phase
from meshctl.report.summary import RunSummary
from meshctl.report.timeline import Timeline
from meshctl.store import events as ev
from meshctl.worker.reports import MAX_NUMBERS

# One value, or one for each value of the metric's label.
Values = float | Mapping[str, float] | None

_FAILURE_KINDS = ("exit", "signal", "hang", "host", "lighthouse", "supervisor")
_USUAL_ALARMS = ("xid", "memory-kill", "disk-full", "path-stalled", "path-missing")
_IDLE_ROLES = ("spare", "excluded", "lost")  # any other role is the name of a group
_MAX_SLOW_HOSTS = 8
# A host is slow above this multiple of the median. With less, noise would keep making new series.
_SLOW_RATIO = 1.1


class _Meaning(NamedTuple):
    help: str
    label: str = ""  # besides `run`


# Only names that end in _total are counters. Steps, and the causes of past time, can go back.
METRICS = {
    "meshctl_run_info": _Meaning("Always 1. Which run of this name is shown.", "id"),
    "meshctl_run_state": _Meaning("1 for the state that the run is in, and else 0.", "state"),
    "meshctl_step": _Meaning("The step that the furthest replica is at."),
    "meshctl_step_duration_seconds": _Meaning("The median rank's recent step time."),
    "meshctl_last_step_timestamp_seconds": _Meaning("When a replica last took a step."),
    "meshctl_stalled": _Meaning("1 while a replica is in a stall that was warned of."),
    "meshctl_restarts_total": _Meaning("Restarts of replicas."),
    "meshctl_failures_total": _Meaning("Failures, by kind.", "kind"),
    "meshctl_explained_failures_total": _Meaning("Failures that an alarm explains.", "cause"),
    "meshctl_alarms_total": _Meaning("Alarms that hosts have raised.", "code"),
    "meshctl_hosts": _Meaning("The run's hosts, by role.", "role"),
    "meshctl_goodput_ratio": _Meaning("The share of allocated time that went to kept steps."),
    "meshctl_host_time_seconds": _Meaning("All hosts' allocated time, by cause.", "cause"),
    "meshctl_lost_steps": _Meaning("Steps that restarts have undone."),
    "meshctl_progress_value": _Meaning("The ranks' mean of a number given to progress.", "name"),
    "meshctl_median_busy_seconds": _Meaning("The median rank's part of a step, less waiting."),
    "meshctl_slow_host_busy_seconds": _Meaning("The busiest rank's, on a slow host.", "host"),
}


@dataclass(frozen=True)
class RunMetrics(Collector):
    run: str
    values: dict[str, Values]

    def collect(self) -> Iterator[Metric]:
        for name, (help_text, label) in METRICS.items():
            values = self.values.get(name)
            if values is None or values == {}:
                continue
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(name, help_text, labels=["run", label] if label else ["run"])
            if isinstance(values, Mapping):
                for key, value in values.items():
                    family.add_metric([self.run, key], value)
            else:
                family.add_metric([self.run], values)
            yield family

    def as_text(self) -> bytes:
        return generate_latest(self)


def of_unreadable(run: str) -> RunMetrics:
    return RunMetrics(run, {"meshctl_run_state": _one_hot("unknown")})


def of(summary: RunSummary) -> RunMetrics:
    status, timeline, account = summary.status, summary.timeline, summary.account
    last_steps = (stint.marks[-1].time for stint in timeline.stints if stint.marks)
    kinds = Counter(failure.kind for failure in timeline.failures)
    values: dict[str, Values] = {
        "meshctl_run_info": {status.id: 1},
        "meshctl_run_state": _one_hot(status.state),
        "meshctl_step": _present_step(timeline),
        "meshctl_step_duration_seconds": status.step_seconds,
        "meshctl_last_step_timestamp_seconds": max(last_steps, default=None),
        "meshctl_restarts_total": sum(replica.restarts for replica in status.replicas),
        "meshctl_failures_total": dict.fromkeys(_FAILURE_KINDS, 0) | kinds,
        "meshctl_explained_failures_total": _causes(timeline),
        "meshctl_alarms_total": _alarms(timeline),
        "meshctl_goodput_ratio": account.goodput,
        "meshctl_host_time_seconds": _host_time(summary),
        "meshctl_lost_steps": account.lost_steps,
        "meshctl_progress_value": _numbers(timeline),
    }
    if status.state != "unknown":
        values |= {"meshctl_stalled": bool(status.stall), "meshctl_hosts": _roles(summary)}
    if status.step_seconds is not None:  # or else the ranks' paces are of the past
        values |= _busy_times(summary)
    return RunMetrics(status.name, values)


def _one_hot(state: Phase) -> dict[str, float]:
    return {each: each == state for each in get_args(Phase)}


def _causes(timeline: Timeline) -> dict[str, float]:
    counts = Counter(failure.cause_code for failure in timeline.failures)
    return {cause: counts[cause] for cause in get_args(ev.Cause) if cause != "unknown"}


def _alarms(timeline: Timeline) -> dict[str, float]:
    raised = (w.code for w in timeline.warnings if isinstance(w, ev.HostAlarm) and not w.is_over)
    return {**dict.fromkeys(_USUAL_ALARMS, 0), **Counter(raised)}


def _present_step(timeline: Timeline) -> int | None:
    """A stint that ended before the latest one took its first step has been superseded."""
    stepped = [stint for stint in timeline.stints if stint.marks]
    joined_at = max((stint.marks[0].time for stint in stepped), default=0)
    current = (stint for stint in stepped if stint.end is None or stint.end >= joined_at)
    return max((stint.marks[-1].step for stint in current), default=None)


def _host_time(summary: RunSummary) -> dict[str, float]:
    account = summary.account
    is_known = {"productive": account.has_steps, "redone": account.lost_steps is not None}
    return {c: round(s, 3) for c, s in account.seconds.items() if is_known.get(c, True)}


def _numbers(timeline: Timeline) -> dict[str, float]:
    """Those that were given last. One that is not finite is NaN, which an alert can match."""
    latest = {name: readings[-1] for name, readings in timeline.numbers.items()}
    newest = heapq.nlargest(MAX_NUMBERS, latest.items(), lambda item: item[1].time)
    return {name: math.nan if last.value is None else last.value for name, last in newest}


def _roles(summary: RunSummary) -> dict[str, float]:
    hosts = summary.status.hosts if summary.status.ended_at is None else []
    roles = Counter(host.role if host.role in _IDLE_ROLES else "placed" for host in hosts)
    return {role: roles[role] for role in ("placed", *_IDLE_ROLES)}


def _busy_times(summary: RunSummary) -> dict[str, Values]:
    timed = sorted((pace.busy, pace.host) for pace in summary.paces if pace.busy is not None)
    if not timed:
        return {}
    median = statistics.median_low(busy for busy, _ in timed)
    # As `timed` is sorted, each host ends up with the time of its busiest rank.
    slow = {host: busy for busy, host in timed if busy > _SLOW_RATIO * median}
    slowest = heapq.nlargest(_MAX_SLOW_HOSTS, slow.items(), lambda item: item[1])
    return {"meshctl_median_busy_seconds": median, "meshctl_slow_host_busy_seconds": dict(slowest)}
