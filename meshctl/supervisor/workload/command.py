"""How a trainer's command is started, and by which interpreter."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshctl import entry, files, variables
from meshctl.config import launchers
from meshctl.config.spec import Plan, TrainerConfig

_VARYING = "replica|master_addr|master_port|node_rank|nodes|procs_per_host"
_PLACEHOLDER = re.compile(rf"(?<!\$)\{{({_VARYING})\}}|\{{(replica|replicas|run_dir)\}}")
# Read once, when Python or torch loads, so they cannot differ between forks of one server.
_READ_AT_IMPORT = re.compile(r"PYTHON|LD_|OMP_|MKL_|RUST_|MALLOC_|(PY)?TORCH")


def fill(template: str, values: Mapping[str, object]) -> str:
    """Replace placeholders such as `{nodes}`, but leave `${nodes}` for a shell to expand."""
    return _PLACEHOLDER.sub(lambda match: str(values[match[1] or match[2]]), template)


def varies(template: str) -> bool:
    """Whether it can differ between two workers or starts on one host."""
    return bool(re.search(rf"\{{({_VARYING})\}}", template))


def users_python(plan: Plan) -> str:
    """What `python` means: the image's, or the one that the job's script found. Empty for ours."""
    container = plan.config.container
    return container.python if container else os.environ.get(variables.USER_PYTHON, "")


@dataclass(frozen=True)
class Command:
    """A command, split where it is a Python interpreter running a script, a module or code."""

    argv: Sequence[str]
    python: str = ""  # empty for ours
    flags: Sequence[str] = ()
    script: Sequence[str] | None = None

    @classmethod
    def parse(cls, argv: Sequence[str], usual_python: str = "") -> "Command":
        if not launchers.is_python(argv[0]):
            return cls(argv)
        python = usual_python if argv[0] in ("python", "python3") else argv[0]
        python = "" if python == sys.executable and not usual_python else python
        plain, rest = [python or sys.executable, *argv[1:]], list(argv[1:])
        flags: list[str] = []
        while rest and re.fullmatch(r"-[uBO]+|-[XW].*", rest[0]):
            taken = 2 if rest[0] in ("-X", "-W") else 1
            flags, rest = flags + rest[:taken], rest[taken:]
        if rest and (not rest[0].startswith("-") or (rest[0] in ("-m", "-c") and rest[1:])):
            return cls(plain, python, [flag for flag in flags if flag != "-u"], rest)
        return cls(plain, python)

    @property
    def cold(self) -> list[str]:
        if self.script is None:
            return list(self.argv)
        return entry.command("meshctl.worker.shim", self.script, self.python, self.flags)


def interpreter(trainer: TrainerConfig, command: Command, usual_python: str) -> str:
    """The Python that runs the workers, as far as the command shows. Empty for ours."""
    path = command.python if command.script else usual_python
    # Our helpers start in other folders too.
    return str(Path(trainer.workdir, path)) if os.sep in path else path


def can_start_warm(trainer: TrainerConfig, command: Command) -> bool:
    varying = (name for name, value in trainer.env.items() if varies(value))
    return (
        trainer.warm_start
        and trainer.backend != "mpi"
        and command.script is not None
        and not command.flags
        and not any(map(_READ_AT_IMPORT.match, varying))
        and bool(command.python or importlib.util.find_spec("torch"))
    )


def mentions_torch(trainer: TrainerConfig) -> bool:
    """Whether importing torch ahead is sure to pay. If not, the first start will tell."""
    named = [word for word in trainer.command if word.endswith(".py")]  # behind a wrapper
    script = Command.parse(trainer.command).script or named or [""]
    source = " ".join(script) + "\n"
    if script[0] == "-m":
        module = script[1].replace(".", "/")
        for base in (trainer.workdir, str(Path(files.__file__).parents[1]), *sys.path):
            for name in (f"{module}.py", f"{module}/__main__.py"):
                source += files.read_text(Path(base, name)) or ""
    elif script[0] != "-c":
        source += files.read_text(Path(trainer.workdir, script[0])) or ""
    return bool(re.search(r"\b(import|from) [\w ,.]*\btorch|-m torch", source))
