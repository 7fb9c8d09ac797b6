"""`ls` and `status`: where runs stand."""

import click

from meshctl.cli import options

_RECENT_RUNS = 100


@click.command(epilog=options.examples("ls", "ls --all"))
@click.option(
    "--all", "every", is_flag=True, help=f"Ended runs before the last {_RECENT_RUNS} too."
)
@options.as_json
def ls(every: bool, as_json: bool) -> None:
    """List runs, oldest first."""
    from meshctl import text
    from meshctl.client.status import current_of_all
    from meshctl.report import runs, terminal
    from meshctl.store import runfolder

    if every or as_json:
        folders, older = runfolder.all_runs(), 0
    else:
        folders, older = runfolder.recent_runs(_RECENT_RUNS)
    statuses = current_of_all(folders, lambda error: click.echo(f"meshctl: {error}", err=True))
    if as_json:
        options.print_json({"version": 1, "runs": statuses})
    elif statuses:
        out = terminal.console()
        terminal.show(out, runs.listing(statuses, out.width))
    else:
        click.echo(f"there are no runs under {runfolder.home()}", err=True)
    if older:
        click.echo(f"`meshctl ls --all` adds {text.count(older, 'older run')}", err=True)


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
                view.take_events()  # or they would pile up
                now = current(view, if_due=True)
                live.update(runs.one(now), refresh=True)
