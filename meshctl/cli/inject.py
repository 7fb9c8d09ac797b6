"""`inject`: faults on request."""

import click

from meshctl.cli import options

FAULTS = {
    "kill": "SIGKILL a worker",
    "segfault": "SIGSEGV a worker",
    "stop": "SIGSTOP a worker",
    "hang": "make a worker's main thread sleep for ever",
    "gil": "make a worker hold the GIL for ever",
    "abort": "abort a worker's communicator",
    "kill-agent": "SIGKILL a host's agent",
    "kill-lighthouse": "SIGKILL the lighthouse",
    "kill-supervisor": "SIGKILL the supervisor",
    "cancel-job": "cancel the job that a host is in",
}


@click.command(
    epilog="\b\nFaults:\n"
    + "".join(f"  {fault:<17}{effect}\n" for fault, effect in FAULTS.items())
    + "\n"
    + options.examples("inject llama kill --replica 1", "inject llama kill-agent --host gpu07")
)
@options.name
@click.argument("fault", type=click.Choice(list(FAULTS), case_sensitive=False), metavar="FAULT")
@click.option("--replica", type=int, help="Aim at this replica.")
@click.option("--rank", type=int, help="Aim at this rank.")
@click.option("--host", callback=options.not_blank, help="Aim at this host.")
def inject(name: str, fault: str, replica: int | None, rank: int | None, host: str | None) -> None:
    """Cause a fault, to see the run recover. Unaimed, it hits at random."""
    from meshctl.client import requests
    from meshctl.client.view import RunView
    from meshctl.remote import protocol
    from meshctl.store import runfolder

    request = protocol.Inject(fault, replica, rank, host)
    target = requests.ask(RunView(runfolder.find(name)), request)
    click.echo(f"{fault}: {target}")
