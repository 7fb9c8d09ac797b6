"""Starting our own modules as processes, with typed arguments.

A process declares its arguments as one NamedTuple of str, int and float. They travel as words, in
the order of the fields. A live agent may start a newer release's module, so add fields only at the
end, and with a default.
"""

import os
import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

A = TypeVar("A", bound=tuple[object, ...])


BOOT_FOLDER = os.path.join(os.path.dirname(os.path.realpath(__file__)), "worker", "boot")  # noqa: PTH118, PTH120


def command(
    module: str, arguments: Iterable[object] = (), python: str = "", flags: Sequence[str] = ()
) -> list[str]:
    """The command that runs `module`, safe from files of the same name in the working folder.

    Another `python` than ours can run only those in `meshctl.worker`, and the scribe.
    """
    start = [f"{BOOT_FOLDER}/meshctl_start.py"] if python else ["-P", "-m"]
    return [python or sys.executable, *flags, *start, module, *map(str, arguments)]


def parse(kind: type[A], words: Sequence[str]) -> A:
    """The arguments that `command` was given, from the words that follow the module's name."""
    types = kind.__annotations__.values()
    return kind(*(convert(word) for convert, word in zip(types, words, strict=False)))
