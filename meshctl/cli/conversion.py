"""The file that `meshctl init --from` writes."""

import os
import re
import shlex
import sys
import tempfile
from pathlib import Path
from typing import Any

import yaml

from meshctl.config import load, sbatch_script
from meshctl.config.sbatch_conversion import Conversion, escape
from meshctl.errors import ConfigError

_ABOUT_SETUP = (
    "`setup` runs on every host, and each entry must succeed. sbatch ran those lines once and went "
    "on after a failure; add `|| true` where that is wanted"
)


class _Dumper(yaml.SafeDumper):
    def represent_text(self, value: str) -> yaml.ScalarNode:
        if re.fullmatch("[0-9]+", value):  # the config's reader takes it as typed
            return self.represent_scalar("tag:yaml.org,2002:int", value)
        return self.represent_scalar("tag:yaml.org,2002:str", value, "|" if "\n" in value else None)


_Dumper.add_representer(str, _Dumper.represent_text)


def write(script: Path, target: Path) -> list[str]:
    """Write the config that `script` amounts to, and return notes on what differs."""
    if os.path.lexists(target):
        raise ConfigError(f"not overwriting {target}; give `meshctl init` another folder")
    conversion = Conversion(sbatch_script.read(script), Path.cwd())
    try:
        config = conversion.convert()
    except ValueError as error:
        raise ConfigError(f"{script}:{error}") from None
    except RecursionError:
        raise ConfigError(f"{script}: nested too deeply; simplify its launch line") from None
    workdir = conversion.workdir
    is_near = workdir.is_relative_to(Path.cwd())
    trainer = config["trainer"]
    trainer["workdir"] = escape(
        os.path.relpath(workdir, target.parent) if is_near else str(workdir)
    )
    # As one string it reads best, but then the reader would take a quoted && for the shell's.
    if not re.search(r"[$;&|<>\\\n]", "".join(trainer["command"])):
        trainer["command"] = shlex.join(trainer["command"])

    notes = [f"{script}:{line}: {message}" for line, message in sorted(set(conversion.notes))]
    if "setup" in config:
        notes.append(_ABOUT_SETUP)
    notes = ["".join(c if c.isprintable() else " " for c in note) for note in notes]
    comments = [f"Converted from {script.name!r} by `meshctl init --from`.", *notes]
    content = "".join(f"# {comment}\n" for comment in comments) + _dump(config)
    _verify(content, script, workdir)
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.open("x", encoding="utf-8") as file:
            file.write(content)
    except OSError as error:
        raise ConfigError(f"cannot write {target}: {error.strerror}") from None
    return notes


def _dump(config: dict[str, Any]) -> str:
    return yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=sys.maxsize)


def _verify(content: str, script: Path, workdir: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        trial = Path(folder, "mesh.yaml")
        trial.write_text(content, encoding="utf-8")
        try:
            load.load(trial, [f"trainer.workdir={escape(str(workdir))}"])
        except ConfigError as error:
            cause = re.sub(rf"^{re.escape(str(trial))}[:0-9]* ", "", str(error))
            raise ConfigError(f"{script} gives a config that cannot run: {cause}") from None
