"""SLURM's host lists: `gpu[01-03,07],login` and back."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from meshctl import text
from meshctl.errors import ConfigError

MAX_HOSTS = 65536
_MAX_QUOTED = 80  # characters of a bad list that its message repeats

_NAME = r"[A-Za-z0-9_.-]"
_ITEM = re.compile(rf"(?:{_NAME}|\[[0-9,-]+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")
_LAST_NUMBER = re.compile(r"(.*?)([0-9]{1,18})")


class _Range(NamedTuple):
    numbers: range
    digits: int  # to pad to with zeros: SLURM takes this from the lower bound


def expand(hostlist: str) -> list[str]:
    """The names in a host list, in its order."""

    def refuse(why: str) -> ConfigError:
        return ConfigError(f"bad host list {hostlist[:_MAX_QUOTED]!r}: {why}")

    def read_bracket(contents: str) -> list[_Range]:
        ranges = []
        for part in contents.split(","):
            match = _RANGE.fullmatch(part)
            if not match:
                raise refuse(f"{part!r} is not a number or a range such as 1-4")
            low, high = int(match[1]), int(match[2] or match[1])
            if low > high:
                raise refuse(f"the range {part} runs backwards")
            ranges.append(_Range(range(low, high + 1), digits=len(match[1])))
        return ranges

    leftover = _ITEM.sub("", hostlist).strip(", \t\n")
    if leftover:
        raise refuse("write names and ranges, such as gpu[01-04,07],login")
    hosts: list[str] = []
    for item in _ITEM.findall(hostlist):
        # Text and brackets alternate: rack[1-2]gpu[1-4] gives "rack", "1-2", "gpu", "1-4", "".
        pieces = re.split(r"[\[\]]", item)
        brackets = [read_bracket(contents) for contents in pieces[1::2]]
        # Count before spelling out, as a short list can name more hosts than memory holds.
        if len(hosts) + math.prod(map(_count, brackets)) > MAX_HOSTS:
            raise refuse(f"it names more than {MAX_HOSTS} hosts")
        choices = [[piece] for piece in pieces]
        choices[1::2] = [_spell_out(bracket) for bracket in brackets]
        hosts += map("".join, itertools.product(*choices))
    return hosts


def _count(bracket: list[_Range]) -> int:
    return sum(len(part.numbers) for part in bracket)


def _spell_out(bracket: list[_Range]) -> list[str]:
    return [str(number).zfill(part.digits) for part in bracket for number in part.numbers]


def fold(hosts: Iterable[str]) -> str:
    """A short host list for these names, sorted and without repeats."""
    by_prefix: dict[str, list[str]] = defaultdict(list)
    for host in sorted(set(hosts), key=lambda name: (text.natural(name), name)):
        match = _LAST_NUMBER.fullmatch(host)
        prefix, number = match.groups() if match else (host, "")
        by_prefix[prefix].append(number)
    items = []
    for prefix, numbers in by_prefix.items():
        if "" in numbers:  # a host whose name ends in no number
            items.append(prefix)
            numbers.remove("")
        if len(numbers) == 1:
            items.append(prefix + numbers[0])
        elif numbers:
            items.append(f"{prefix}[{ranges(numbers)}]")
    return ",".join(items)


def brief(names: Iterable[str], width: int = 60) -> str:
    """Folded names, cut short with a count where they would not fit."""
    names = set(names)
    folded = fold(names)
    if len(folded) <= width:
        return folded
    ending = f"... ({len(names)} hosts)"
    room = max(1, width - len(ending))
    # The cut may fall inside a number, and what is left of that would name another host.
    return folded[:room].rstrip("0123456789-") + ending


def ranges(numbers: list[str]) -> str:
    """`01-03,07` for 01, 02, 03 and 07. A number joins a range only if it is padded alike."""
    spans: list[tuple[str, str]] = []
    for number in numbers:
        if spans:
            low, high = spans[-1]
            successor = str(int(high) + 1).zfill(len(low))
            if number == successor:
                spans[-1] = (low, number)
                continue
        spans.append((number, number))
    return ",".join(low if low == high else f"{low}-{high}" for low, high in spans)
