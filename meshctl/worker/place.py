"""A worker's place in its replica's world. Scripts and launchers overwrite torchrun's variables."""

import os
from typing import NamedTuple

from meshctl import entry, variables


class Place(NamedTuple):
    rank: int
    world: int
    local_rank: int
    procs: int  # on this host
    nodes: int
    address: str  # of the store
    port: int
    run: str  # its TORCHELASTIC_RUN_ID

    def __str__(self) -> str:
        return " ".join(map(str, self))


def own() -> Place | None:
    words = os.environ.get(variables.PLACE)
    return entry.parse(Place, words.split()) if words else None


def withhold_from_children() -> None:
    """This process trains, so a launcher or a world that it starts is its own affair."""
    os.environ.pop(variables.PLACE, None)
