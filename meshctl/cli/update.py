"""`update`: new code or a new command, in the allocation that a run has."""

from typing import TYPE_CHECKING

import click

from meshctl.cli import options
from meshctl.errors import INTERRUPTED, MeshError, error_for

if TYPE_CHECKING:
    from meshctl.client.view import RunView
    from meshctl.store.updates import Rollout


@click.command(
    epilog=options.examples(
        "update llama",
        "update llama -- python train.py --lr 1e-4",
        "update llama --all-at-once",
    )
)
@options.name
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option("--all-at-once", is_flag=True, help="Stop all replicas first, to resume from disk.")
def update(name: str, command: tuple[str, ...], all_at_once: bool) -> int:
    """Restart on the code as it is now, without queueing again.

    COMMAND replaces the trainer's. torchft replicas restart one at a time, and lose no step. Other
    runs get SIGTERM, and resume from their checkpoint. An update that fails is taken back.
    Ctrl-C leaves it going.
    """
    from meshctl.cli.narrator import Narrator, signals_interrupt
    from meshctl.client import updates
    from meshctl.client.view import RunView
    from meshctl.store import runfolder

    signals_interrupt()
    view = RunView(runfolder.find(name))
    revision, notices = updates.propose(view, command)
    for notice in notices:
        click.echo(f"meshctl: {notice}", err=True)
    view.take_events()  # the run's past is not told again
    narrator, rollouts = Narrator(view, with_output=False), view.state.updates.rollouts
    try:
        # A supervisor that dies before it has stored the request takes that with it.
        while revision.id not in rollouts and not view.state.ended:
            if not updates.send(view, revision, all_at_once=all_at_once):
                click.echo(f"{view.name} waits for hosts, and will start on this code", err=True)
                return 0
            narrator.follow(view.follow(), updates.until_over(revision, view.state.supervisor))
    except KeyboardInterrupt:
        click.echo(f"An update that has begun goes on. Next: meshctl status {view.name}", err=True)
        return INTERRUPTED
    _raise_unless_done(view, rollouts.get(revision.id))
    return 0


def _raise_unless_done(view: "RunView", rollout: "Rollout | None") -> None:
    from meshctl.report import terminal

    ended = view.state.ended
    if rollout and rollout.failure:
        lines = [f"update {rollout.number} failed: {rollout.failure.reason}"]
        lines += [f"  {line}" for line in rollout.failure.detail.splitlines()]
        if rollout.end:
            lines.append(rollout.end.remark or f"{view.name} is back on the revision before")
        elif ended:
            lines.append(f"{view.name} has ended ({ended.state}) on the way back")
        raise MeshError("\n".join(map(terminal.clean, [*lines, f"logs: {view.folder.logs}"])))
    if ended and not (rollout and rollout.end):
        how = terminal.clean(": ".join(filter(None, (ended.state, ended.cause))))
        message = f"{view.name} ended before the update was done ({how})"
        raise error_for(ended.exit_code, message)
