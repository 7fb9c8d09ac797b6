"""What a host's watch finds while a run lasts."""

from typing import Literal

from msgspec import Struct

Response = Literal[
    "leave",  # the host is unfit: its replica moves at once, and it counts against the host
    "restart",  # contained: the workers that it fails start again in place
    "script",  # mostly the program's own fault, unless it recurs on one GPU
    "warn",  # nothing is done, but it may explain a failure
]


class Alarm(Struct, frozen=True, omit_defaults=True):
    code: str  # that of the like finding, or else "xid" or "memory-kill"
    response: Response
    message: str
    gpu: str | None = None  # its PCI address
    xid: int | None = None
