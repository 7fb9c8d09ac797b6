"""The Checkpointer: it saves into the vaults where there are any, and else straight to files."""

import contextlib
import functools
import math
import operator
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from meshctl.checkpoints import files, parts
from meshctl.checkpoints import folder as on_disk
from meshctl.checkpoints.folder import DamagedCheckpointError
from meshctl.checkpoints.ranks import Ranks
from meshctl.checkpoints.session import NoVaultError, VaultSession
from meshctl.errors import ConfigError, MeshError
from meshctl.worker import reports

_SOURCES = {"memory": "this host's memory", "peer": "a peer's memory"}


class Checkpointer:
    """Checkpoints that outlive a worker and its host, for the price of one copy in memory.

    Every rank makes one, and makes the same calls. The newest version reaches `folder`, as an
    ordinary torch.distributed.checkpoint, every `write_every` seconds and whenever the run or its
    allocation ends. The last `keep` stay there. Outside meshctl, each save writes the files.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, write_every: float = 600, keep: int = 3
    ) -> None:
        if "://" in str(folder):
            raise ConfigError(f"{folder} is a URL; give a folder that all hosts share")
        if not (isinstance(keep, int) and keep >= 1):
            raise ConfigError(f"keep is {keep!r}; give the number of checkpoints, at least 1")
        if not (isinstance(write_every, int | float) and write_every >= 0):
            raise ConfigError(f"write_every is {write_every!r}; give a number of seconds")
        self._folder = Path(folder).expanduser().resolve()
        self._write_every, self._keep = write_every, keep
        self._written_at = -math.inf  # on the monotonic clock
        self._saves_in_memory = VaultSession.is_possible()
        self._latest: int | None = None  # the step that was last saved, loaded or found
        self._is_saving = False

    @functools.cached_property
    def _ranks(self) -> Ranks:
        return Ranks()

    @functools.cached_property
    def _session(self) -> VaultSession | None:
        if not VaultSession.is_possible():
            return None
        return VaultSession(self._folder, self._keep, self._ranks)

    def save(self, state: dict[str, Any], step: int, *, write: bool = False) -> None:
        """Returns once `state` is copied. It takes whatever torch.distributed.checkpoint does.

        With `write`, this very version goes to the folder, for which an earlier write is awaited.
        """
        if self._is_saving:
            raise MeshError("save was called within a save; let a signal handler only set a flag")
        self._is_saving = True
        try:
            self._save(parts.unwrapped(state), _checked(step), write=write)
        finally:
            self._is_saving = False

    def _save(self, state: dict[str, Any], step: int, *, write: bool) -> None:
        self._warn_if_behind(step)
        if self._saves_in_memory and self._session:
            is_due = time.monotonic() - self._written_at >= self._write_every
            try:
                if self._session.save(state, step, is_due=is_due, must_write=write):
                    self._written_at = time.monotonic()
                return
            except NoVaultError as error:
                self._saves_in_memory = False
                self._warn(f"{error}. From now on, each save waits for its files")
        files.save(state, step, self._folder, self._keep, self._ranks)

    def _warn_if_behind(self, step: int) -> None:
        if self._latest is None and not self._ranks.rank:
            with contextlib.suppress(OSError):  # the write will tell of that
                self._latest = max(on_disk.steps_in(self._folder), default=0)
        if self._latest and step < self._latest:
            self._warn(
                f"step {step} is saved after step {self._latest}, but load takes the highest; "
                f"let the steps count on, or give the Checkpointer a new folder"
            )
        self._latest = step

    def load(self, state: dict[str, Any]) -> int | None:
        """Fill `state` in place from the newest whole version. Returns its step, or None."""
        began, damage = time.monotonic(), []
        newest_first = sorted(self._candidates(state), key=lambda each: -each[0])
        for step, where, attempt in newest_first:
            try:
                source = attempt() or "files"
            except DamagedCheckpointError as error:
                damage.append(f"step {step} in {where} cannot be used: {error}")
                self._warn(damage[-1])
                continue
            self._latest = step
            self._tell_of_the_load(step, source, time.monotonic() - began)
            return step
        if damage:
            raise MeshError(f"{damage[0]}, nor can any other; move {self._folder} to start afresh")
        return None

    def _candidates(
        self, state: dict[str, Any]
    ) -> Iterator[tuple[int, str, Callable[[], str | None]]]:
        """Each version's step, where it is, and what loads it. Those in memory come first."""
        folder, ranks, session = self._folder, self._ranks, self._session
        parts.check(state)
        if session:
            try:
                for whole in session.versions():
                    step = whole["version"]["step"]
                    yield step, "memory", functools.partial(session.load, state, whole)
            except MeshError as error:
                self._warn(f"checkpoints in memory cannot be looked for: {error}")
        steps, age = ranks.from_first(lambda: on_disk.survey(folder))
        self._written_at = time.monotonic() - age
        for step in steps:
            checkpoint = on_disk.path_of(folder, step)
            yield step, str(folder), functools.partial(files.load, state, checkpoint, ranks)

    def _tell_of_the_load(self, step: int, source: str, seconds: float) -> None:
        if not self._ranks.rank:
            where = _SOURCES.get(source) or on_disk.path_of(self._folder, step)
            print(f"meshctl: loaded step {step} from {where}", file=sys.stderr)
            if self._session:
                self._session.record_load(step, source, seconds)

    def _warn(self, text: str) -> None:
        if not self._ranks.rank:
            reports.warn(text)


def _checked(step: Any) -> int:
    with contextlib.suppress(TypeError):
        number = operator.index(step)
        if 0 <= number <= reports.MAX_STEP:
            return number
    raise ConfigError(f"the step is {step!r:.60}; give a whole number, from 0 up")
