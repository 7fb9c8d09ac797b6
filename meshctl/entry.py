"""Starting our own modules as processes, with typed arguments.

A process declares its arguments as one NamedTuple of str, int and float. They travel as words, in
the order of the fields. A live agent may start a newer release's module, so add fields only at the
end, and with a default.
"""

import sys
from collections.abc import Iterable, Sequence
from typing import TypeVar

A = TypeVar("A", bound=tuple[object, ...])


def command(module: str, arguments: Iterable[object] = ()) -> list[str]:
    """The command that runs `module`, safe from files of the same name in the working folder."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def parse(kind: type[A], words: Sequence[str]) -> A:
    """The arguments that `command` was given, from the words that follow the module's name."""
    types = kind.__annotations__.values()
    return kind(*(convert(word) for convert, word in zip(types, words, strict=False)))
