"""One start of a replica, as it saves into the vaults and loads from them."""

import contextlib
import os
import secrets
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

from meshctl import variables
from meshctl.checkpoints import files
from meshctl.checkpoints.folder import WRITE_SECONDS, DamagedCheckpointError
from meshctl.checkpoints.line import VaultLine
from meshctl.checkpoints.parts import Flattened, Layout, MappedPart, Marks
from meshctl.checkpoints.ranks import Ranks
from meshctl.checkpoints.reader import MemoryReader
from meshctl.errors import ConfigError, MeshError
from meshctl.worker import reports

_ANSWER_SECONDS = 120
_WRITING_POLL_SECONDS = 0.05

Version = dict[str, Any]  # the fields of `remote.vaults.Version`


class NoVaultError(MeshError):
    """All ranks raise it together."""


class _Busy(NamedTuple):
    """What holds for any of the ranks."""

    is_lost: int  # its vault is gone, or had no room for the last save
    is_copying: int
    copy_failed: int
    is_writing: int


def _absolute(variable: str) -> str:
    folders = filter(None, os.environ.get(variable, "").split(os.pathsep))
    return os.pathsep.join(str(Path(folder).absolute()) for folder in folders)


class VaultSession:
    """All ranks make the same calls, and so agree on which versions are copied and kept."""

    def __init__(self, folder: Path, keep: int, ranks: Ranks) -> None:
        self._ranks = ranks
        self._line: VaultLine | None = None
        restarts = int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))
        self._common = {
            "folder": str(folder),
            "replica": int(os.environ["REPLICA_GROUP_ID"]),
            "session": ranks.from_first(lambda: f"{restarts:09}-{time.time_ns()}"),
            "ranks": ranks.count,
            "keep": keep,
            "python": [sys.executable, *map(_absolute, ("PYTHONPATH", "LD_LIBRARY_PATH"))],
        }
        self._saves = 0
        self._was_to_write = False  # the last save
        self._layout: Layout | None = None
        self._newest: Version | None = None
        self._copying: Version | None = None
        self._copied: Version | None = None  # the newest that would outlive any one host

    @staticmethod
    def is_possible() -> bool:
        return {variables.VAULT, "REPLICA_GROUP_ID"} <= os.environ.keys()

    def _ask(self, what: str, timeout: float = _ANSWER_SECONDS, **fields: object) -> Any:
        """The vault's answer. If descriptors come with it, a tuple of the answer and those."""
        try:
            if not self._line:
                line = VaultLine.to_the_vault()
                line.ask("attach", timeout, version=self._version(0), rank=self._ranks.rank)
                self._line = line
            answer, fds = self._line.ask(what, timeout, (), **fields)
        except OSError as error:
            self._line = self._layout = None
            raise MeshError(f"the vault of rank {self._ranks.rank} is gone: {error}") from None
        return (answer, *fds) if fds else answer

    def _version(self, step: int) -> Version:
        return {**self._common, "serial": self._saves, "step": step}

    # Saving

    def save(self, state: dict[str, Any], step: int, *, is_due: bool, must_write: bool) -> bool:
        """Returns whether this version is being written to the folder."""
        flat = Flattened(state)
        has_changed = not self._layout or self._layout.shape != flat.shape
        is_due = is_due and self._ranks.rank == 0  # only rank 0's clock counts
        busy, (has_changed, is_due, must_write) = self._agree(step, has_changed, is_due, must_write)
        while must_write and busy.is_writing and not busy.is_lost:
            time.sleep(_WRITING_POLL_SECONDS)
            busy, _ = self._agree(step)
        if has_changed or busy.is_lost:
            self._plan(flat)
        self._saves += 1
        version = self._version(step)
        is_due = is_due or (self._was_to_write and bool(busy.is_lost))
        self._was_to_write = write = must_write or (is_due and not busy.is_writing)
        if busy.is_lost:
            self._copying = None  # that version may lack a part
        if not busy.is_copying:
            if self._copying and not busy.copy_failed:
                self._copied = self._copying
            self._copying = version
        try:
            self._store(flat, version, write=write)
        except ConfigError:  # the script's own
            raise
        except MeshError as error:
            self._layout = None  # so that all ranks reserve their memory anew
            reports.warn(f"step {step} was not saved: {error}")
        else:
            self._newest = version
        return write

    def _agree(self, step: int, *wishes: bool) -> tuple[_Busy, list[bool]]:
        """The one collective of a save. After it, every rank has finished the save before.

        Each flag of the result, `wishes` among them, is true if it is so on any rank.
        """
        own = _Busy(is_lost=True, is_copying=False, copy_failed=False, is_writing=False)
        if self._layout:
            with contextlib.suppress(MeshError):
                own = _Busy(False, *self._ask("status"))
        highest, negated_lowest, *flags = self._ranks.highest(step, -step, *own, *wishes)
        lowest = -negated_lowest
        if highest != lowest:
            raise MeshError(f"the ranks save steps {lowest} and {highest}; all must give the same")
        return _Busy(*flags[: len(own)]), [*map(bool, flags[len(own) :])]

    def _plan(self, flat: Flattened) -> None:
        self._layout = None
        layout = Layout(flat, self._ranks)
        sizes = self._ranks.share(lambda: layout.marks(layout.objects(flat)).objects)
        try:
            hosts = self._ranks.share(lambda: self._ask("reserve", nbytes=sizes[self._ranks.rank]))
            self._ranks.share(lambda: self._ask("confirm", leader=hosts[0]))
        except MeshError as error:
            raise NoVaultError(str(error)) from None
        self._layout = layout

    def _store(self, flat: Flattened, version: Version, *, write: bool) -> None:
        layout = self._layout
        assert layout
        objects = layout.objects(flat)
        marks = layout.marks(objects)
        _, slot = self._ask("take", nbytes=marks.objects, spare=[self._copied, self._newest])
        try:
            layout.fill(slot, flat, objects)
        finally:
            os.close(slot)
        copy = version is self._copying
        self._ask("commit", version=version, marks=marks, copy=copy, write=write, safe=self._copied)

    # Loading

    def versions(self) -> list[dict[str, Any]]:
        """Those that are whole, as `remote.vaults.Whole`, the newest first."""
        return self._ranks.from_first(lambda: list(self._ask("locate")))

    def load(self, state: dict[str, Any], whole: dict[str, Any]) -> str:
        """Returns "memory" if every rank's own part was on its host, and otherwise "peer"."""
        ranks, version = self._ranks, whole["version"]
        reading = ranks.from_first(lambda: secrets.token_hex(8))
        was_local: dict[int, bool] = {}

        def fetch(rank: int, ranges: list[tuple[int, int]]) -> MappedPart:
            part = {"version": version, "rank": rank, "holders": whole["holders"][rank]}
            try:
                was_local[rank], fd = self._ask(
                    "read", WRITE_SECONDS, **part, ranges=ranges, reading=reading
                )
            except MeshError as error:
                raise DamagedCheckpointError(str(error)) from None
            return MappedPart(fd, whole["marks"][rank])

        first = Marks(*whole["marks"][0])
        metadata = ranks.from_first(lambda: fetch(0, [(first.contents, first.metadata)]).metadata())
        reader = MemoryReader(metadata, whole["marks"], fetch)
        files.load_from(reader, state, f"step {version['step']}", ranks)
        self._copied = self._newest = version
        self._copying = None
        (is_remote,) = ranks.highest(not was_local.get(ranks.rank, True))
        return "peer" if is_remote else "memory"

    def record_load(self, step: int, source: str, seconds: float) -> None:
        with contextlib.suppress(MeshError):
            self._ask("loaded", step=step, source=source, seconds=round(seconds, 3))
