"""Commands that get a run going."""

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

    from meshctl import runfolder
    from meshctl.allocators import slurm_options
    from meshctl.config.load import load
    from meshctl.mesh import allocation

    plan = load(config, overrides, command)
    if plan.config.allocator == "slurm":
        for name in sorted(
            slurm_options.overriding_variables(plan.config.slurm.options) & set(os.environ)
        ):
            click.echo(f"meshctl: ignoring {name}, as the config decides that", err=True)
    if dry_run:
        allocator = allocation.allocator_for(plan, runfolder.home())
        avoided = allocation.hosts_to_avoid(plan, runfolder.home())
        requests = allocation.requests(plan, plan.job_sizes, exclude=avoided)
        click.echo("\n".join(map(allocator.script, requests)), nl=False)
        return 0

    from meshctl.cli import follow
    from meshctl.mesh.submission import submit

    follow.signals_interrupt()
    narrator = follow.Narrator(submit(plan, detach=detach))
    if not narrator.own(lambda s: detach or (s.ready and not plan.config.trainer)):
        narrator.summarise()
        return INTERRUPTED
    if narrator.state.ended and not detach:
        return narrator.summarise()
    click.echo(plan.config.name)
    verbs = "status, logs, attach or down" if plan.config.trainer else "status, exec or down"
    click.echo(f"It runs on in the background. Next: meshctl {verbs}", err=True)
    return 0


@click.command(epilog=options.examples("init my-project"))
@click.argument("folder", default=".", metavar="[DIR]", type=click.Path(file_okay=False))
def init(folder: str) -> None:
    """Write a mesh.yaml and a train.py that run as they are.

    Where SLURM answers, it also writes a slurm.yaml for the default partition.
    """
    import shlex
    from pathlib import Path

    from meshctl.cli import templates

    for path in templates.write(Path(folder)):
        click.echo(f"wrote {path}", err=True)
    click.echo(f"Next: meshctl up {shlex.quote(str(Path(folder, 'mesh.yaml')))}", err=True)


@click.command(epilog=options.examples("doctor", "doctor slurm.yaml"))
@click.argument("config", required=False, type=click.Path())
def doctor(config: str | None) -> int:
    """Check that this machine and its cluster can run meshctl.

    Where there is SLURM, it runs a one-minute job, with CONFIG's options if given.
    """
    from meshctl.cli import diagnosis
    from meshctl.config.load import load
    from meshctl.report import terminal

    out, failed = terminal.console(), False
    for result in diagnosis.examine(load(config) if config else None):
        advice = f"\nfix: {result.fix}" if result.fix else ""
        verdict = terminal.mark(result.verdict)
        verdict.align("left", 4)
        row = verdict, f"{result.subject:<10}", result.message + advice
        terminal.show(out, terminal.table(("", "", ""), [row]))
        failed |= result.verdict == "fail"
    return int(failed)


@click.command(epilog=options.examples("schema > mesh.schema.json"))
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from meshctl.config.schema import schema

    options.print_json(schema())
