"""`init` and `schema`: help with writing a config."""

import click

from meshctl.cli import options


@click.command(epilog=options.examples("init my-project", "init --from train.sbatch"))
@click.argument("folder", default=".", metavar="[DIR]", type=click.Path(file_okay=False))
@click.option("--from", "script", metavar="SCRIPT", help="Convert this sbatch script instead.")
def init(folder: str, script: str | None) -> None:
    """Write a mesh.yaml and a train.py that run as they are.

    Where SLURM answers, it also writes a slurm.yaml for the default partition.

    With --from, it writes only the mesh.yaml that an sbatch script amounts to, and tells what it
    could not carry over. Run it in the folder where you run sbatch. The script is never run.
    """
    import shlex
    from pathlib import Path

    from meshctl.cli import conversion, templates

    config = Path(folder, "mesh.yaml")
    if script is None:
        written = templates.write(Path(folder))
    else:
        for note in conversion.write(Path(script), config):
            click.echo(note, err=True)
        written = [config]
    for path in written:
        click.echo(f"wrote {path}", err=True)
    click.echo(f"Next: meshctl up {shlex.quote(str(config))}", err=True)


@click.command(epilog=options.examples("schema > mesh.schema.json"))
def schema() -> None:
    """Print the config's JSON Schema, for editors."""
    from meshctl.config.schema import schema

    options.print_json(schema())
