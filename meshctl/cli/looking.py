"""Commands that look at runs, live or ended. With no NAME, they take the newest run."""

import click

from meshctl.cli import options
from meshctl.errors import ConfigError


@click.command(epilog=options.examples("ls"))
@options.as_json
def ls(as_json: bool) -> None:
    """List runs, oldest first."""
    from meshctl import runfolder
    from meshctl.mesh.run import Run
    from meshctl.mesh.tracker import Tracker
    from meshctl.report import runs, terminal

    statuses = []
    for folder in runfolder.all_runs():
        try:
            statuses.append(Run(Tracker(folder)).status())
        except ConfigError as error:
            click.echo(f"meshctl: {error}", err=True)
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

    from meshctl.mesh.run import attach
    from meshctl.report import runs, terminal

    if watch and as_json:
        raise click.UsageError("--watch is for terminals; call `status --json` again for news")
    run = attach(name)
    now = run.status()
    if as_json:
        options.print_json(now)
    elif not watch:
        terminal.show(terminal.console(), runs.one(now))
    else:
        with Live(runs.one(now), console=terminal.console(), auto_refresh=False) as live:
            while not now.ended_at:
                time.sleep(1)
                live.update(runs.one(now := run.status()), refresh=True)


@click.command(epilog=options.examples("logs llama -f --replica 0 --rank 0", "logs --system"))
@options.optional_name
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--replica", "replicas", type=int, multiple=True, help="Only this replica.")
@click.option("--rank", "ranks", type=int, multiple=True, help="Only this rank.")
@click.option("--host", "hosts", metavar="LIST", help="Only these hosts.")
@click.option("--system", is_flag=True, help="The agents' and lighthouse's logs.")
@click.option("--no-fold", is_flag=True, help="Print identical lines one by one.")
def logs(
    name: str | None,
    follow: bool,
    replicas: tuple[int, ...],
    ranks: tuple[int, ...],
    hosts: str | None,
    system: bool,
    no_fold: bool,
) -> None:
    """Print the workers' output, with identical lines folded."""
    import time

    from meshctl import files, runfolder, text
    from meshctl.allocators import hostlist
    from meshctl.cli.follow import print_lines
    from meshctl.mesh.logs import Follower
    from meshctl.mesh.tracker import Tracker
    from meshctl.report import folding

    tracker, follower = Tracker(runfolder.find(name)), Follower(keep_up=follow)
    wanted = hostlist.expand(hosts) if hosts else []
    fold = iter if no_fold else folding.fold

    def discover() -> int:
        found = 0
        for file in sorted(files.names(tracker.folder.logs), key=text.natural):
            if label := runfolder.log_label(file, replicas, ranks, wanted, system=system):
                follower.add(tracker.folder.logs / file, label)
                found += 1
        return found

    looked_at = 0.0
    for events in tracker.follow() if follow else ():
        if events or time.monotonic() - looked_at > 5:
            looked_at = time.monotonic()
            discover()
        print_lines(fold(follower.lines()))
    if not discover():
        click.echo("no log fits; `meshctl status` shows the run's replicas and hosts", err=True)
    for batch in follower.batches():
        print_lines(fold(batch))


@click.command(epilog=options.examples("events llama", "events --json"))
@options.optional_name
@options.as_json
def events(name: str | None, as_json: bool) -> None:
    """Print a run's journal."""
    import time

    from rich.text import Text

    from meshctl import runfolder
    from meshctl.mesh.tracker import Tracker
    from meshctl.report import narration, terminal

    tracker = Tracker(runfolder.find(name))
    tracker.reconcile()
    if as_json:
        options.print_json({"version": 1, "events": tracker.take_events()})
        return
    rows = [
        (
            Text(time.strftime("%m-%d %H:%M:%S", time.localtime(event.time)), "dim"),
            (line := narration.describe(event)).topic,
            Text(terminal.clean(line.message), terminal.style_of(line.tone)),
        )
        for event in tracker.take_events()
    ]
    terminal.show(terminal.console(), terminal.table(("", "", ""), rows))


@click.command(epilog=options.examples("attach llama"))
@options.optional_name
def attach(name: str | None) -> int:
    """Follow a run as `up` does. Ctrl-C leaves it running."""
    from meshctl import runfolder
    from meshctl.cli.follow import Narrator
    from meshctl.mesh.tracker import Tracker

    narrator = Narrator(Tracker(runfolder.find(name)), late=True)
    narrator.follow()
    return narrator.summarise()


@click.command(epilog=options.examples("report llama --html llama.html"))
@options.optional_name
@options.html
def report(name: str | None, html: str | None) -> None:
    """Show each replica's timeline, each failure's cost, and goodput."""
    import time

    from meshctl import runfolder
    from meshctl.mesh.run import Run
    from meshctl.mesh.tracker import Tracker
    from meshctl.report import terminal, timeline, timeline_views

    options.check_writable(html)
    tracker = Tracker(runfolder.find(name))
    now = Run(tracker).status()
    line = timeline.build(tracker.take_events(), time.time())
    terminal.show(terminal.console(), timeline_views.in_terminal(now, line))
    if html:
        options.write_page(html, timeline_views.as_page(now, line))
