"""Runs' statuses in the terminal."""

import time
from collections.abc import Sequence

from rich.console import Group, RenderableType
from rich.text import Text

from meshctl import text
from meshctl.client.status import Status
from meshctl.report import terminal


def _age(status: Status) -> str:
    return text.duration((status.ended_at or time.time()) - status.created_at)


def _step(status: Status) -> int | None:
    return max((r.step for r in status.replicas if r.step is not None), default=None)


def listing(statuses: Sequence[Status]) -> RenderableType:
    rows = [
        (
            terminal.mark(s.state),
            time.strftime("%m-%d %H:%M", time.localtime(s.created_at)),
            _age(s),
            len(s.hosts),
            _step(s),
            s.id if any(other.name == s.name for other in statuses[i + 1 :]) else s.name,
        )
        for i, s in enumerate(statuses)
    ]
    return terminal.table(("STATE", "STARTED", "TIME", "HOSTS", "STEP", "NAME"), rows)


def one(status: Status) -> RenderableType:
    title = Text.assemble((status.name, "bold"), " ", terminal.mark(status.state))
    title.append(f" {'after' if status.ended_at else 'for'} {_age(status)}")
    if status.time_limit_at:
        title.append(f", {text.duration(max(0, status.time_limit_at - time.time()))} left")
    facts = {
        "cause" if status.ended_at else "waiting": status.cause,
        "jobs": " ".join(status.jobs[-8:]),
        "supervisor": status.supervisor and status.supervisor.host,
        "lighthouse": status.lighthouse and status.lighthouse.host,
        "folder": status.run_dir,
    }
    groups: dict[tuple[str, str], list[str]] = {}
    for host in status.hosts:
        groups.setdefault((host.role, host.reason.partition("\n")[0]), []).append(host.name)
    rows: list[tuple[object, ...]] = []
    for replica in status.replicas:
        role = f"replica_{replica.replica}"
        hosts = terminal.hosts(groups.pop((role, ""), []), 36)
        rows.append(
            (role, terminal.mark(replica.state), replica.step, replica.restarts, hosts or None)
        )
    for (role, reason), names in groups.items():
        hosts = ": ".join(filter(None, (terminal.hosts(names, 36), reason)))
        rows.append((terminal.mark(role), "", "", "", hosts))
    parts = [title, terminal.table(("", ""), (fact for fact in facts.items() if fact[1]))]
    if status.hosts:
        parts += [Text(), terminal.table(("ROLE", "STATE", "STEP", "RESTARTS", "HOSTS"), rows)]
    return Group(*parts)  # type: ignore[arg-type]
