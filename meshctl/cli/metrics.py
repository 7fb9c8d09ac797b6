"""`metrics`: a run's figures for Prometheus."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("metrics llama", "metrics llama --listen :9400"))
@options.optional_name
@click.option(
    "--listen",
    metavar="ADDRESS",
    help="Serve them: on PORT (loopback), :PORT (all interfaces), HOST:PORT or [::1]:PORT.",
)
def metrics(name: str | None, listen: str | None) -> None:
    """Print a run's metrics for Prometheus, or serve them."""
    from meshctl.report import metrics, metrics_follower, metrics_server
    from meshctl.report.summary import Summariser
    from meshctl.store import runfolder

    if listen is None:
        summary = Summariser(runfolder.find(name)).now()
        click.echo(metrics.of(summary).as_text(), nl=False)
        return

    def complain(trouble: str) -> None:
        click.echo(f"meshctl: the run's state is unknown: {trouble}", err=True)

    metrics_server.parse_address(listen)  # a wrong flag is told of before a missing run
    run = metrics_follower.NewestRun(name, complain)
    with metrics_server.listen(listen, run) as server:
        click.echo(f"listening on {server.url}", err=True)
        server.serve_forever()
