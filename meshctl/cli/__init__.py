"""The command line. Commands import what they need when they run, so that --help is instant."""

import atexit
import gc
import os
import sys

import click

from meshctl import variables
from meshctl.cli import (
    doctor,
    down,
    execute,
    fabric,
    init,
    inject,
    journal,
    logs,
    metrics,
    status,
    up,
    update,
    why,
)
from meshctl.errors import INTERRUPTED, ConfigError, MeshError

_OBJECTS_PER_COLLECTION = 50_000
_SECTIONS = {
    "Start": (init.init, doctor.doctor, up.up, init.schema),
    "Fabric": (fabric.rdma_check, fabric.devices, fabric.hosts),
    "Look": (
        status.ls,
        status.status,
        why.why,
        logs.logs,
        journal.events,
        up.attach,
        journal.report,
        metrics.metrics,
    ),
    "Act": (update.update, execute.execute, inject.inject, down.down, down.prune),
}


class _Sections(click.Group):
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(f"{c.name:<10}", c.get_short_help_str(64)) for c in commands])


@click.group(
    "meshctl",
    cls=_Sections,
    commands=[command for commands in _SECTIONS.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
Examples:
  meshctl init && meshctl up mesh.yaml
  meshctl rdma-check --nodes 'gpu[01-16]'
  eval "$(_MESHCTL_COMPLETE=bash_source meshctl)"   # or zsh_source""",
)
@click.version_option(package_name="hostmesh", prog_name="meshctl")
def cli() -> None:
    """Allocate hosts, prove their fabric, and keep a trainer alive on them."""


def _log_to_stderr_on_request() -> None:
    wanted = os.environ.get(variables.LOG, "")
    if wanted.lower() == "debug":
        from meshctl import process_log

        process_log.start()
    elif wanted.lower() not in ("", "info"):
        raise ConfigError(f"{variables.LOG} is {wanted!r}; use debug or info")


def _is_under_home(path: object) -> bool:
    """An error there is the shared disk's, and no bug."""
    from meshctl.store import runfolder

    return str(path).startswith(str(runfolder.home()))


def main() -> None:
    # Most of a short command's objects are modules. Searching them for garbage, on the way in and
    # at exit, would only delay it.
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    atexit.register(gc.freeze)
    try:
        _log_to_stderr_on_request()
        sys.exit(cli(prog_name="meshctl", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except MeshError as error:
        click.echo(f"meshctl: {error}", err=True)
        sys.exit(error.exit_code)
    except OSError as error:
        if not _is_under_home(error.filename):
            raise
        click.echo(f"meshctl: cannot use {error.filename}: {error.strerror}", err=True)
        sys.exit(MeshError.exit_code)
    except click.Abort:
        sys.exit(INTERRUPTED)
