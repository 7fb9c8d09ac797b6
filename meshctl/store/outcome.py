"""The file `outcome`: a run's end, for when the journal cannot take it.

Its space is reserved when the run is made, and it is written in place, so a full disk is no bar.
"""

import logging
import os
import time

import msgspec
from msgspec.structs import replace

from meshctl.store import events as ev
from meshctl.store.runfolder import OUTCOME_BYTES, RunFolder

log = logging.getLogger(__name__)


class _OutcomeFile(msgspec.Struct, frozen=True):
    version: int = 1
    ended: ev.Ended | None = None


def write(folder: RunFolder, ended: ev.Ended) -> None:
    """Long text is cut to fit. Raises OSError."""
    data = _fitted(ended).ljust(OUTCOME_BYTES)
    # Not truncated, which would give its space away. A run of release 0.1.0 has no such file yet.
    with os.fdopen(os.open(folder.outcome, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
        file.write(data)


def read(folder: RunFolder) -> ev.Ended | None:
    """None if no end has been written, or only a part of one. Raises OSError."""
    try:
        return msgspec.json.decode(folder.outcome.read_bytes(), type=_OutcomeFile).ended
    except FileNotFoundError:
        return None
    except (msgspec.DecodeError, UnicodeError) as error:
        log.warning("ignoring %s: %s", folder.outcome, error)
        return None


def _fitted(ended: ev.Ended) -> bytes:
    """The cause keeps its start, and the detail its end, where a traceback names the error."""
    when = ended.time or round(time.time(), 3)
    cause, detail = (text.encode(errors="replace").decode() for text in (ended.cause, ended.detail))
    while True:
        shortened = replace(ended, cause=cause, detail=detail, time=when)
        data = msgspec.json.encode(_OutcomeFile(ended=shortened))
        if len(data) <= OUTCOME_BYTES:
            return data
        if len(detail) > len(cause):
            detail = detail[len(detail) // 4 + 1 :]
        else:
            cause = cause[: len(cause) * 3 // 4]
