"""Reading an sbatch script: its #SBATCH lines, its statements, and what a launch line holds."""

import io
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from pathlib import Path, PurePath
from typing import NamedTuple

from meshctl import text
from meshctl.config import launchers, sbatch_options, shell
from meshctl.errors import ConfigError

MAX_BYTES = 128 * 1024

_SHORT = dict(
    pair.split("=")
    for pair in """A=account a=array B=extra-node-info b=begin C=constraint c=cpus-per-task D=chdir
    d=dependency e=error F=nodefile G=gpus H=hold i=input J=job-name K=kill-on-bad-exit k=no-kill
    L=licenses l=label M=clusters m=distribution N=nodes n=ntasks O=overcommit o=output p=partition
    Q=quiet q=qos r=relative S=core-spec s=oversubscribe t=time u=unbuffered v=verbose W=wait
    w=nodelist x=exclude""".split()  # noqa: SIM905
)
_OLD_NAMES = {"cpu_bind": "cpu-bind", "tasks-per-node": "ntasks-per-node", "workdir": "chdir"}
_LONG = {*sbatch_options.KNOWN, *sbatch_options.RESERVED, *_SHORT.values()}
_FLAGS = sbatch_options.FLAGS | {"kill-on-bad-exit", "label", "no-kill", "quiet", "unbuffered"}
_FLAGS |= {"verbose", "overlap", "exact", "pty", "requeue", "no-requeue"}
_PROGRAM = re.compile(
    r"(.*/)?(python[0-9.]*|torchrun|accelerate|deepspeed|(ba)?sh|env|.*\.(sh|py))"
)
_CONTAINER_RUNTIMES = ("apptainer", "singularity")
_APPTAINER_VALUES = re.compile(
    "-[BHWSo]|--(bind|mount|home|workdir|scratch|overlay|env|env-file|pwd|cwd|no-mount)"
)
_DASH_C = re.compile(r"(?:-[\w-]+\0)*?-\w*c\0([^\0]*)")  # on words that are joined with NUL
_RUNNERS = ("uv", "poetry", "pixi", "conda")
_PREFIXES = ("exec", "time", "env", "nohup")


class ScriptOption(NamedTuple):
    line: int
    value: str | None  # None for a flag


ScriptOptions = dict[str, ScriptOption]


class Likelihood(IntEnum):
    """How likely a statement is to be the one that trains, by what it runs."""

    NONE = 0
    SRUN_OF_ANYTHING = 1
    PYTHON = 2
    SRUN_OF_A_SCRIPT = 3
    SRUN_OF_PYTHON = 4
    LAUNCHER = 5


@dataclass
class LaunchLine:
    """A statement, taken apart from the outside in."""

    line: int
    words: list[str] = field(default_factory=list)  # the command, with its launcher if it has one
    srun: ScriptOptions | None = None
    env: list[str] = field(default_factory=list)  # each NAME=value
    runner: list[str] = field(default_factory=list)  # such as `uv run`, which stays in front
    image: str | None = None  # apptainer's
    mounts: list[str] = field(default_factory=list)
    preamble: list[str] = field(default_factory=list)  # what comes first in its `bash -c`
    left_out: list[str] = field(default_factory=list)

    @property
    def likelihood(self) -> Likelihood:
        if not self.words:
            return Likelihood.NONE
        if launchers.parse(self.words):
            return Likelihood.LAUNCHER
        is_python = any(launchers.is_python(word) or word.endswith(".py") for word in self.words)
        is_program = _PROGRAM.fullmatch(self.words[0])
        if self.srun is not None:
            if is_python:
                return Likelihood.SRUN_OF_PYTHON
            return Likelihood.SRUN_OF_A_SCRIPT if is_program else Likelihood.SRUN_OF_ANYTHING
        is_run = is_program or self.runner
        is_chore = {"-c", "-", "pip", "venv", "-V", "--version"} & set(self.words[1:3])
        return Likelihood.PYTHON if is_python and is_run and not is_chore else Likelihood.NONE


def read(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}; give an sbatch script") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(
            f"{path}: a script may be {text.size(MAX_BYTES)} at most; give the one that sbatch gets"
        )
    not_text = ConfigError(f"{path} is not UTF-8 or UTF-16 text; give an sbatch script, as UTF-8")
    try:
        source = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise not_text from None
    if "\0" in source:
        raise not_text
    return io.StringIO(source, newline=None).read()


