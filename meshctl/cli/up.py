"""`up` and `attach`: starting a run, and following one."""

import click

from meshctl.cli import options
from meshctl.errors import INTERRUPTED, error_for


@click.command(
    epilog=options.examples(
        "up mesh.yaml",
        "up mesh.yaml --detach --set mesh.replicas=4 --set slurm.time=2h",
        "up mesh.yaml -- python eval.py --split test",
    )
)
@click.argument("config", type=click.Path())
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key."
)
@click.option("--detach", "-d", is_flag=True, help="Return once the jobs are submitted.")
@click.option("--dry-run", is_flag=True, help="Print the job scripts, and submit nothing.")
def up(
    config: str, command: tuple[str, ...], overrides: tuple[str, ...], detach: bool, dry_run: bool
) -> int:
    """Allocate, check the fabric, train and release.

    COMMAND replaces the trainer's. With no trainer, the checked mesh is left ready.
    """
    from meshctl.cli.narrator import Narrator, signals_interrupt
    from meshctl.client import submission
    from meshctl.config.load import load
    from meshctl.store import runfolder

    plan = load(config, overrides, command)
    if dry_run:
        jobs, notices = submission.prepare(plan, runfolder.home())
        for notice in notices:
            click.echo(f"meshctl: {notice}", err=True)
        click.echo("\n".join(job.script for job in jobs), nl=False)
        return 0

    signals_interrupt()
    control = submission.submit(plan, detach=detach, keep_log=True)
    narrator = Narrator(control.view)
    if not narrator.own(control, lambda s: detach or (s.ready and not plan.config.trainer)):
        narrator.summarise()
        return INTERRUPTED
    if narrator.state.ended and not detach:
        return narrator.summarise()
    click.echo(plan.config.name)
    verbs = "status, logs, attach or down" if plan.config.trainer else "status, exec or down"
    click.echo(f"It runs on in the background. Next: meshctl {verbs}", err=True)
    return 0


@click.command(epilog=options.examples("attach llama"))
@options.optional_name
def attach(name: str | None) -> int:
    """Follow a run as `up` does. Ctrl-C leaves it running."""
    from meshctl.cli.narrator import Narrator
    from meshctl.client.view import RunView
    from meshctl.store import runfolder

    view = RunView(runfolder.find(name))
    narrator = Narrator(view, late=True)
    narrator.follow(view.follow(), until=lambda _: view.stuck())
    if failure := view.stuck():
        release = f"`meshctl down {view.folder.id}` releases it"
        raise error_for(failure.exit_code, f"{failure.cause}; {release}\n{failure.detail}".strip())
    return narrator.summarise()
