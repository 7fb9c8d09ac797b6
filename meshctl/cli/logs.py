"""`logs`: what a run's processes have written."""

import click

from meshctl.cli import options

_DISCOVER_SECONDS = 5  # between two looks for new logs


@click.command(epilog=options.examples("logs llama -f --replica 0 --rank 0", "logs --system"))
@options.optional_name
@click.option("--follow", "-f", is_flag=True, help="Keep printing until the run ends.")
@click.option("--replica", "replicas", type=int, multiple=True, help="Only this replica.")
@click.option("--rank", "ranks", type=int, multiple=True, help="Only this rank.")
@click.option("--host", "hosts", metavar="LIST", help="Only these hosts.")
@click.option(
    "--system", is_flag=True, help="The logs of meshctl's own processes, and the jobs' output."
)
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

    from meshctl import hostlist
    from meshctl.cli.narrator import print_lines
    from meshctl.client.view import RunView
    from meshctl.report import folding
    from meshctl.store import runfolder
    from meshctl.store.logs import Follower

    view, follower = RunView(runfolder.find(name)), Follower(keep_up=follow)
    wanted = hostlist.expand(hosts) if hosts else []
    fold = iter if no_fold else folding.fold

    def discover() -> int:
        found = runfolder.logs_of(view.folder, replicas, ranks, wanted, system=system)
        for path, label in found.items():
            follower.add(path, label)
        return len(found)

    looked_at = 0.0
    for events in view.follow() if follow else ():
        if events or time.monotonic() - looked_at > _DISCOVER_SECONDS:
            looked_at = time.monotonic()
            discover()
        print_lines(fold(follower.lines()))
    if not discover():
        click.echo("no log fits; `meshctl status` shows the run's replicas and hosts", err=True)
    for batch in follower.batches():
        print_lines(fold(batch))
