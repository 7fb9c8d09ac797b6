"""`events` and `report`: what a run's journal tells."""

import click

from meshctl.cli import options
from meshctl.errors import MeshError


@click.command(epilog=options.examples("events llama", "events --json"))
@options.optional_name
@options.as_json
def events(name: str | None, as_json: bool) -> None:
    """Print a run's journal."""
    import time

    from rich.text import Text

    from meshctl.client.view import RunView
    from meshctl.report import narration, terminal
    from meshctl.store import runfolder

    view = RunView(runfolder.find(name))
    view.refresh()
    if view.disk_error:
        raise MeshError(f"cannot read {view.folder.journal}: {view.disk_error.strerror}")
    if as_json:
        options.print_json({"version": 1, "events": view.take_events()})
        return
    rows = []
    for event in view.take_events():
        remark = narration.describe(event)
        when = Text(time.strftime("%m-%d %H:%M:%S", time.localtime(event.time)), "dim")
        message = Text(terminal.clean(remark.message), terminal.style_of(remark.tone))
        rows.append((when, remark.topic, message))
    terminal.show(terminal.console(), terminal.table(("", "", ""), rows))


@click.command(epilog=options.examples("report llama --html llama.html"))
@options.optional_name
@options.html
def report(name: str | None, html: str | None) -> None:
    """Show each replica's timeline, each failure's cost, and goodput."""
    import time

    from meshctl.client.status import current
    from meshctl.client.view import RunView
    from meshctl.report import terminal, timeline, timeline_views
    from meshctl.store import runfolder

    options.check_writable(html)
    view = RunView(runfolder.find(name))
    now = current(view)
    history = timeline.build(view.take_events(), now.ended_at or time.time())
    terminal.show(terminal.console(), timeline_views.in_terminal(now, history))
    if html:
        options.write_page(html, timeline_views.as_page(now, history))
