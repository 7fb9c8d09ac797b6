"""Keeping our connections from the children that a program forks, as a DataLoader does.

A child's copy would keep a connection open after its parent's death, and could write into it.
"""

import os
import weakref
from typing import Protocol, TypeVar


class _Open(Protocol):
    def fileno(self) -> int: ...


F = TypeVar("F", bound=_Open)

_withheld: "weakref.WeakSet[_Open]" = weakref.WeakSet()


def withhold(file: F) -> F:
    _withheld.add(file)
    return file


def _blank_in_child() -> None:
    """Point the descriptors at /dev/null.

    If they were closed, their objects would later close numbers that have been given out again.
    """
    nothing = os.open(os.devnull, os.O_RDWR)
    for file in list(_withheld):
        if file.fileno() >= 0:
            os.dup2(nothing, file.fileno(), inheritable=False)
    os.close(nothing)
    _withheld.clear()


os.register_at_fork(after_in_child=_blank_in_child)
