"""Commands that act on runs."""

import click

from meshctl.cli import options
from meshctl.errors import ConfigError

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


def _seconds(option: str, value: str) -> float:
    from meshctl.config import values

    try:
        return 0 if value == "0" else values.duration(value)
    except ValueError as error:
        raise ConfigError(f"{option} is {value!r}: {error}") from None


@click.command(
    "exec",
    epilog=options.examples("exec llama -- nvidia-smi -L", "exec llama --replica 1 -- uptime"),
)
@options.name
@click.argument("command", nargs=-1, required=True, metavar="-- COMMAND...")
@click.option("--host", "hosts", metavar="LIST", help="Only these hosts.")
@click.option("--replica", "replicas", type=int, multiple=True, help="Only this replica's hosts.")
@click.option("--timeout", default="10m", show_default=True, help="Kill it after this long.")
def execute(
    name: str, command: tuple[str, ...], hosts: str | None, replicas: tuple[int, ...], timeout: str
) -> int:
    """Run a command on a run's hosts, and group identical output.

    It runs without a shell. The exit status is the worst of all hosts'.
    """
    from meshctl import runfolder
    from meshctl.allocators import hostlist
    from meshctl.mesh import commands
    from meshctl.mesh.tracker import Tracker
    from meshctl.protocol import Output

    tracker = Tracker(runfolder.find(name))
    chosen = commands.choose(tracker, hostlist.expand(hosts) if hosts else [], replicas)
    groups: dict[Output, list[str]] = {}
    for host, output in commands.execute(tracker, chosen, command, _seconds("--timeout", timeout)):
        groups.setdefault(output, []).append(host)
    for output, names in groups.items():
        ending = f" (exit {output.exit_code})" if output.exit_code else ""
        click.echo(f"--- {hostlist.fold(names)}{ending}")
        for data, err in ((output.stdout, False), (output.stderr, True)):
            if data:
                click.echo(data, nl=not data.endswith(b"\n"), err=err)
    return max(output.exit_code for output in groups)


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
@click.option("--host", help="Aim at this host.")
def inject(name: str, fault: str, replica: int | None, rank: int | None, host: str | None) -> None:
    """Cause a fault, to see the run recover. Unaimed, it hits at random."""
    from meshctl import protocol, runfolder
    from meshctl.mesh.tracker import Tracker

    target = Tracker(runfolder.find(name)).ask(protocol.Inject(fault, replica, rank, host))
    click.echo(f"{fault}: {target}")


@click.command(epilog=options.examples("down llama"))
@options.name
def down(name: str) -> None:
    """Stop a run, and wait until the scheduler agrees that it is gone."""
    from meshctl.mesh.run import attach

    run = attach(name)
    before = run.status()
    run.kill()
    outcome = f"had already {before.state}" if before.ended_at else "is stopped"
    click.echo(f"{run.name} {outcome}; its jobs are gone", err=True)


@click.command(epilog=options.examples("prune --older-than 7d"))
@click.option("--older-than", default="30d", show_default=True, help="Time since the run ended.")
@click.option("--dry-run", is_flag=True, help="Only list them.")
def prune(older_than: str, dry_run: bool) -> None:
    """Delete the folders of ended runs, with any checkpoints in them."""
    import contextlib
    import shutil
    import time

    from meshctl import runfolder
    from meshctl.mesh.run import Run
    from meshctl.mesh.tracker import Tracker

    cutoff = time.time() - _seconds("--older-than", older_than)
    for folder in runfolder.all_runs():
        try:
            tracker = Tracker(folder)
            if (ended := Run(tracker).status().ended_at) is None or ended > cutoff:
                continue
            if not dry_run:
                tracker.release()  # the folder is the only record of a job that lingers
                shutil.rmtree(folder.path)
                with contextlib.suppress(OSError):
                    folder.path.parent.rmdir()
            click.echo(folder.id)
        except (ConfigError, OSError) as error:
            click.echo(f"meshctl: keeping {folder.id}: {error}", err=True)
