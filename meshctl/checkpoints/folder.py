"""The folder of checkpoints: their names, checksums, and how one comes and goes. No torch."""

import contextlib
import json
import math
import os
import re
import secrets
import shutil
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from meshctl.errors import MeshError

WRITE_SECONDS = 3600  # for all of one checkpoint's files

_VERSION = 1
_NOTE = "meshctl.json"
_PIECE = 16 << 20


class DamagedCheckpointError(MeshError):
    """Another may still be good."""


def path_of(folder: Path, step: int) -> Path:
    return folder / f"step-{step:09}"


def steps_in(folder: Path) -> list[int]:
    """The newest first. Only a folder that is not there is empty: other errors are raised."""
    try:
        names = [path.name for path in folder.iterdir()]
    except FileNotFoundError:
        return []
    ours = (name for name in names if re.fullmatch("step-[0-9]{9,}", name))
    steps = {int(name.removeprefix("step-")) for name in ours}
    return sorted((step for step in steps if path_of(folder, step).name in names), reverse=True)


def survey(folder: Path) -> tuple[list[int], float]:
    """Its steps, and the age of the newest in seconds."""
    steps = steps_in(folder)
    written_at = path_of(folder, steps[0]).stat().st_mtime if steps else -math.inf
    return steps, max(0, time.time() - written_at)


def new_draft(folder: Path, step: int) -> Path:
    """Where a checkpoint is until it is whole."""
    return folder / f".{path_of(folder, step).name}.{secrets.token_hex(8)}"


def checksum(file: Path) -> int:
    crc = 0
    with file.open("rb") as stream:
        while piece := stream.read(_PIECE):
            crc = zlib.crc32(piece, crc)
    return crc


def checksums_of_rank(draft: Path, rank: int) -> dict[str, int]:
    """Of the files that torch.distributed.checkpoint has written for it."""
    return {file.name: checksum(file) for file in draft.glob(f"__{rank}_*.distcp")}


def publish(
    draft: Path, step: int, checksums: Mapping[str, int], keep: int, save: str = ""
) -> None:
    """Give the draft its name, and remove older ones. `save` tells two saves of one step apart."""
    folder, final = draft.parent, path_of(draft.parent, step)
    sums = {**checksums, ".metadata": checksum(draft / ".metadata")}
    with (draft / _NOTE).open("w") as note:
        json.dump({"version": _VERSION, "save": save, "crc32": sums}, note)
        note.flush()
        os.fsync(note.fileno())
    if final.exists() and not _is_ours(final):
        final.rename(f"{final}.before-{secrets.token_hex(4)}")
    replaced = _set_aside(folder, step)
    draft.rename(final)
    older = [each for each in steps_in(folder) if each < step and _is_ours(path_of(folder, each))]
    abandoned = [each for each in folder.glob(".step-*") if _is_abandoned(each)]
    for path in (replaced, *abandoned, *(_set_aside(folder, each) for each in older[keep - 1 :])):
        shutil.rmtree(path, ignore_errors=True)


def _is_ours(checkpoint: Path) -> bool:
    return (checkpoint / _NOTE).exists()


def _set_aside(folder: Path, step: int) -> Path:
    """Hide a checkpoint before it is removed, so that nobody finds half of it."""
    aside = new_draft(folder, step)
    with contextlib.suppress(FileNotFoundError):
        path_of(folder, step).rename(aside)
    return aside


def _is_abandoned(draft: Path) -> bool:
    with contextlib.suppress(FileNotFoundError):
        return time.time() - draft.stat().st_mtime > WRITE_SECONDS
    return False


def has_save(folder: Path, step: int, save: str) -> bool:
    with contextlib.suppress(MeshError, OSError):
        return _read_note(path_of(folder, step)).get("save") == save
    return False


def verify(checkpoint: Path, rank: int, ranks: int) -> None:
    """This rank's share of the files. Those of other writers have no checksums, and pass."""
    if not (checkpoint / ".metadata").exists():
        raise DamagedCheckpointError("it has no .metadata")
    for name, expected in sorted(_read_note(checkpoint).get("crc32", {}).items())[rank::ranks]:
        try:
            is_intact = checksum(checkpoint / name) == expected
        except FileNotFoundError:
            raise DamagedCheckpointError(f"{name} is missing") from None
        if not is_intact:
            raise DamagedCheckpointError(f"{name} fails its checksum")


def _read_note(checkpoint: Path) -> dict[str, Any]:
    try:
        note = dict(json.loads((checkpoint / _NOTE).read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise DamagedCheckpointError(f"{_NOTE} is unreadable") from None
    if note.get("version") != _VERSION:
        raise MeshError(f"{checkpoint} was written by a later release; upgrade meshctl")
    return note
