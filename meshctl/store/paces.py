"""Each rank's step time. It is beside the journal, which must not grow with ranks and steps."""

import logging

import msgspec
from msgspec import Struct

from meshctl.process_log import tolerate
from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

VERSION = 1


class RankPace(Struct, frozen=True):
    """Seconds of a step, on the host that it was last on."""

    replica: int
    rank: int
    host: str
    step: float
    busy: float | None  # what it does not spend waiting for other ranks, where that is timed
    loading: float  # the part of that in its data loader


class _PacesFile(Struct, frozen=True):
    version: int
    ranks: list[RankPace]


def write(folder: RunFolder, ranks: list[RankPace]) -> None:
    atomic.replace(folder.path / "paces.json", msgspec.json.encode(_PacesFile(VERSION, ranks)))


def read(folder: RunFolder) -> list[RankPace]:
    """Empty if the run has no such file, or a damaged one."""
    errors = OSError, UnicodeError, msgspec.DecodeError
    with tolerate(log, "read the ranks' step times", *errors, level=logging.INFO):
        return msgspec.json.decode((folder.path / "paces.json").read_bytes(), type=_PacesFile).ranks
    return []
