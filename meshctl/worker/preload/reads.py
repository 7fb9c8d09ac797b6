"""Finding out which environment variables an import depends on."""

import contextlib
import os
import re
import sys
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

# Native code reads variables unseen. These are the families that it is known to read as it loads.
READ_BY_NATIVE_CODE = tuple(
    f"{family}_*"
    for family in "OMP GOMP KMP MKL OPENBLAS GOTO BLIS TF XLA GLOG GRPC ARROW RUST UCX".split()  # noqa: SIM905
)
_PREFIX = re.compile(r"[A-Z][A-Z0-9]+(_[A-Z0-9_]*)?")
_MAPPINGS = (os.__dict__["_Environ"].copy.__code__, os.environ.items().__iter__.__code__)


class _Value(str):
    """A variable's value, of which we can tell whether anything has kept it."""


@contextlib.contextmanager
def traced(read: set[str], written: set[str]) -> Iterator[None]:
    """Adds names to both sets. One that ends in a star stands for all that begin so.

    Many libraries go through all variables in search of their own. Such a scan counts as reading
    those that it keeps, and those that begin with any upper-case string that the scanner has.
    """
    kind: Any = type(os.environ)
    methods = ("__getitem__", "__iter__", "__setitem__", "__delitem__")
    get, iterate, put, remove = originals = [getattr(kind, name) for name in methods]
    scanned: list[tuple[str, weakref.ref[_Value]]] = []
    last_scan = (0, 0)

    def get_item(self: Any, key: Any) -> Any:
        caller = sys._getframe(1)
        if caller.f_code not in _MAPPINGS and _position(caller) != last_scan:
            read.add(os.fsdecode(key))
            return get(self, key)
        if isinstance(value := get(self, key), str):
            value = _Value(value)
            scanned.append((key, weakref.ref(value)))
        return value

    def scan(self: Any) -> Any:
        nonlocal last_scan
        scanner = sys._getframe(1)
        while scanner.f_globals.get("__name__") in ("os", "collections.abc") and scanner.f_back:
            scanner = scanner.f_back
        last_scan = _position(scanner)
        read.update(f"{prefix}*" for prefix in _prefixes(scanner))
        return iterate(self)

    def set_item(self: Any, key: Any, value: Any) -> None:
        put(self, key, value)
        written.add(os.fsdecode(key))

    def delete_item(self: Any, key: Any) -> None:
        written.add(os.fsdecode(key))
        remove(self, key)

    for name, method in zip(methods, (get_item, scan, set_item, delete_item), strict=True):
        setattr(kind, name, method)
    try:
        yield
    finally:
        for name, method in zip(methods, originals, strict=True):
            setattr(kind, name, method)
        read.update(name for name, value in scanned if value() is not None)


def _position(frame: FrameType) -> tuple[int, int]:
    """`dict(os.environ)` scans and gets within one instruction."""
    return id(frame.f_code), frame.f_lasti


def _prefixes(frame: FrameType) -> Iterator[str]:
    is_function = frame.f_locals is not frame.f_globals
    values = [*frame.f_code.co_consts, *(frame.f_locals.values() if is_function else ())]
    for code in [each for each in values if type(each) is type(frame.f_code)]:  # comprehensions
        values += code.co_consts
    values += [frame.f_globals.get(name) for name in frame.f_code.co_names]
    for value in values:
        for each in value if type(value) is tuple else [value]:
            if type(each) is str and _PREFIX.fullmatch(each):
                yield each
