"""`events` and `report`: what a run's journal tells."""

import click

from meshctl.cli import options
from meshctl.errors import MeshError


@click.command(epilog=options.examples("events llama", "events --json"))
@options.optional_name
@options.as_json
def events(name: str | None, as_json: bool) -> None:
    """Print a run's journal."""
    from meshctl.report import event_list
    from meshctl.store import runfolder
    from meshctl.store.journal import JournalReader

    folder = runfolder.find(name)
    folder.plan()  # refuses a damaged run, and one of a newer release
    try:
        every = JournalReader(folder.journal).read_all()
        if as_json:
            options.print_json({"version": 1, "events": list(every)})
        else:
            event_list.show(every)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise MeshError(f"cannot read {folder.journal}: {error.strerror}") from None


@click.command(epilog=options.examples("report llama --html llama.html", "report --json"))
@options.optional_name
@options.html
@options.as_json
def report(name: str | None, html: str | None, as_json: bool) -> None:
    """Show goodput, where the rest of the time went, and each failure."""
    from meshctl.report import summary, terminal, timeline_views
    from meshctl.store import runfolder

    options.check_writable(html)
    found = summary.Summariser(runfolder.find(name)).now()
    if as_json:
        options.print_json(summary.document(found))
    else:
        terminal.show(terminal.console(), timeline_views.in_terminal(found))
    if html:
        from meshctl.report import run_page

        options.write_page(html, run_page.render(found))
