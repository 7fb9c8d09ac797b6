"""A run is a folder on the shared file system. This module knows its layout."""

import logging
import os
import re
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from meshctl import text, variables
from meshctl.errors import ConfigError
from meshctl.process_log import tolerate
from meshctl.store import atomic

if TYPE_CHECKING:  # a run's guard needs only the paths, and starts while the agents do
    from meshctl.config.spec import Plan

log = logging.getLogger(__name__)

OUTCOME_BYTES = 4096
_NO_OUTCOME = b'{"version":1}'.ljust(OUTCOME_BYTES)
_ACTOR, _ENDED = "proc", "ended"
_STAMP = "%Y%m%d-%H%M%S"  # how a run folder's name begins, in UTC
_DELETED_SECONDS = 5  # for which a folder must stay missing


class DamagedRunError(ConfigError):
    """A run's plan cannot be read."""


def home() -> Path:
    return Path(os.environ.get(variables.HOME) or "~/.meshctl").expanduser().resolve()


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._device: int | None = None  # on which the folder was first seen
        self.plan_file = path / "run.json"
        self.outcome = path / "outcome"
        self.key = path / "key.pem"
        self.journal = path / "events.jsonl"
        self.lease = path / "lease"  # there while an owner holds the run
        self.ended = path / _ENDED  # tells agents that nobody can reach to go
        self.epochs = path / "epochs"
        self.hosts = path / "hosts"
        self.logs = path / "logs"
        self.code = path / "code"  # the snapshot
        self.revisions = path / "revisions"  # the snapshots that updates took
        self.queued_update = path / "update.json"
        self.imports = path / "imports.json"  # what a worker imported, for spares to preload
        self.check_progress = path / "checks" / "progress"

    @property
    def id(self) -> str:
        """A name that finds this very run, even when there are newer ones."""
        return f"{self.path.parent.name}/{self.path.name}"

    @property
    def home(self) -> Path:
        return self.path.parents[2]

    def snapshot(self, revision: str) -> Path:
        """By the revision's id, which is empty for the one that the run was submitted with."""
        return self.revisions / revision if revision else self.code

    def agent_file(self, job: str, host: str) -> Path:
        return self.hosts / f"{job}.{host}.json"

    def log(self, process: str, subject: str = "") -> Path:
        """The log of one of our own processes. `subject` is its host, where it has one."""
        return self.logs / (f"{process}.{subject}.log" if subject else f"{process}.log")

    def actor_log(self, key: str) -> Path:
        return self.log(_ACTOR, key.rstrip("."))

    def mesh_file(self, mesh: str) -> Path:
        """Where a mesh's processes are, once some have been started again."""
        return self.path / "meshes" / f"{mesh}.json"

    def worker_log(self, replica: int, rank: int, host: str) -> Path:
        return self.logs / f"replica{replica}.rank{rank}.{host}.log"

    def report(self, number: int) -> Path:
        return self.path / "checks" / f"{number}.json"

    def plan(self) -> "Plan":
        import msgspec

        from meshctl.config.spec import PLAN_VERSION, Plan

        try:
            data = self.plan_file.read_bytes()
            self._note_device()
            if msgspec.json.decode(data)["version"] > PLAN_VERSION:
                raise ConfigError(f"{self.path} was made by a newer meshctl; upgrade to read it")
            return msgspec.json.decode(data, type=Plan)
        except (OSError, KeyError, TypeError, UnicodeError, msgspec.DecodeError) as error:
            raise DamagedRunError(f"cannot read the run in {self.path}: {error}") from None

    def created_at(self) -> float:
        """To the second, from the folder's name. Now, if it was given another."""
        try:
            stamp = self.path.name.rpartition("-")[0]
            return datetime.strptime(stamp, _STAMP).replace(tzinfo=UTC).timestamp()
        except ValueError:
            return time.time()

    def is_deleted(self) -> bool:
        """Whether the run is gone from a disk that is still mounted. Raises OSError.

        False unless this object has seen the run, in `plan` or in an earlier call.
        """
        if _device_of(self.plan_file) is not None:
            self._note_device()
            return False
        devices = map(_device_of, (self.path, *self.path.parents))
        nearest = next((device for device in devices if device is not None), None)
        return self._device is not None and nearest == self._device

    def _note_device(self) -> None:
        if self._device is None:
            self._device = _device_of(self.path)

    def has_only_local_jobs(self) -> bool:
        """For a run whose plan cannot say. False if its folder cannot either."""
        with tolerate(log, "list the run's jobs", OSError):
            return any(self.path.glob("jobs/local-*"))
        return False

    @classmethod
    def create(cls, plan: "Plan", fill: "Callable[[RunFolder], Plan] | None" = None) -> "RunFolder":
        """`fill` adds to the folder before that counts as a run, and returns the final plan."""
        import shutil

        import msgspec

        from meshctl.wire import tls

        stamp = datetime.now(UTC).strftime(f"{_STAMP}-%f")[:-3]  # to the millisecond
        folder = cls(home() / "runs" / plan.config.name / f"{stamp}{os.urandom(1).hex()}")
        try:
            home().mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.path.mkdir(mode=0o700, parents=True)
            for name in ("checks", "epochs", "hosts", "jobs", "logs"):
                (folder.path / name).mkdir()
            atomic.replace(folder.key, tls.new_key())
            atomic.replace(folder.outcome, _NO_OUTCOME)
            plan = fill(folder) if fill else plan
            atomic.replace(folder.plan_file, msgspec.json.format(msgspec.json.encode(plan)))
            folder._note_device()
        except (ConfigError, KeyboardInterrupt):
            shutil.rmtree(folder.path, ignore_errors=True)
            raise
        except OSError as error:
            if not isinstance(error, FileExistsError):  # then the folder is another run's
                shutil.rmtree(folder.path, ignore_errors=True)
            raise ConfigError(
                f"cannot make a run folder under {home()}: {error.strerror}; "
                "set MESHCTL_HOME to a writable folder that all hosts share"
            ) from None
        return folder


