"""`doctor`: whether this machine and its cluster can run meshctl."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("doctor", "doctor slurm.yaml"))
@click.argument("config", required=False, type=click.Path())
def doctor(config: str | None) -> int:
    """Check that this machine and its cluster can run meshctl.

    Where there is SLURM, it runs a one-minute job, with CONFIG's options if given.
    """
    from meshctl.client.doctor import examine
    from meshctl.config.load import load
    from meshctl.report import terminal

    out, failed = terminal.console(), False
    for result in examine(load(config) if config else None):
        advice = f"\nfix: {result.fix}" if result.fix else ""
        verdict = terminal.mark(result.verdict)
        verdict.align("left", 4)
        row = verdict, f"{result.subject:<10}", result.message + advice
        terminal.show(out, terminal.table(("", "", ""), [row]))
        failed |= result.verdict == "fail"
    return int(failed)
