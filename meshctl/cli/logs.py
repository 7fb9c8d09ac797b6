"""`logs`: what a run's processes have written."""

import itertools
import math
import re
import time
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import TYPE_CHECKING

import click

from meshctl.cli import options
from meshctl.errors import ConfigError

if TYPE_CHECKING:
    from meshctl.store.log_reader import LogLine

_LOGS_PER_SECOND = 256  # that a follower looks at
_REST_PER_LISTING = 20  # the time between two searches for new logs, over the time that one takes
_LINES_PER_WRITE = 1000
_NO_TIME = "-".ljust(len("2026-01-31T14:05:00.000+00:00"))
_EXAMPLES = "logs llama -f --tail 20 --replica 0", "logs --since 10m --timestamps", "logs --system"


@click.command(epilog=options.examples(*_EXAMPLES))
@options.optional_name
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--tail", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N lines.")
@click.option("--since", metavar="TIME", help="Only from then: 10m, 14:05 or 2026-01-31T14:05.")
@click.option("--timestamps", is_flag=True, help="Begin each line with its time.")
@click.option("--replica", "replicas", type=int, multiple=True, help="Only this replica.")
@click.option("--rank", "ranks", type=int, multiple=True, help="Only this rank.")
@options.only_hosts
@click.option(
    "--system", is_flag=True, help="The logs of meshctl's own processes, and the jobs' output."
)
@click.option("--no-fold", is_flag=True, help="Print identical lines one by one.")
def logs(
    name: str | None,
    follow: bool,
    tail: int | None,
    since: str | None,
    timestamps: bool,
    replicas: tuple[int, ...],
    ranks: tuple[int, ...],
    hosts: str | None,
    system: bool,
    no_fold: bool,
) -> None:
    """Print the workers' output in time order, with identical lines folded."""
    from meshctl import hostlist, text
    from meshctl.client.view import RunView
    from meshctl.report.merged_logs import MergedLogs
    from meshctl.report.restarts import Restarts
    from meshctl.store import runfolder

    start = -math.inf if since is None else moment(since, datetime.now())
    view = RunView(runfolder.find(name))
    wanted = hostlist.expand(hosts) if hosts else []
    restarts = Restarts(view.folder)
    merged = MergedLogs(restarts, since=start, fold=not no_fold)

    def discover() -> float:
        """Add any new logs, and return when to search again."""
        began = time.monotonic()
        merged.add(runfolder.logs_of(view.folder, replicas, ranks, wanted, system=system))
        return began + (time.monotonic() - began) * _REST_PER_LISTING

    restarts.apply(view.take_events())
    next_listing, next_look = discover(), 0.0
    _print(merged.backlog() if tail is None else merged.tail(tail), timestamps)
    if since and merged.untimed:
        untimed = text.count(merged.untimed, "log")
        click.echo(f"--since does not apply to {untimed} without times", err=True)
    if follow:
        for events in view.follow():
            restarts.apply(events)
            if time.monotonic() >= next_look:
                next_look = time.monotonic() + len(merged) / _LOGS_PER_SECOND
                if events or time.monotonic() >= next_listing:
                    next_listing = discover()
                _print(merged.news(), timestamps)
        discover()
        _print(merged.rest(), timestamps)
    if not merged:
        click.echo("there is no such log; `meshctl status` shows what has started", err=True)


def moment(words: str, now: datetime) -> float:
    """The time that `--since` names. `now` is local, and a clock time is the last such."""
    from meshctl.config import values

    try:
        if clock := re.fullmatch(r"(\d\d?):(\d\d)(?::(\d\d))?", words):
            hour, minute, second = (int(part) for part in clock.groups("0"))
            then = now.replace(hour=hour, minute=minute, second=second, microsecond=0)
            return (then if then <= now else then - timedelta(days=1)).timestamp()
        if re.match(r"\d{4}-", words):
            return datetime.fromisoformat(words).timestamp()
        if words[-1:].isalpha():  # a bare 1405 could be a clock time
            return now.timestamp() - values.duration(words)
    except (ValueError, OverflowError):
        pass
    raise ConfigError(
        f"--since is {words!r}; use a duration such as 10m, a clock time such as 14:05, "
        "or a date and time such as 2026-01-31T14:05"
    )


def _print(lines: Iterable["LogLine"], timestamps: bool) -> None:
    from meshctl.cli.narrator import print_text

    shown = (
        f"{_stamp(line.time) if timestamps else ''}[{line.label}] {line.text}\n" for line in lines
    )
    while chunk := "".join(itertools.islice(shown, _LINES_PER_WRITE)):
        print_text(chunk)


def _stamp(when: float | None) -> str:
    if when is None:
        return f"{_NO_TIME} "
    return f"{datetime.fromtimestamp(when).astimezone().isoformat(timespec='milliseconds')} "
