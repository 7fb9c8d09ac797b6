"""How much memory this process may use, and whether the kernel has killed for lack of it.

SLURM puts a limit on the job and another on the step, and the process in a task below both. So the
limit is looked for all the way up. A kill is counted in the cgroup of its victim, which for all
that an agent starts is the agent's own.
"""

import re
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

_UNLIMITED = 1 << 62  # version 1 writes a number near 2**63 where version 2 writes "max"


class MemoryUse(Struct, frozen=True):
    """In bytes. `usage` and `peak` are of the cgroup that has the limit, or else of our own."""

    limit: int | None = None
    usage: int | None = None  # without the cache of files, which the kernel takes back
    peak: int | None = None  # with that cache; version 2 has it from Linux 5.19 on
    kills: int = 0  # the whole host's, where no cgroup counts them


class _Names(NamedTuple):
    limit: str
    usage: str
    peak: str
    events: str
    subtree: str  # the prefix of those keys of memory.stat that include the cgroups below


_V1 = _Names(
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "memory.max_usage_in_bytes",
    "memory.oom_control",
    "total_",
)
_V2 = _Names("memory.max", "memory.current", "memory.peak", "memory.events", "")


def read(proc: Path = Path("/proc")) -> MemoryUse:
    """It reads only /proc and the cgroup file system, and never raises."""
    names, cgroups = _cgroups(proc)
    if not cgroups:
        return MemoryUse(kills=_kills(proc, names, cgroups))
    limits = {each: _number(each / names.limit) or _UNLIMITED for each in cgroups}
    # Of equal limits the outermost is reached first, as it counts the other steps too.
    tightest = min(reversed(cgroups), key=limits.__getitem__)
    shown = tightest if limits[tightest] < _UNLIMITED else cgroups[0]
    stat, usage = _table(shown / "memory.stat"), _number(shown / names.usage)
    # Version 1 also tells of a limit above the part of the tree that a container shows.
    limit = min(limits[tightest], stat.get("hierarchical_memory_limit", _UNLIMITED))
    cache = sum(stat.get(f"{names.subtree}{age}_file", 0) for age in ("active", "inactive"))
    return MemoryUse(
        limit if limit < _UNLIMITED else None,
        None if usage is None else max(0, usage - cache),
        _number(shown / names.peak),
        _kills(proc, names, cgroups),
    )


def of_the_machine() -> tuple[int, int]:
    """Bytes that are available, and bytes in all."""
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    kibibytes = {words[0]: int(words[1]) for words in lines}
    return kibibytes["MemAvailable:"] << 10, kibibytes["MemTotal:"] << 10


def spare() -> int:
    """Bytes that we may still take, by the machine and by our limit."""
    (available, _), ours = of_the_machine(), read()
    return min(available, ours.limit - (ours.usage or 0)) if ours.limit else available


def _kills(proc: Path, names: _Names, cgroups: list[Path]) -> int:
    own = _table(cgroups[0] / names.events) if cgroups else {}
    return own["oom_kill"] if "oom_kill" in own else _table(proc / "vmstat").get("oom_kill", 0)


def _cgroups(proc: Path) -> tuple[_Names, list[Path]]:
    """Ours and those above it, as far as they are mounted and account for memory."""
    paths: dict[str, Path] = {}
    for line in _text(proc / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), Path(path))
    names, own = (_V1, paths["memory"]) if "memory" in paths else (_V2, paths.get(""))
    # A later mount hides an earlier one in the same place.
    for line in reversed(_text(proc / "self/mountinfo").splitlines()):
        place, _, source = line.partition(" - ")
        fields = source.split(" ")
        kind, options = fields[0], fields[-1].split(",")
        is_v1_memory = kind == "cgroup" and "memory" in options
        is_wanted = is_v1_memory if names is _V1 else kind == "cgroup2"
        if not (own and is_wanted):
            continue
        top, mount = map(_unescaped, place.split()[3:5])
        if own.is_relative_to(top):
            below = own.relative_to(top)
            upwards = (mount / each for each in (below, *below.parents))
            return names, [each for each in upwards if _number(each / names.usage) is not None]
    return names, []


def _unescaped(field: str) -> Path:
    return Path(re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field))


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:  # this kernel, or this level of the tree, has no such file
        return ""


def _number(path: Path) -> int | None:
    word = _text(path).strip()
    return int(word) if word.isdecimal() else None


def _table(path: Path) -> dict[str, int]:
    rows = (line.partition(" ") for line in _text(path).splitlines())
    return {key: int(value) for key, _, value in rows if value.isdecimal()}
