"""`up` and `attach`: starting a run, and following one."""

import click

from meshctl.cli import options
from meshctl.errors import INTERRUPTED, error_for


class _ConfigIsOptional(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click drops the `--`, and would take the command's first word for the config."""
        after = args[args.index("--") + 1 :] if "--" in args else []
        rest = super().parse_args(ctx, args)
        given = [ctx.params.get("config"), *ctx.params.get("command", ())]
        if after and given == after and not after[0].endswith((".yaml", ".yml")):
            ctx.params |= {"config": None, "command": tuple(after)}
        return rest


@click.command(
    cls=_ConfigIsOptional,
    epilog=options.examples(
        "up -- python train.py",
        "up mesh.yaml",
        "up mesh.yaml --detach --set mesh.replicas=4 --set slurm.time=2h",
        "up mesh.yaml -- python eval.py --split test",
    ),
)
@click.argument("config", type=click.Path(readable=False), required=False)
@click.argument("command", nargs=-1, metavar="[-- COMMAND...]")
@options.overrides
@click.option("--detach", "-d", is_flag=True, help="Return once the jobs are submitted.")
@click.option("--dry-run", is_flag=True, help="Print the job scripts, and submit nothing.")
def up(
    config: str | None,
    command: tuple[str, ...],
    overrides: tuple[str, ...],
    detach: bool,
    dry_run: bool,
) -> int:
    """Allocate, check the fabric, train and release.

    COMMAND replaces the trainer's. With no trainer, the checked mesh is left ready.
    With no CONFIG, it runs on all hosts of the surrounding allocation, or else on this machine.
    """
    import shutil
    from pathlib import Path

    from meshctl.cli.narrator import Narrator, signals_interrupt
    from meshctl.client import one_line, submission
    from meshctl.config.load import load
    from meshctl.store import runfolder

    if config is None and not command:
        raise click.UsageError("give a CONFIG, or a command after --")
    if config and command and not Path(config).exists() and shutil.which(config):
        raise click.UsageError(f"there is no config {config}; put -- before a command")
    plan = one_line.make(command, overrides) if config is None else load(config, overrides, command)
    if dry_run:
        jobs, notices = submission.prepare(submission.with_its_code(plan), runfolder.home())
        for notice in notices:
            click.echo(f"meshctl: {notice}", err=True)
        click.echo("\n".join(job.script for job in jobs), nl=False)
        return 0

    signals_interrupt()
    control = submission.submit(plan, detach=detach, keep_log=True)
    control.pass_on_signals()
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
