"""What `ps` and `top` show of a worker. Where /proc refuses a change, the old title stays."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

from meshctl import system
from meshctl.worker import place

_NAME_BYTES = 15  # that the kernel keeps
_MAX_BLANKS = 128  # that may pad a command line
_ARG_START = 45  # among the fields of /proc/self/stat after the name; arg_end is the next


def show(args: list[str]) -> None:
    """Show this process as `python -X replica0.rank1 ARGS`.

    Python ignores an unknown -X, so a script may still start itself again by its command line.
    """
    replica, role = _role(args)
    name = f"replica{replica}.{role}" if replica else role
    set_name(name if len(name) <= _NAME_BYTES else f"r{replica}.{role}")
    flags = itertools.takewhile(_is_users_flag, sys.orig_argv[1:])
    set_command([sys.executable, *flags, "-X", name], args)


def _role(args: list[str]) -> tuple[str, str]:
    """Its replica, if it has one, and what it is there. The store has rank 0's variables."""
    replica, own = os.environ.get("REPLICA_GROUP_ID", ""), place.own()
    if args[:2] == ["-m", f"{__package__}.store"]:
        return replica, "store"
    return (replica, f"rank{own.rank}") if own else ("", "meshctl")


def _is_users_flag(word: str) -> bool:
    """False for the word with which `entry.command` begins to name our module."""
    return word not in ("-P", "-m") and not word.endswith("meshctl_start.py")


def set_name(name: str) -> None:
    with contextlib.suppress(OSError):
        system.name_process(name)


def set_command(words: list[str], later_words: list[str] | None = None) -> None:
    """Overwrite the command line that the process started with, of which Python has a copy.

    What does not fit is cut, as the environment comes next in memory. Any blanks that are needed
    go before `later_words`.
    """
    head = b"\0".join(map(os.fsencode, words))
    rest = b"".join(b"\0" + os.fsencode(word) for word in later_words or ())
    with contextlib.suppress(OSError, ValueError):
        fields = Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()
        start, end = map(int, fields[_ARG_START : _ARG_START + 2])
        room = end - start
        blanks = room - len(head + rest) - 1
        if 0 <= blanks <= _MAX_BLANKS:
            line = head + b" " * blanks + rest + b"\0"
        else:  # if the last byte is not NUL, Linux shows one string, up to the first NUL
            line = ((head + rest).replace(b"\0", b" ")[: room - 2] + b"\0").ljust(room)
        with Path("/proc/self/mem").open("r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), line[:room], start)
