"""`init` and `schema`: help with writing a config."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("init my-project"))
@click.argument("folder", default=".", metavar="[DIR]", type=click.Path(file_okay=False))
def init(folder: str) -> None:
    """Write a mesh.yaml and a train.py that run as they are.

    Where SLURM answers, it also writes a slurm.yaml for the default partition.
    """
    import shlex
    from pathlib import Path

    from meshctl.cli import templates

    for path in templates.write(Path(folder)):
        click.echo(f"wrote {path}", err=True)
    click.echo(f"Next: meshctl up {shlex.quote(str(Path(folder, 'mesh.yaml')))}", err=True)


@click.command(epilog=options.examples("schema > mesh.schema.json"))
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from meshctl.config.schema import schema

    options.print_json(schema())
