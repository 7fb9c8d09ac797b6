"""Small pieces of wording that messages share."""

import re
from collections.abc import Iterable

_MAX_CHOICES = 12  # that a message lists


def natural(name: str) -> list[str | int]:
    """A sort key that puts `gpu9` before `gpu10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"([0-9]+)", name))]


def count(number: int, noun: str) -> str:
    return f"{number} {noun}" + ("" if number == 1 else "s")


def duration(seconds: float) -> str:
    seconds = max(0, seconds)  # two hosts' clocks can differ
    if seconds < 60:
        return f"{seconds:.1f}s"
    minutes, rest = divmod(int(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours >= 48:
        return f"{hours // 24}d{hours % 24:02}h"
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{rest:02}s"


def precise_duration(seconds: float) -> str:
    """For the time of a step."""
    if seconds < 0.9995:  # any more would round to 1000 ms, and print as 1e+03
        return f"{1000 * seconds:.3g}ms"
    return f"{seconds:.2f}s" if seconds < 10 else duration(seconds)


def size(nbytes: int) -> str:
    for unit, scale in (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if nbytes >= scale:
            return f"{nbytes / scale:.4g} {unit}"
    return f"{nbytes} B"


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest choice, or else the list."""
    import difflib

    known = sorted(choices)
    if near := difflib.get_close_matches(word, known, n=1):
        return f"did you mean {near[0]!r}?"
    more = ", ..." if len(known) > _MAX_CHOICES else ""
    return "choose from " + ", ".join(known[:_MAX_CHOICES]) + more
