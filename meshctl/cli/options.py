"""Arguments and output that several commands share."""

import click

from meshctl.errors import ConfigError


def _run_names(_context: click.Context, _parameter: click.Parameter, typed: str) -> list[str]:
    from meshctl import files
    from meshctl.store import runfolder

    return [name for name in files.names(runfolder.home() / "runs") if name.startswith(typed)]


def not_blank(_context: click.Context, _parameter: click.Parameter, value: str | None) -> object:
    """For what narrows a command. From an unset shell variable, it must not come to mean all."""
    if value is not None and not value.replace(",", "").strip():
        raise click.BadParameter("it is empty; give a name, or leave it out")
    return value


name = click.argument("name", shell_complete=_run_names)
optional_name = click.argument("name", required=False, shell_complete=_run_names)
as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
overrides = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Override a config key."
)
only_hosts = click.option(
    "--host", "hosts", metavar="LIST", callback=not_blank, help="Only these hosts."
)
html = click.option("--html", type=click.Path(dir_okay=False), help="Also write an HTML page.")


def print_json(document: object) -> None:
    import msgspec

    click.echo(msgspec.json.format(msgspec.json.encode(document)))


def check_writable(path: str | None) -> None:
    """Refuse a page that cannot be written, before the work that fills it."""
    import os
    from pathlib import Path

    if path and not os.access(Path(path).parent, os.W_OK):
        raise ConfigError(f"cannot write {path}: its folder is missing or read-only")


def write_page(path: str, page: str) -> None:
    from pathlib import Path

    try:
        Path(path).write_text(page, encoding="utf-8")
    except OSError as error:
        raise ConfigError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"wrote {path}", err=True)


def seconds(option: str, value: str) -> float:
    from meshctl.config import values

    try:
        return values.duration(value)
    except ValueError as error:
        raise ConfigError(f"{option} is {value!r}: {error}") from None


def examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  meshctl {line}" for line in lines)
