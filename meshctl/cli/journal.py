"""`events` and `report`: what a run's journal tells."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("events llama", "events --json"))
@options.optional_name
@options.as_json
def events(name: str | None, as_json: bool) -> None:
    """Print a run's journal."""
    import time

    from rich.text import Text

    from meshctl.client.tracker import Tracker
    from meshctl.report import narration, terminal
    from meshctl.store import runfolder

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


@click.command(epilog=options.examples("report llama --html llama.html"))
@options.optional_name
@options.html
def report(name: str | None, html: str | None) -> None:
    """Show each replica's timeline, each failure's cost, and goodput."""
    import time

    from meshctl.client.run import Run
    from meshctl.client.tracker import Tracker
    from meshctl.report import terminal, timeline, timeline_views
    from meshctl.store import runfolder

    options.check_writable(html)
    tracker = Tracker(runfolder.find(name))
    now = Run(tracker).status()
    line = timeline.build(tracker.take_events(), time.time())
    terminal.show(terminal.console(), timeline_views.in_terminal(now, line))
    if html:
        options.write_page(html, timeline_views.as_page(now, line))
