"""Asking a run to go on with the code as it is now, or with a new command."""

import logging
import os
import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from meshctl import text, wire
from meshctl.client import one_line, requests
from meshctl.client.view import RunView
from meshctl.code import snapshot, tree
from meshctl.config import launchers
from meshctl.config.spec import MeshConfig
from meshctl.errors import ConfigError, MeshError
from meshctl.process_log import tolerate
from meshctl.remote.updates import Update
from meshctl.store import events as ev
from meshctl.store import revisions
from meshctl.store.revisions import QueuedUpdate, Revision
from meshctl.store.state import State

log = logging.getLogger(__name__)


class Proposal(NamedTuple):
    revision: Revision
    notices: list[str]  # for the user


def propose(view: RunView, command: Sequence[str]) -> Proposal:
    """A revision with a snapshot of its own, if the run takes those. `command` may be empty."""
    view.ask_scheduler()
    state, plan = view.state, view.plan
    _refuse_if_unfit(view)
    assert plan.code_root
    root, present = Path(plan.code_root), queued(view) or state.updates.settled
    words, notices = _read_command(state, command or present.command, is_new=bool(command))
    name = time.strftime("%Y%m%d-%H%M%S-", time.gmtime()) + os.urandom(3).hex()
    copy, frozen = view.folder.snapshot(name), []
    view.folder.revisions.mkdir(exist_ok=True)
    try:
        if plan.has_snapshot:
            snapshot.take(root, snapshot.survey(root, skipped=[view.folder.home]), copy)
            frozen = snapshot.redirect(words, plan.workdir, root, copy)
            notices += _left_behind(view, present)
        else:
            notices.append(
                f"note: if this fails, only the command can be taken back, and not the code, "
                f"as {view.name} has no trainer.snapshot"
            )
        copy.mkdir(exist_ok=True)
        copy.touch()
    except BaseException:
        shutil.rmtree(copy, ignore_errors=True)
        raise
    revision = Revision(words, name, tuple(frozen), tree.commit_of(root), copy.stat().st_mtime)
    return Proposal(revision, notices)


def _refuse_if_unfit(view: RunView) -> None:
    state, name = view.state, view.name
    if state.ended:
        raise MeshError(f"{name} has ended ({state.ended.state}); start it again with `meshctl up`")
    if not state.replicas:
        raise ConfigError(f"{name} has no trainer to update; `meshctl exec` runs commands on it")
    if view.plan.code_root is None:
        raise ConfigError(
            f"{name} was started by a release that has no updates; "
            f"use `meshctl down {name}`, and then `meshctl up`"
        )
    if other := state.updates.open:
        raise ConfigError(
            f"update {other.number} is under way; `meshctl attach {name}` shows when it ends"
        )


def _read_command(
    state: State, command: Sequence[str], *, is_new: bool
) -> tuple[tuple[str, ...], list[str]]:
    """As `up` would. An old command is read again too, as its wrapper may have changed."""
    config = state.plan.config
    assert config.trainer
    if not command[0]:
        raise ConfigError("the command's first word is empty; give the program to run")
    words = one_line.completed(command) if state.plan.has_no_file else command
    try:
        trainer = replace(config.trainer, command=tuple(words))
        adapted, notices = launchers.adapt(replace(config, trainer=trainer))
    except ValueError as error:
        raise ConfigError(f"{error}. An update changes only the code and the command") from None
    if _workers_per_host(state, adapted.mesh) != _workers_per_host(state, config.mesh):
        raise ConfigError(
            "the command asks for another number of workers on each host, which an update cannot "
            "change; give it the run's number, or start a new run"
        )
    assert adapted.trainer
    if problem := launchers.missing_script(adapted):  # a typing error should not cost a restart
        raise ConfigError(problem)
    return adapted.trainer.command, notices if is_new else []


def _workers_per_host(state: State, mesh: MeshConfig) -> set[int | None]:
    agents = [host.agent for host in state.hosts.values() if host.agent and host.usable]
    if not agents:
        return {mesh.procs_per_host}
    return {mesh.procs_per_host or len(agent.gpus) or 1 for agent in agents}


def _left_behind(view: RunView, present: Revision) -> list[str]:
    with tolerate(log, "look through the snapshot", OSError):
        if written := written_into(view, present):
            count = text.count(len(written), "file")
            return [f"the new snapshot lacks {count} that the run wrote, such as {written[0]}"]
    return []


def written_into(view: RunView, revision: Revision) -> list[Path]:
    """What the run has put into that snapshot. Raises OSError."""
    taken_at = revision.taken_at or view.folder.plan_file.stat().st_mtime
    return snapshot.written_since(view.folder.snapshot(revision.id), taken_at)


def send(view: RunView, revision: Revision, *, all_at_once: bool) -> bool:
    """False if the update waits for the run to get hosts."""
    if _is_queued(view):
        number = view.state.updates.next_number
        revisions.enqueue(view.folder, QueuedUpdate(number=number, revision=revision))
        if _is_queued(view):  # or else its new supervisor may have looked too early
            return False
    try:
        requests.ask_with_failover(view, Update(revision, all_at_once))
    except wire.UnreachableError as error:
        if revision.id not in view.refresh().updates.rollouts:
            raise MeshError(
                f"{error}; `meshctl status {view.name}` shows whether the update has begun"
            ) from None
    except ConfigError:
        shutil.rmtree(view.folder.snapshot(revision.id), ignore_errors=True)
        raise
    return True


def until_over(revision: Revision, asked: ev.SupervisorStarted | None) -> Callable[[State], bool]:
    """Whether the update has ended, or is unknown to the successor of the one that was asked."""

    def is_over(state: State) -> bool:
        rollout = state.updates.rollouts.get(revision.id)
        return rollout.end is not None if rollout else state.supervisor != asked

    return is_over


def _is_queued(view: RunView) -> bool:
    """Until the backend is being chosen, which is when a supervisor looks for the file."""
    state = view.refresh()
    return state.supervisor_address is None and state.backend is None and not state.preparing


def queued(view: RunView) -> Revision | None:
    with tolerate(log, "look for a queued update", OSError):
        return revisions.queued(view.folder, view.state.updates.next_number)
    return None


def in_words(view: RunView) -> str:
    """The update that is under way, or what a failed one has left. Otherwise empty."""
    state = view.state
    update = state.updates.latest
    if state.ended:
        return ""
    if queued(view):
        return f"update {state.updates.next_number} waits for the run to get hosts"
    if update is None:
        return ""
    if update.end:
        is_left = update.parked or any(map(state.updates.is_stale, state.replicas))
        return f"update {update.number} has failed; {update.end.remark}" if is_left else ""
    if update.failure:
        return f"update {update.number} is being taken back: {update.failure.reason}"
    commit = f" to {update.revision.commit}" if update.revision.commit else ""
    started = f"{len(update.trials)} of {text.count(len(state.replicas), 'replica')}"
    return f"update {update.number}{commit} is under way: it has reached {started}"
