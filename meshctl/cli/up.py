"""`up` and `attach`: starting a run, and following one."""

import click

from meshctl.cli import options
from meshctl.errors import INTERRUPTED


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
    import os

    from meshctl import provision
    from meshctl.config import sbatch_options
    from meshctl.config.load import load
    from meshctl.store import runfolder

    plan = load(config, overrides, command)
    if plan.config.allocator == "slurm":
        for name in sorted(
            sbatch_options.overriding_variables(plan.config.slurm.options) & set(os.environ)
        ):
            click.echo(f"meshctl: ignoring {name}, as the config decides that", err=True)
    if dry_run:
        allocator = provision.allocator_for(plan, runfolder.home())
        avoided = provision.hosts_to_avoid(plan, runfolder.home())
        requests = provision.requests(plan, plan.job_sizes, exclude=avoided)
        click.echo("\n".join(map(allocator.script, requests)), nl=False)
        return 0

    from meshctl.cli.narrator import Narrator, signals_interrupt
    from meshctl.client.submission import submit

    signals_interrupt()
    narrator = Narrator(submit(plan, detach=detach))
    if not narrator.own(lambda s: detach or (s.ready and not plan.config.trainer)):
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
    from meshctl.client.tracker import Tracker
    from meshctl.store import runfolder

    narrator = Narrator(Tracker(runfolder.find(name)), late=True)
    narrator.follow()
    return narrator.summarise()
