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
    from meshctl.report import terminal
    from meshctl.store import narration, runfolder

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


@click.command(epilog=options.examples("report llama --html llama.html", "report --json"))
@options.optional_name
@options.html
@options.as_json
def report(name: str | None, html: str | None, as_json: bool) -> None:
    """Show goodput, where the rest of the time went, and each failure."""
    from meshctl.client.view import RunView
    from meshctl.report import summary, terminal, timeline_views
    from meshctl.store import runfolder

    options.check_writable(html)
    found = summary.Summariser(RunView(runfolder.find(name))).now()
    if as_json:
        options.print_json(summary.document(found))
    else:
        terminal.show(terminal.console(), timeline_views.in_terminal(found))
    if html:
        from meshctl.report import run_page

        options.write_page(html, run_page.render(found))
