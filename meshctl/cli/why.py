"""`why`: who holds a run up."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("why llama", "why --json"))
@options.optional_name
@options.as_json
def why(name: str | None, as_json: bool) -> None:
    """Say who holds the run up, now or at its last failure, and where."""
    from meshctl.client.view import RunView
    from meshctl.client.why import explain
    from meshctl.store import runfolder

    view = RunView(runfolder.find(name))
    found = explain(view)
    if as_json:
        options.print_json(found)
        return
    from meshctl.report import terminal
    from meshctl.report.why import in_terminal

    with_replicas = len(view.state.replicas) > 1
    terminal.show(terminal.console(), in_terminal(found, with_replicas=with_replicas))
    if (ended := view.state.ended) and ended.state != "failed" and found.time < ended.time:
        click.echo(f"\nThe run did not end of that: it has {ended.state} since.")
