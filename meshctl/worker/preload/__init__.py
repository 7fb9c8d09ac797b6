"""Importing a script's libraries ahead of its next start.

A worker records what it imports (`recorder`). A *template* is a fork of the fork server that makes
those imports again, in the same order, and then forks workers in its turn (`template`). It stops
short of the first import that a fork could not inherit (`hazards`).
"""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import TypedDict

MAX_IMPORTS = 400

Stamp = tuple[int, int]  # a file's time of change and its size


class Import(TypedDict):
    """One import of a library that was not made by another library's import."""

    module: str
    changed: list[str]  # the variables that the script had set or removed by then
    folders: list[str]  # that it had added to sys.path by then


class Record(TypedDict):
    """What a worker did up to its second step. It names variables, and never has their values."""

    args: list[str]
    imports: list[Import]
    files: dict[str, Stamp]  # the user's, which led to those imports
    sets: list[str]  # every variable that it set or removed


def matching(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """Those of the variables' names that are among `patterns`, which may end in a star."""
    exact = set(patterns)
    wild = [pattern for pattern in exact if pattern.endswith("*")]
    return sorted(n for n in names if n in exact or any(fnmatchcase(n, each) for each in wild))