def directives(source: str) -> tuple[ScriptOptions, list[tuple[int, str]]]:
    """The options that sbatch would read, and a note on each line that it would not."""
    found: ScriptOptions = {}
    notes = []
    in_header = True
    for number, line in enumerate(source.split("\n"), 1):
        in_header = in_header and line.strip()[:1] in ("", "#")
        if not re.match(r"\s*#SBATCH\s", line):
            continue
        if not in_header or line[0] != "#":
            notes.append((number, "sbatch ignores an #SBATCH that is indented or after a command"))
            continue
        try:
            words = shlex.split(line.removeprefix("#SBATCH"), comments=True)
        except ValueError as error:
            raise ValueError(f"{number}: {str(error).lower()}; mend this #SBATCH line") from None
        if words[:1] in (["hetjob"], ["packjob"]):
            notes.append((number, "only the first component of a heterogeneous job is converted"))
            break
        options, rest = _options(words, number, _FLAGS | {"wait", "parsable"})
        found |= options
        if rest:
            notes.append((number, f"`{' '.join(rest)}` is left out: it is not an option"))
    return found, notes


def _options(
    typed: Sequence[str], line: int, flags: frozenset[str]
) -> tuple[ScriptOptions, list[str]]:
    """The options in front, under their long names, and the words after them."""
    found, words = {}, list(typed)
    while words and re.match("--?[A-Za-z]", words[0]):
        word = words.pop(0)
        if word.startswith("--"):
            name, equals, value = word[2:].partition("=")
            name = _OLD_NAMES.get(name, name)
            longer = [known for known in _LONG if known.startswith(name)]
            name = longer[0] if len(longer) == 1 else name  # getopt takes any unique beginning
        else:
            name, equals, value = _SHORT.get(word[1], word[1]), "", word[2:].removeprefix("=")
            if name in flags and value.isalpha():  # as in -lu
                words, value = [f"-{value}", *words], ""
        if not (equals or value or name in flags) and words and not words[0].startswith("-"):
            is_command = _PROGRAM.fullmatch(words[0]) or words[0] in _CONTAINER_RUNTIMES
            value = words.pop(0) if name in _LONG or not is_command else ""
        found[name] = ScriptOption(line, value if equals or value else None)
    return found, words


def launch_line(statement: shell.Statement, expander: shell.Expander) -> LaunchLine:
    launch = LaunchLine(statement.line)
    _take_apart(statement, expander, launch)
    return launch


def _take_apart(statement: shell.Statement, expander: shell.Expander, launch: LaunchLine) -> None:
    """Peel off what wraps the command, such as srun or `bash -c`, and note it in `launch`."""
    if statement.assignments:
        return
    words = expander.expand(statement.words)
    tail = " ".join(statement.tokens[len(statement.words) :]).replace("2>& 1", "").strip()
    if tail:
        launch.left_out.append(expander.restore(tail))
    while words:
        program, rest = PurePath(words[0]).name, words[1:]
        if shell.ASSIGNMENT.fullmatch(words[0]):
            launch.env.append(words[0])
        elif program == "srun":
            launch.srun, rest = _options(rest, launch.line, _FLAGS)
        elif program in _CONTAINER_RUNTIMES and rest[:1] == ["exec"]:
            rest = _apptainer(rest[1:], launch)
        elif program in _RUNNERS and rest[:1] == ["run"] and rest[1:]:
            launch.runner, rest = words[:2], rest[1:]
        elif program == "eval":
            _inner_shell(" ".join(rest), expander, launch)
            return
        elif program in ("bash", "sh") and (found := _DASH_C.match("\0".join(rest))):
            launch.words = words
            _inner_shell(found[1], expander, launch)
            return
        elif program not in _PREFIXES and words[0] != "--":
            break
        words = rest
    launch.words = words


def _inner_shell(source: str, expander: shell.Expander, launch: LaunchLine) -> None:
    try:
        inner = list(shell.statements(source))
    except ValueError:
        return  # the shell that is left in the command will say what is wrong
    if not inner:
        return
    # Reversed, so that the last of equally likely statements wins.
    chosen = max(reversed(inner), key=lambda one: launch_line(one, expander).likelihood)
    if launch_line(chosen, expander).likelihood > Likelihood.NONE:
        at = inner.index(chosen)
        launch.preamble += [expander.restore(one.text) for one in inner[:at]]
        launch.left_out += [expander.restore(one.text) for one in inner[at + 1 :]]
        _take_apart(chosen, expander, launch)


def _apptainer(words: list[str], launch: LaunchLine) -> list[str]:
    """Takes in the options and the image of `apptainer exec`, and returns its command."""
    while words and words[0].startswith("-"):
        name, equals, value = words.pop(0).partition("=")
        if not equals and words and _APPTAINER_VALUES.fullmatch(name):
            value = words.pop(0)
        if name in ("-B", "--bind"):
            launch.mounts += value.split(",")
        elif name == "--env":
            launch.env += re.split(r",(?=\w+=)", value)
        elif name not in ("--nv", "--rocm"):  # which meshctl gives where there are GPUs
            launch.left_out.append(f"{name} {value}".strip())
    launch.image = words[0] if words else None
    return words[1:]
