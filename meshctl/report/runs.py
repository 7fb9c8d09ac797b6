"""Runs' statuses in the terminal."""

import itertools
import re
import shlex
import textwrap
import time
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import hostlist, text
from meshctl.client.status import Status
from meshctl.config import launchers
from meshctl.diagnosis import wording
from meshctl.report import terminal

_MAX_RANK_ROWS = 16
_MAX_JOBS, _MAX_ALARMS = 8, 4  # the newest are shown
_COMMAND_WIDTH, _LONGEST_COMMAND = 40, 200
_BESIDE_THE_NAME = 66  # characters of a listing: its first columns, and 20 of the command
_HOSTS_WIDTH = 36  # characters; with the other columns, a row fits in 80


def _age(status: Status) -> str:
    return text.duration((status.ended_at or time.time()) - status.created_at)


def _step(status: Status) -> int | None:
    steps = [replica.step for replica in status.replicas if replica.step is not None]
    return max(steps, default=None)


def listing(statuses: Sequence[Status], width: int) -> RenderableType:
    """A row for each run, given oldest first. A name means its newest run; the rest show an id."""
    newest = {status.name: status for status in statuses}
    names = [status.name if status is newest[status.name] else status.id for status in statuses]
    is_narrow = width - max(map(len, names)) < _BESIDE_THE_NAME
    rows = [
        (
            terminal.mark(status.state),
            time.strftime("%m-%d %H:%M", time.localtime(status.created_at)),
            _age(status),
            len(status.hosts),
            _step(status),
            *([Text(f"{name}\n{terminal.clean(command)}")] if is_narrow else [name, command]),
        )
        for status, name, command in zip(statuses, names, _commands(statuses), strict=True)
    ]
    last = ["NAME AND COMMAND"] if is_narrow else ["NAME", "COMMAND"]
    return terminal.table(("STATE", "STARTED", "TIME", "HOSTS", "STEP", *last), rows)


def _commands(statuses: Sequence[Status]) -> list[str]:
    """Each run's command and overrides. A long one lacks what all runs of its sweep share."""
    phrases = [[*_phrases(status.command), *status.overrides] for status in statuses]
    sweeps = [_sweep(own) for own in phrases]
    shared: dict[tuple[str, ...], set[str]] = {}
    for sweep, own in zip(sweeps, phrases, strict=True):
        shared[sweep] = shared.get(sweep, set(own)) & set(own)
    lines = []
    for sweep, own in zip(sweeps, phrases, strict=True):
        line = " ".join(own)
        telling = [phrase for phrase in own[1:] if phrase not in shared[sweep]]
        if len(line) > _COMMAND_WIDTH and 0 < len(telling) < len(own) - 1:
            line = " ".join([own[0], "...", *telling])
        lines.append(textwrap.shorten(line, _LONGEST_COMMAND, placeholder=" ..."))
    return lines


def _sweep(phrases: Sequence[str]) -> tuple[str, ...]:
    """Equal for the runs of one sweep: the program, and the flags without their values."""
    flags = (phrase.split()[0].split("=")[0] for phrase in phrases if phrase[0] == "-")
    return (*phrases[:1], *flags)


def _phrases(command: Sequence[str]) -> list[str]:
    """The program with its script, then each flag with its value."""
    phrases: list[str] = []
    for word in command:
        last = phrases[-1] if phrases else ""
        wants_more = (
            launchers.is_python(last) or last.endswith(" -m") or re.fullmatch(r"-[^ =]+", last)
        )
        if wants_more and (len(phrases) == 1 or not word.startswith("--")):
            phrases[-1] += f" {shlex.quote(word)}"
        else:
            phrases.append(shlex.quote(word))
    return phrases


def one(status: Status) -> RenderableType:
    title = Text.assemble((status.name, "bold"), " ", terminal.mark(status.state))
    title.append(f" {'after' if status.ended_at else 'for'} {_age(status)}")
    if status.time_limit_at:
        seconds_left = max(0, status.time_limit_at - time.time())
        title.append(f", {text.duration(seconds_left)} left")
    cause_label = "cause" if status.ended_at or status.state == "unknown" else "waiting"
    facts = {
        cause_label: status.cause,
        "stalled": status.stall,
        "update": status.update,
        "moving": status.moving,
        "rate": _rate(status.step_seconds) if status.step_seconds else None,
        "command": shlex.join(status.command),
        "overrides": " ".join(status.overrides),
        "commit": status.commit,
        "jobs": " ".join(status.jobs[-_MAX_JOBS:]),
        "supervisor": status.supervisor.host if status.supervisor else None,
        "lighthouse": status.lighthouse.host if status.lighthouse else None,
        "folder": status.run_dir,
    }
    fact_rows = [(label, value) for label, value in facts.items() if value]
    fact_rows += [("alarm", line) for line in _alarm_lines(status)]
    parts: list[RenderableType] = [title, terminal.table(("", ""), fact_rows)]
    if status.hosts:
        headings = ("ROLE", "STATE", "STEP", "RESTARTS", "HOSTS")
        parts += [Text(), terminal.table(headings, _role_rows(status))]
    if len(status.workers) > len(status.replicas):
        parts += [Text(), terminal.table(("HOST", "RANKS"), _rank_rows(status))]
    return Group(*parts)


def _alarm_lines(status: Status) -> list[str]:
    """Hosts that say the same share a line."""
    hosts: dict[str, list[str]] = {}
    for alarm in status.alarms:  # the pop keeps the messages in the order of their latest alarm
        hosts[alarm.message] = [*hosts.pop(alarm.message, ()), alarm.host]
    lines = [f"{hostlist.brief(names, _HOSTS_WIDTH)}: {said}" for said, names in hosts.items()]
    if earlier := lines[:-_MAX_ALARMS]:
        return [*lines[-_MAX_ALARMS:], f"and {len(earlier)} more; `status --json` lists them all"]
    return lines


def _rate(step_seconds: float) -> str:
    each = f"{text.precise_duration(step_seconds)} a step"
    return f"{1 / step_seconds:.3g} steps/s, {each}" if step_seconds < 1 else each


def _rank_rows(status: Status) -> list[tuple[str, str]]:
    ranks: dict[str, list[tuple[int, int]]] = {}
    for worker in status.workers:
        ranks.setdefault(worker.host, []).append((worker.replica, worker.rank))
    with_replicas = len(status.replicas) > 1
    rows = [
        (host, wording.name_ranks(own, with_replicas=with_replicas))
        for host, own in itertools.islice(ranks.items(), _MAX_RANK_ROWS)
    ]
    if more := len(ranks) - len(rows):
        rows.append(("...", f"{text.count(more, 'more host')}; `status --json` lists them all"))
    return rows


def _role_rows(status: Status) -> list[tuple[object, ...]]:
    """A row for each replica, then one for each group of other hosts with one role and reason."""
    groups: dict[tuple[str, str], list[str]] = {}
    for host in status.hosts:
        first_line = host.reason.partition("\n")[0]
        groups.setdefault((host.role, first_line), []).append(host.name)
    rows: list[tuple[object, ...]] = []
    for replica in status.replicas:
        role = f"replica_{replica.replica}"
        hosts = hostlist.brief(groups.pop((role, ""), []), _HOSTS_WIDTH)
        rows.append(
            (role, terminal.mark(replica.state), replica.step, replica.restarts, hosts or None)
        )
    for (role, reason), names in groups.items():
        hosts = hostlist.brief(names, _HOSTS_WIDTH)
        rows.append((terminal.mark(role), "", "", "", f"{hosts}: {reason}" if reason else hosts))
    return rows
