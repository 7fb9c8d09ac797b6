"""`ls` and `status`: where runs stand."""

import click

from meshctl.cli import options
from meshctl.errors import ConfigError


@click.command(epilog=options.examples("ls"))
@options.as_json
def ls(as_json: bool) -> None:
    """List runs, oldest first."""
    from meshctl.client.status import current_of_all
    from meshctl.client.view import RunView
    from meshctl.report import runs, terminal
    from meshctl.store import runfolder

    views = []
    for folder in runfolder.all_runs():
        try:
            view = RunView(folder)
            view.refresh()
            views.append(view)
        except ConfigError as error:
            click.echo(f"meshctl: {error}", err=True)
    statuses = current_of_all(views)
    if as_json:
        options.print_json({"version": 1, "runs": statuses})
    elif statuses:
        terminal.show(terminal.console(), runs.listing(statuses))
    else:
        click.echo(f"there are no runs under {runfolder.home()}", err=True)


@click.command(epilog=options.examples("status llama --watch"))
@options.optional_name
@click.option("--watch", "-w", is_flag=True, help="Keep the view current until the run ends.")
@options.as_json
def status(name: str | None, watch: bool, as_json: bool) -> None:
    """Show a run's hosts, replicas, steps and time left."""
    import time

    from rich.live import Live

    from meshctl.client.status import current
    from meshctl.client.view import RunView
    from meshctl.report import runs, terminal
    from meshctl.store import runfolder

    if watch and as_json:
        raise click.UsageError("--watch is for terminals; call `status --json` again for news")
    view = RunView(runfolder.find(name))
    now = current(view)
    if as_json:
        options.print_json(now)
    elif not watch:
        terminal.show(terminal.console(), runs.one(now))
    else:
        with Live(runs.one(now), console=terminal.console(), auto_refresh=False) as live:
            while not now.ended_at:
                time.sleep(1)
                now = current(view, if_due=True)
                live.update(runs.one(now), refresh=True)