def _device_of(path: Path) -> int | None:
    """None if there is no such file."""
    try:
        return path.stat().st_dev
    except (FileNotFoundError, NotADirectoryError):
        return None


class DeletionWatch:
    """A folder that is missing for a moment may only have been moved aside and back."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._missing_since: float | None = None

    def is_certain(self) -> bool:
        """Whether every call for some seconds has found the folder deleted. Raises OSError."""
        since, self._missing_since = self._missing_since, None
        if not self._folder.is_deleted():
            return False
        self._missing_since = time.monotonic() if since is None else since
        return time.monotonic() - self._missing_since >= _DELETED_SECONDS


def current() -> RunFolder:
    """The run of the agent that this process is, or descends from."""
    return RunFolder(Path(os.environ[variables.RUN_DIR]))


def all_runs() -> list[RunFolder]:
    """Oldest first."""
    return list(_open(reversed(_newest_first(_names()))))


def recent_runs(count: int) -> tuple[list[RunFolder], int]:
    """The newest runs and any older one that may be live, oldest first; and how many others."""
    paths = _newest_first(_names())
    # Paths stay strings: there may be 100,000.
    unended = [path for path in paths[count:] if not os.access(f"{path}/{_ENDED}", os.F_OK)]
    chosen = [*paths[:count], *unended]
    return list(_open(reversed(chosen))), len(paths) - len(chosen)


def namesakes(folder: RunFolder) -> list[RunFolder]:
    """The other runs of that name that may be live."""
    others = _open(_newest_first([folder.path.parent.name]))
    return [each for each in others if each.id != folder.id and not os.access(each.ended, os.F_OK)]


def _names() -> list[str]:
    return _entries(str(home() / "runs"))


def _newest_first(names: Iterable[str]) -> list[str]:
    runs = home() / "runs"
    found = [(stamp, name) for name in names for stamp in _entries(f"{runs}/{name}")]
    return [f"{runs}/{name}/{stamp}" for stamp, name in sorted(found, reverse=True)]


def _entries(folder: str) -> list[str]:
    try:
        return os.listdir(folder)  # noqa: PTH208
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        return []
    except OSError as error:
        raise ConfigError(f"cannot list the runs in {folder}: {error.strerror}") from None


def _open(paths: Iterable[str]) -> Iterator[RunFolder]:
    return filter(_may_be_a_run, (RunFolder(Path(path)) for path in paths))


def _may_be_a_run(folder: RunFolder) -> bool:
    """True also for a damaged one, so that opening it says what is wrong."""
    try:
        return folder.plan_file.exists() or folder.journal.exists()
    except OSError:
        return True


def find(name: str | None) -> RunFolder:
    """The newest run called `name`, or of any name. `name` may also be a run's id or folder."""
    try:
        if name and os.sep in name and (Path(name) / "run.json").is_file():
            return RunFolder(Path(name).resolve())
    except OSError as error:
        raise ConfigError(f"cannot open {name}: {error.strerror}; is it your own run?") from None
    names = _names()
    group, _, stamp = (name or "").partition("/")
    paths = _newest_first(each for each in names if name is None or each == group)
    matching = (path for path in paths if not stamp or path.endswith(f"/{stamp}"))
    if found := next(_open(matching), None):
        return found
    if name is None or not names:
        raise ConfigError(f"there are no runs under {home()}; start one with `meshctl up`")
    raise ConfigError(f"no run is called {name!r}; {text.suggest(name, names)}")


def logs_of(
    folder: RunFolder,
    replicas: Collection[int],
    ranks: Collection[int],
    hosts: Collection[str],
    *,
    system: bool,
) -> dict[Path, str]:
    """The logs of the user's processes, or with `system` of ours and the jobs', with their labels.

    An empty filter lets everything through.
    """

    def passes(value: object, wanted: Collection[object]) -> bool:
        return not wanted or value in wanted

    found = {}
    for path in sorted(folder.logs.glob("*.log"), key=lambda path: text.natural(path.name)):
        if worker := re.fullmatch(r"replica(\d+)\.rank(\d+)\.(.+)", path.stem):
            replica, rank, subject = int(worker[1]), int(worker[2]), worker[3]
            label, is_ours = f"replica {replica} rank {rank}", False
            fits = passes(replica, replicas) and passes(rank, ranks)
        else:
            process, _, subject = path.stem.partition(".")
            label, is_ours = f"{process} {subject}".strip(), process != _ACTOR
            fits = not replicas and not ranks
        if fits and passes(subject, hosts) and is_ours == system:
            found[path] = label
    if system and not (replicas or ranks or hosts):
        found |= {path: f"job {path.stem}" for path in sorted(folder.path.glob("jobs/*.out"))}
    return found
