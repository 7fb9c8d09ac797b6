"""`rdma-check`, `devices` and `hosts`: the fabric and its faults."""

import click

from meshctl.cli import options
from meshctl.errors import INTERRUPTED, ConfigError, FabricError


@click.command(
    "rdma-check",
    epilog=options.examples(
        "rdma-check --nodes 'gpu[01-16]' --set slurm.partition=gpu",
        "rdma-check --job 81234 --full --html fabric.html",
    ),
)
@click.argument("config", required=False, type=click.Path(), callback=options.not_blank)
@click.option(
    "--run",
    "run_name",
    metavar="NAME",
    callback=options.not_blank,
    help="Check a live run's hosts.",
)
@click.option("--job", metavar="ID", help="Check a running SLURM job's hosts.")
@click.option("--nodes", metavar="LIST", help="Allocate these nodes, and check them.")
@click.option("--full", is_flag=True, help="Probe every pair of hosts.")
@options.overrides
@options.as_json
@options.html
def rdma_check(
    config: str | None,
    run_name: str | None,
    job: str | None,
    nodes: str | None,
    full: bool,
    overrides: tuple[str, ...],
    as_json: bool,
    html: str | None,
) -> int:
    """Check hosts, GPUs, the fabric and a collective, and name what is wrong.

    With no target, it checks the surrounding SLURM allocation, or else this machine.
    """
    from meshctl.cli import narrator
    from meshctl.client import check_plan
    from meshctl.client.run import Run, attach
    from meshctl.client.submission import submit
    from meshctl.report import fabric, fabric_page, terminal

    if sum(target is not None for target in (config, run_name, job, nodes)) > 1:
        raise click.UsageError("give only one of CONFIG, --run, --job and --nodes")
    if run_name and overrides:
        raise click.UsageError("--set cannot change a run that is under way")
    options.check_writable(html)
    if run_name:
        report = attach(run_name).rdma_check(full=full)
    else:
        plan = check_plan.make(config, job=job, nodes=nodes, overrides=overrides, full=full)
        narrator.signals_interrupt()
        control = submit(plan, detach=False, keep_log=True)
        if not narrator.Narrator(control.view).own(control):
            return INTERRUPTED
        report = Run(control).report
    if as_json:
        options.print_json(report)
    else:
        terminal.show(terminal.console(), fabric.summary(report))
    if html:
        options.write_page(html, fabric_page.render(report))
    return FabricError.exit_code if report.verdict == "fail" else 0


@click.command(epilog=options.examples("devices", "devices --sysfs ./capture/sys --json"))
@click.option("--sysfs", metavar="DIR", help="Judge a copy of /sys in place of this machine.")
@click.option("--devices", "wanted", metavar="FILTER", help="Choose ports as rdma.devices would.")
@options.as_json
def devices(sysfs: str | None, wanted: str | None, as_json: bool) -> None:
    """List this host's RDMA ports: which are chosen, and why."""
    from pathlib import Path

    from meshctl.config import values
    from meshctl.rdma.host import findings, nccl, survey
    from meshctl.report import fabric, terminal
    from meshctl.worker import nccl_libraries

    try:
        wanted = values.device_filter(wanted) if wanted else None
    except ValueError as error:
        raise ConfigError(f"--devices: {error}") from None
    if sysfs is None:
        host = survey.this_host(wanted, {})
    elif not Path(sysfs).is_dir():
        raise ConfigError(f"--sysfs: {sysfs} is not a folder; give the copy of /sys")
    else:
        nested = Path(sysfs, "sys")
        host = survey.from_capture(nested if nested.is_dir() else Path(sysfs), wanted)
    found = findings.merged(host.findings)
    if not host.ports:
        fix = f"if there should be one, {findings.FIXES['no-device']}"
        found.append(findings.finding("no-device", "info", "there is no RDMA device", fix=fix))
    env = nccl.fabric_env(host.selected, None if sysfs else nccl_libraries.version())
    if as_json:
        document = {"ports": host.ports, "gpus": host.gpus, "memlock": host.memlock}
        options.print_json({"version": 1, **document, "findings": found, "env": env})
    else:
        terminal.show(terminal.console(), fabric.devices(host, found, env))


@click.command(epilog=options.examples("hosts", "hosts --clear 'gpu[07,12]'"))
@click.argument("names", required=False, metavar="[HOSTS]", callback=options.not_blank)
@click.option("--clear", is_flag=True, help="Forget HOSTS, or all hosts.")
@options.as_json
def hosts(names: str | None, clear: bool, as_json: bool) -> None:
    """List or clear the hosts that failed checks in the last week.

    New jobs avoid a host that has failed in two runs.
    """
    import time

    from meshctl import hostlist, text
    from meshctl.report import terminal
    from meshctl.store import history, runfolder

    wanted = set(hostlist.expand(names)) if names else None
    if clear:
        cleared = history.clear(runfolder.home(), wanted)
        click.echo(f"cleared {hostlist.fold(cleared) or 'nothing'}", err=True)
        return
    known = history.offences(runfolder.home())
    known = {host: offences for host, offences in known.items() if wanted is None or host in wanted}
    if as_json:
        listed = [
            {"name": host, "avoided": len(offences) >= history.REPEAT, "offences": offences}
            for host, offences in known.items()
        ]
        options.print_json({"version": 1, "hosts": listed})
    elif known:
        rows = []
        for host, offences in known.items():
            left = None
            if len(offences) >= history.REPEAT:  # it is avoided until too few of them are left
                expires_at = offences[-history.REPEAT].time + history.EXPIRY_SECONDS
                left = text.duration(expires_at - time.time())
            rows.append((host, len(offences), left, offences[-1].reason))
        terminal.show(
            terminal.console(),
            terminal.table(("HOST", "RUNS", "AVOIDED FOR", "LAST FAILURE"), rows),
        )
    else:
        click.echo("no host has failed a check in the last week", err=True)
