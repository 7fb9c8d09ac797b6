"""SLURM's host lists: `gpu[01-03,07],login` and back."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable

from meshctl import text
from meshctl.errors import ConfigError

MAX_HOSTS = 65536

_NAME = r"[A-Za-z0-9_.-]"
_ITEM = re.compile(rf"(?:{_NAME}|\[[0-9,-]+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})")


def expand(hostlist: str) -> list[str]:
    """The names in a host list, in its order."""

    def refuse(why: str) -> ConfigError:
        return ConfigError(f"bad host list {hostlist[:80]!r}: {why}")

    def spans(brackets: str) -> list[tuple[range, int]]:
        found = []
        for part in brackets.split(","):
            if not (match := _RANGE.fullmatch(part)):
                raise refuse(f"{part!r} is not a number or a range such as 1-4")
            low, high = int(match[1]), int(match[2] or match[1])
            if low > high:
                raise refuse(f"the range {part} runs backwards")
            found.append((range(low, high + 1), len(match[1])))
        return found

    if _ITEM.sub("", hostlist).strip(", \t\n"):
        raise refuse("write names and ranges, such as gpu[01-04,07],login")
    hosts: list[str] = []
    for item in _ITEM.findall(hostlist):
        pieces = re.split(r"[][]", item)
        numbers = [spans(piece) for piece in pieces[1::2]]
        if len(hosts) + math.prod(sum(len(r) for r, _ in n) for n in numbers) > MAX_HOSTS:
            raise refuse(f"it names more than {MAX_HOSTS} hosts")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [[f"{i:0{width}}" for span, width in n for i in span] for n in numbers]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def fold(hosts: Iterable[str]) -> str:
    """A short host list for these names, sorted and without repeats."""
    numbers: dict[str, list[str]] = defaultdict(list)
    for host in sorted(set(hosts), key=lambda name: (text.natural(name), name)):
        match = _LAST_NUMBER.fullmatch(host)
        prefix, number = match.groups() if match else (host, "")
        numbers[prefix].append(number)
    items = []
    for prefix, found in numbers.items():
        if "" in found:
            items.append(prefix)
            found.remove("")
        if found:
            items.append(prefix + (found[0] if len(found) == 1 else f"[{_ranges(found)}]"))
    return ",".join(items)


def _ranges(numbers: list[str]) -> str:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and number == f"{int(runs[-1][1]) + 1:0{len(runs[-1][0])}}":
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ",".join(low if low == high else f"{low}-{high}" for low, high in runs)
