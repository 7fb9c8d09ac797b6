"""Hosts that keep failing, remembered across runs.

Each offence is a file, `history/HOST/RUN.json`, so that runs need no lock to add theirs.
"""

import logging
import shutil
import time
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import msgspec

from meshctl import text
from meshctl.process_log import tolerate
from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 7 * 86400
REPEAT = 2  # runs in which a host must fail before it is avoided


class Offence(msgspec.Struct, frozen=True):
    time: float
    run: str
    reason: str
    version: int = 1


def record(run: RunFolder, host: str, reason: str) -> None:
    path = _file(run, host)
    with tolerate(log, f"add to the history of {host}", OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        offence = Offence(round(time.time()), run.id, reason)
        atomic.replace(path, msgspec.json.encode(offence))


def withdraw(run: RunFolder, host: str) -> None:
    with tolerate(log, f"take from the history of {host}", OSError):
        _file(run, host).unlink(missing_ok=True)


def _file(run: RunFolder, host: str) -> Path:
    return run.home / "history" / host / f"{run.path.name}.json"


def offences(home: Path) -> dict[str, list[Offence]]:
    """Those that have not expired, oldest first."""
    found: dict[str, list[Offence]] = {}
    paths: list[Path] = []
    with tolerate(log, "list the hosts' history", OSError):
        paths.extend(home.glob("history/*/[!.]*.json"))
    for path in sorted(paths, key=lambda p: text.natural(str(p))):
        with tolerate(log, f"read {path}", OSError, msgspec.DecodeError, UnicodeError):
            offence = msgspec.json.decode(path.read_bytes(), type=Offence)
            if time.time() - offence.time < EXPIRY_SECONDS:
                found.setdefault(path.parent.name, []).append(offence)
    return found


def clear(home: Path, hosts: Collection[str] | None) -> list[str]:
    """Forget these hosts, or all. Returns those that were known."""
    known = [path.name for path in home.glob("history/*") if hosts is None or path.name in hosts]
    for host in known:
        shutil.rmtree(home / "history" / host)
    return known


def repeat_offenders(known: Mapping[str, Sequence[Offence]]) -> list[str]:
    """The worst first."""
    repeat = [host for host in known if len(known[host]) >= REPEAT]
    return sorted(repeat, key=lambda host: (len(known[host]), known[host][-1].time), reverse=True)


def to_avoid(offenders: Sequence[str], available: Collection[str], needed: int) -> list[str]:
    """The first of `offenders`, but never so many that fewer than `needed` hosts are left."""
    dispensable = max(0, len(available) - needed)
    return [host for host in offenders if host in available][:dispensable]
