"""What an update changes. It is stored in the journal: only add."""

import msgspec
from msgspec import Struct

from meshctl.config.spec import Plan
from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder


class Revision(Struct, frozen=True):
    """The code and the command that workers run."""

    command: tuple[str, ...] = ()
    id: str = ""  # names its snapshot; empty for the one that the run was submitted with
    frozen_command: tuple[str, ...] = ()  # on that snapshot's files; empty if there is none
    commit: str | None = None
    taken_at: float = 0  # by the file server's clock


def first(plan: Plan) -> Revision:
    command = plan.config.trainer.command if plan.config.trainer else ()
    return Revision(command, "", plan.frozen_command, plan.commit)


class QueuedUpdate(Struct, frozen=True, kw_only=True):
    """For a run that has no supervisor to ask. The next one finds it in the run's folder."""

    version: int = 1
    number: int  # that it is to get; it is void once another has that
    revision: Revision


def enqueue(folder: RunFolder, update: QueuedUpdate) -> None:
    """In place of any earlier one. Raises OSError."""
    atomic.replace(folder.queued_update, msgspec.json.encode(update))


def queued(folder: RunFolder, number: int) -> Revision | None:
    """The one that waits to be the update of that number. Raises OSError."""
    # NFS shows a new file late, and a listing hurries it.
    if folder.queued_update not in folder.path.iterdir():
        return None
    try:
        update = msgspec.json.decode(folder.queued_update.read_bytes(), type=QueuedUpdate)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise OSError(f"{folder.queued_update} is damaged: {error}") from None
    return update.revision if (update.version, update.number) == (1, number) else None
