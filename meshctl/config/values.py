"""Readers of single values. Each takes the text as typed, and raises ValueError with the fix."""

import math
import re

MAX_HOSTS = 16384

_UNITS = {
    word: seconds
    for seconds, words in {
        0.001: "ms msec millisecond milliseconds",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for word in words.split()
}
_NUMBER = r"(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)"
_PART = re.compile(rf"({_NUMBER})\s*([a-z]+)\s*")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def boolean(value: str) -> bool:
    if value.lower() not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[value.lower()]


def count(value: str) -> int:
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
        if (number := positive(value)) <= 1024:
            return number
    except ValueError:
        pass
    raise ValueError("expected auto, or a whole number from 1 to 1024")


def duration(value: str) -> float:
    """Seconds for `90`, `1.5m`, `1h30m` or `01:30:00`."""
    value = value.lower()
    parts = _PART.findall(value)
    if re.fullmatch(_NUMBER, value):
        seconds = float(value)
    elif clock := re.fullmatch(r"([0-9]+):([0-5][0-9]):([0-5][0-9])", value):
        seconds = int(clock[1]) * 3600 + int(clock[2]) * 60 + int(clock[3])
    elif parts and not _PART.sub("", value) and all(unit in _UNITS for _, unit in parts):
        seconds = sum(float(number) * _UNITS[unit] for number, unit in parts)
    else:
        raise ValueError("expected a duration such as 500ms, 10s, 5m or 1h30m")
    if not 0 < seconds <= 366 * 86400:
        raise ValueError("expected a duration above zero and within a year")
    return seconds


def duration_or_off(value: str) -> float | None:
    return None if value.lower() in ("off", "never", "false", "no", "0") else duration(value)


def gbps(value: str) -> float:
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([GgMm])(?:bps|b/s|bit/s|bit|b)?)?", value)
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError("expected gigabits a second, such as 350 or 350 Gb/s")
    return float(match[1]) / (1000 if match[2] in ("M", "m") else 1)


def memory(value: str) -> str:
    """A size as sbatch takes it. SLURM's K, M, G and T are binary, and a bare number is in M."""
    match = re.fullmatch(rf"({_NUMBER})\s*(?:([KMGT])(?:I?B|I)?)?", value.upper())
    if not match or len(value) > 20:
        raise ValueError("expected a size such as 512M or 64G")
    number, unit = float(match[1]), match[2] or ""
    if number.is_integer():
        return f"{int(number)}{unit}"
    return f"{math.ceil(number * 1024 ** ('KMGT'.index(unit or 'M') - 1))}M"


def name(value: str) -> str:
    if not value.isprintable() or re.search(r"[/\\%]|^[.-]|^$", value) or len(value.encode()) > 100:
        raise ValueError(
            "a name has 1 to 100 bytes of printable text, no /, \\ or %, and no . or - in front"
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
