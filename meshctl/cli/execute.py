"""`exec`: one command on many hosts."""

import click

from meshctl.cli import options


@click.command(
    "exec",
    epilog=options.examples("exec llama -- nvidia-smi -L", "exec llama --replica 1 -- uptime"),
)
@options.name
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@options.only_hosts
@click.option("--replica", "replicas", type=int, multiple=True, help="Only this replica's hosts.")
@click.option("--timeout", default="10m", show_default=True, help="Kill it after this long.")
def execute(
    name: str, command: tuple[str, ...], hosts: str | None, replicas: tuple[int, ...], timeout: str
) -> int:
    """Run a command on a run's hosts, and group identical output.

    It runs without a shell. The exit status is the worst of all hosts'.
    """
    from meshctl import hostlist
    from meshctl.client import commands
    from meshctl.client.view import RunView
    from meshctl.remote.protocol import CommandResult
    from meshctl.store import runfolder

    view = RunView(runfolder.find(name))
    chosen = commands.choose(view, hostlist.expand(hosts) if hosts else [], replicas)
    results = commands.execute(view, chosen, command, options.seconds("--timeout", timeout))
    groups: dict[CommandResult, list[str]] = {}
    for host, output in results:
        groups.setdefault(output, []).append(host)
    for output, names in groups.items():
        ending = f" (exit {output.exit_code})" if output.exit_code else ""
        click.echo(f"--- {hostlist.fold(names)}{ending}")
        for data, err in ((output.stdout, False), (output.stderr, True)):
            if data:
                click.echo(data, nl=not data.endswith(b"\n"), err=err)
    return max(output.exit_code for output in groups)
