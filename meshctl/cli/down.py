"""`down` and `prune`: ending runs, and deleting them."""

import click

from meshctl.cli import options
from meshctl.errors import MeshError


@click.command(epilog=options.examples("down llama"))
@options.name
def down(name: str) -> None:
    """Stop a run, and wait until the scheduler agrees that it is gone."""
    from meshctl.client import release, status
    from meshctl.client.control import RunControl
    from meshctl.client.run import Run
    from meshctl.store import runfolder

    folder = runfolder.find(name)
    try:
        control = RunControl(folder)
        run = Run(control)
    except runfolder.DamagedRunError as error:
        click.echo(f"meshctl: {error}", err=True)
        release.release_damaged(folder)
        click.echo(f"the jobs of {folder.id} are gone; its folder can be deleted", err=True)
        return
    before = run.status()  # a run whose jobs have gone keeps the end that they gave it
    run.kill()
    outcome = f"had already {before.state}" if before.ended_at else "is stopped"
    click.echo(f"{run.name} {outcome}; its jobs are gone", err=True)
    for other in status.current_of_all(runfolder.namesakes(folder), lambda _: None):
        if not other.ended_at:
            click.echo(f"another run of that name goes on: meshctl down {other.id}", err=True)
    if not before.ended_at and (failure := control.view.state.flush_failure):
        raise MeshError(failure)


@click.command(epilog=options.examples("prune --older-than 7d"))
@click.option("--older-than", default="30d", show_default=True, help="Time since the run ended.")
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(older_than: str, dry_run: bool) -> None:
    """Delete the folders of ended runs, with any checkpoints in them."""
    import contextlib
    import shutil
    import time

    from meshctl.client import status
    from meshctl.client.control import RunControl
    from meshctl.store import runfolder

    age = 0 if older_than == "0" else options.seconds("--older-than", older_than)
    cutoff = time.time() - age
    for folder in runfolder.all_runs():
        try:
            control = RunControl(folder)
            ended = status.current(control.view).ended_at
            if ended is None or ended > cutoff:
                continue
            lingering = control.view.allocator.jobs()  # raises on another cluster
            if not dry_run:
                if lingering:  # the folder is the only proof that they are the run's
                    control.release()
                shutil.rmtree(folder.path)
                with contextlib.suppress(OSError):  # other runs have the same name
                    folder.path.parent.rmdir()
            click.echo(folder.id)
        except (MeshError, OSError) as error:
            click.echo(f"meshctl: keeping {folder.id}: {error}", err=True)
