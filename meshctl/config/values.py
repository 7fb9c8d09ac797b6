"""Readers of single values. Each takes the text as typed, and raises ValueError with the fix."""

import math
import os
import re
from pathlib import Path

MAX_HOSTS = 16384

_MAX_PER_HOST = 1024
_MAX_NAME_BYTES = 100
_MAX_SIZE_CHARACTERS = 20  # keeps a size from overflowing a float

_MINUTE = 60
_HOUR = 60 * _MINUTE
_DAY = 24 * _HOUR
_MAX_SECONDS = 366 * _DAY
_UNIT_SPELLINGS = {
    0.001: "ms msec millisecond milliseconds",
    1: "s sec secs second seconds",
    _MINUTE: "m min mins minute minutes",
    _HOUR: "h hr hrs hour hours",
    _DAY: "d day days",
}
_SECONDS_IN = {
    unit: seconds for seconds, units in _UNIT_SPELLINGS.items() for unit in units.split()
}
_MEBIBYTES_IN = {"K": 1 / 1024, "M": 1, "G": 1024, "T": 1024 * 1024}
_MEGABITS_IN_A_GIGABIT = 1000

_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_NUMBER_AND_UNIT = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def boolean(value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[value.lower()]


def count(value: str) -> int:
    """A whole number, which may be written `+8`, `1_000` or `8.0`."""
    if not re.fullmatch(r"\+?[0-9][0-9_]{0,11}(\.0*)?", value):
        raise ValueError("expected a whole number, 0 or more")
    return int(value.partition(".")[0].replace("_", ""))


def positive(value: str) -> int:
    try:
        if number := count(value):
            return number
    except ValueError:
        pass
    raise ValueError("expected a whole number, 1 or more")


def positive_or_auto(value: str) -> int | None:
    if value.lower() == "auto":
        return None
    try:
        number = positive(value)
        if number <= _MAX_PER_HOST:
            return number
    except ValueError:
        pass
    raise ValueError(f"expected auto, or a whole number from 1 to {_MAX_PER_HOST}")


def duration(value: str) -> float:
    """Seconds for `90`, `1.5m`, `1h30m` or `01:30:00`."""
    value = value.lower()
    parts = _NUMBER_AND_UNIT.findall(value)
    leftover = _NUMBER_AND_UNIT.sub("", value)
    if re.fullmatch(_NUMBER, value):
        seconds = float(value)
    elif clock := re.fullmatch(r"([0-9]+):([0-5][0-9]):([0-5][0-9])", value):
        seconds = int(clock[1]) * _HOUR + int(clock[2]) * _MINUTE + int(clock[3])
    elif parts and not leftover and all(unit in _SECONDS_IN for _, unit in parts):
        seconds = sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)
    else:
        raise ValueError("expected a duration such as 500ms, 10s, 5m or 1h30m")
    if not 0 < seconds <= _MAX_SECONDS:
        raise ValueError("expected a duration above zero and within a year")
    return seconds


def duration_or_off(value: str) -> float | None:
    return None if value.lower() in ("off", "never", "false", "no", "0") else duration(value)


def gbps(value: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([GgMm])(?:bps|b/s|bit/s|bit|b)?)?", value)
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError("expected gigabits a second, such as 350 or 350 Gb/s")
    number, prefix = float(match[1]), match[2]
    return number / _MEGABITS_IN_A_GIGABIT if prefix in ("M", "m") else number


def memory(value: str) -> str:
    """A size as sbatch takes it. SLURM's K, M, G and T are binary, and a bare number is in M."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([KMGT])(?:I?B|I)?)?", value.upper())
    if not match or len(value) > _MAX_SIZE_CHARACTERS:
        raise ValueError("expected a size such as 512M or 64G")
    number, unit = float(match[1]), match[2] or ""
    if number.is_integer():
        return f"{int(number)}{unit}"
    mebibytes = number * _MEBIBYTES_IN[unit or "M"]
    return f"{math.ceil(mebibytes)}M"  # sbatch takes no fractions


def name(value: str) -> str:
    """A run's name, which also names its folder and its SLURM job."""
    for character in value:
        if not character.isprintable():
            raise ValueError(f"a name cannot hold the unprintable {character!r}; remove it")
    fits = 1 <= len(value.encode()) <= _MAX_NAME_BYTES
    if not fits or re.search(r"[/\\%]", value) or value.startswith((".", "-")):
        raise ValueError(
            f"a name has 1 to {_MAX_NAME_BYTES} bytes of printable text, "
            "no /, \\ or %, and no . or - in front"
        )
    return value


def allocation(value: str) -> str:
    if not re.fullmatch(r"new|current|[0-9]+", value.lower()):
        raise ValueError("expected new, current or a job id")
    return value.lower()


def device_filter(value: str) -> str:
    entry = r"[\w.-]+(:[0-9]*){0,3}"
    value = re.sub(r"\s*,\s*", ",", value)
    if not re.fullmatch(rf"\^?=?{entry}(,{entry})*,?", value, flags=re.ASCII):
        raise ValueError("expected NCCL_IB_HCA's syntax, such as =mlx5_0,mlx5_1:1 or ^mlx5_bond")
    return value


def path(value: str) -> str:
    """One path of a file system, refusing what would be taken literally though not meant so."""
    mistakes = {
        r"^\w+://": "only a mounted file system can be checked",
        r"\$\w": "write a variable as ${NAME}",
        r"\{run_dir\}": "the run's folder is checked anyway, so leave it out",
        r"[*?]": "patterns are not expanded; name the folder above",
        r",\s*[/~.]": "give several paths as a list, such as [/data, /scratch]",
    }
    for pattern, fix in mistakes.items():
        if re.search(pattern, value):
            raise ValueError(fix)
    return value


def absolute(value: str, base: Path) -> str:
    """A path with `~` expanded, and taken from `base` if it is relative. Symlinks stay."""
    return os.path.normpath(base / os.path.expanduser(value))  # noqa: PTH111
