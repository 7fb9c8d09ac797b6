"""Launchers in a trainer's command. meshctl runs the command once for each worker, so a launcher
that was left in it would start a world of its own each time.

torchrun is taken out here. Others that are built on it join the replica's world from inside the
worker (`worker/compat/launcher.py`). The rest are refused, with the command to use instead.
"""

import contextlib
import itertools
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePath

from msgspec.structs import replace

from meshctl import text
from meshctl.config import shell, spec

_MODULES = {
    "torch.distributed.run": "torchrun",
    "torch.distributed.launch": "torch.distributed.launch",
    "accelerate.commands.launch": "accelerate launch",
}
_PROGRAMS = {
    **{name: name for name in ("torchrun", "deepspeed", "srun", "mpirun", "mpiexec")},
    "accelerate-launch": "accelerate launch",
}
_BUILT_ON_TORCHRUN = ("torchrun", "torch.distributed.launch", "accelerate launch")
_TORCHRUN_FLAGS = re.compile("m|module|no-python|run-path|standalone|use-env|virtual-local-rank")
# These say where the workers are and how they meet, which the mesh does.
_SHAPE = re.compile(r"nnode|nproc|node-rank|master|rdzv|standalone|local-addr|m$|module|no-python")
_DASH_M = re.compile(r"(?:-\w+\0)*?-m\0([^\0]+)")  # on Python's arguments, joined with NUL
SHELLS = ("bash", "sh", "zsh", "dash")
_MAX_WRAPPER_BYTES = 1 << 16
_KEEP_PYTHONPATH = "add :$PYTHONPATH to its value"
_SETS_PYTHONPATH = re.compile(r"(?m)^[^#\n]*\bPYTHONPATH=(?!.*\$\{?PYTHONPATH)")


@dataclass(frozen=True)
class Launch:
    """A command that starts with a launcher."""

    name: str
    command: list[str]  # what it would run; empty if that cannot be told
    options: dict[str, str]  # names are without dashes in front, and with - for _

    def option(self, beginning: str) -> str | None:
        """The value of the option whose name so begins, as argparse accepts abbreviations."""
        return next((v for name, v in self.options.items() if name.startswith(beginning)), None)

    def number(self, beginning: str) -> int | None:
        value = self.option(beginning) or ""
        return int(value) if value.isdecimal() and int(value) else None


def is_python(word: str) -> bool:
    return bool(re.fullmatch(r"python[0-9.]*", PurePath(word).name))


def parse(argv: Sequence[str]) -> Launch | None:
    first, *rest = argv
    python, name = "python", _PROGRAMS.get(PurePath(first).name)
    module = _DASH_M.match("\0".join(rest))
    if is_python(first) and module:
        words_matched = module[0].count("\0") + 1
        python, name, rest = first, _MODULES.get(module[1]), rest[words_matched:]
    elif os.sep in first:  # a console script belongs to the interpreter beside it
        python = str(PurePath(first).with_name("python"))
    if PurePath(first).name == "accelerate" and rest[:1] == ["launch"]:
        name, rest = "accelerate launch", rest[1:]
    if name is None:
        return None
    runs_python = name in (*_BUILT_ON_TORCHRUN, "deepspeed")
    is_torchrun = name.startswith("torch")
    options, rest = _torchrun_options(rest) if is_torchrun else _options(rest, takes_m=runs_python)
    if not (rest and runs_python) or "no-python" in options:
        return Launch(name, rest, options)
    is_module = options.keys() & {"m", "module"}
    return Launch(name, [python, *(["-m"] if is_module else []), *rest], options)


def _torchrun_options(words: list[str]) -> tuple[dict[str, str], list[str]]:
    options = {}
    while words and words[0].startswith("-"):
        name, equals, value = words[0].lstrip("-").partition("=")
        name, words = name.replace("_", "-"), words[1:]
        if not name:  # the -- that ends them
            break
        if not equals and not _TORCHRUN_FLAGS.fullmatch(name) and words:
            value, *words = words
        options[name] = value
    return options, words


def _options(words: list[str], *, takes_m: bool) -> tuple[dict[str, str], list[str]]:
    """Of a launcher whose flags we do not know, so the command begins at what looks like one."""

    def is_program(word: str) -> bool:
        name = PurePath(word).name
        is_known = is_python(word) or name in (*_PROGRAMS, *SHELLS, "accelerate")
        return not word.startswith("-") and (is_known or name.endswith((".py", ".sh")))

    def follows_m(index: int) -> bool:
        return index > 0 and words[index - 1] in ("-m", "--module") and words[index][:1] != "-"

    starts = (i for i, word in enumerate(words) if is_program(word) or (takes_m and follows_m(i)))
    start = next(starts, len(words))
    pairs = re.findall(r"(?:^| )--?([\w-]+)(?:[= ]([^- ]\S*))?", " ".join(words[:start]))
    return {name.replace("_", "-"): value for name, value in pairs}, words[start:]


def innermost(argv: Sequence[str]) -> list[str]:
    """The command without its launchers. Empty if it cannot be told."""
    launch = parse(argv) if argv else None
    return innermost(launch.command) if launch else list(argv)


def adapt(config: spec.Config) -> tuple[spec.Config, list[str]]:
    """A config that gives one world, and notes for the user. Raises ValueError if there is none."""
    trainer, mesh = config.trainer, config.mesh
    if trainer is None:
        return config, []
    launch = parse(trainer.command)
    if launch is None:
        return config, _examine_wrapper(trainer, mesh)
    if launch.name not in _BUILT_ON_TORCHRUN:
        if launch.name == "srun" or mesh.hosts_per_replica > 1 or (mesh.procs_per_host or 1) > 1:
            raise ValueError(_refusal(launch))
        return replace(config, mesh=replace(mesh, procs_per_host=1)), []  # it starts the others
    config = replace(config, mesh=_shaped_by(launch, mesh))
    if launch.name == "accelerate launch" and launch.option("main-process-ip") is None:
        at = next(i for i, word in enumerate(trainer.command, 1) if word.endswith("launch"))
        address = "--main_process_ip={master_addr}", "--main_process_port={master_port}"
        command = (*trainer.command[:at], *address, *trainer.command[at:])  # it insists on them
        return replace(config, trainer=replace(trainer, command=command)), []
    if launch.name != "torchrun" or "run-path" in launch.options or not launch.command:
        return config, []
    note = "meshctl starts the workers itself, in place of torchrun"
    if unused := [f"--{name}" for name in launch.options if not _SHAPE.match(name)]:
        note += f", whose {', '.join(unused)} meshctl does not use"
        if "--max-restarts" in unused:
            note += "; see recovery.max_restarts"
    return replace(config, trainer=replace(trainer, command=tuple(launch.command))), [note]


def _shaped_by(launch: Launch, mesh: spec.MeshConfig) -> spec.MeshConfig:
    hosts = mesh.hosts_per_replica
    told = launch.option("nnode") or launch.option("num-mach") or ""
    nodes = re.fullmatch(r"(\d+)(?::(\d+))?", told)  # a number, or torchrun's MIN:MAX
    if nodes and not int(nodes[1]) <= hosts <= int(nodes[2] or nodes[1]):
        raise ValueError(
            f"{launch.name} is told of {nodes[0]} nodes, but a replica has "
            f"{text.count(hosts, 'host')}; set mesh.hosts_per_replica, and {_use(launch)}"
        )
    procs = launch.number("nproc") or (launch.number("num-proc") or 0) // hosts
    if launch.name.startswith("torch") and launch.option("nproc") is None:
        procs = mesh.procs_per_host or 1
    if procs and mesh.procs_per_host not in (None, 1, procs):
        raise ValueError(
            f"{launch.name} is to start {text.count(procs, 'worker')} on a host, but "
            f"mesh.procs_per_host is {mesh.procs_per_host}; {_use(launch)}"
        )
    if not procs and launch.option("nproc") in ("gpu", "auto") and mesh.procs_per_host == 1:
        return replace(mesh, procs_per_host=None)  # one for each GPU
    return replace(mesh, procs_per_host=procs or mesh.procs_per_host)


def _use(launch: Launch) -> str:
    command = innermost(launch.command)
    return f"use `{shlex.join(command)}`" if command else "give only the command that it runs"


def _refusal(launch: Launch) -> str:
    fix = f"{_use(launch)}, which meshctl starts once for each worker"
    if launch.name.startswith("mpi"):
        fix += ", with `trainer.backend: mpi`"
    return f"{launch.name} would start workers of its own in each worker; {fix}"


def _examine_wrapper(trainer: spec.TrainerConfig, mesh: spec.MeshConfig) -> list[str]:
    """Notes on a shell script that wraps the trainer. Raises ValueError if it cannot work."""
    name, source = _wrapper(trainer)
    hides_python = bool(_SETS_PYTHONPATH.search(source))
    keep = f"{name} replaces PYTHONPATH, through which meshctl sees its workers"
    is_alone = mesh.hosts_per_replica == 1 and mesh.procs_per_host == 1
    commands = [] if is_alone else _unconditional(source)
    for launch in filter(None, map(parse, commands)):
        if launch.name == "srun":
            command = " ".join(innermost(launch.command))
            fix = f"make that line `{command}`" if command else "take srun out of that line"
            raise ValueError(
                f"{name} calls srun, and meshctl runs it once for each worker; {fix}. "
                "For an sbatch script, see `meshctl init --from`"
            )
        if hides_python:
            raise ValueError(f"{keep}, and calls {launch.name}; {_KEEP_PYTHONPATH}")
    if hides_python and trainer.snapshot:
        raise ValueError(f"{keep} and leads them to the snapshot; {_KEEP_PYTHONPATH}")
    return [f"{keep}; {_KEEP_PYTHONPATH}, for steps and stacks"] if hides_python else []


def _unconditional(source: str) -> Iterator[list[str]]:
    """The commands outside any block. One inside may well be skipped in a worker."""
    with contextlib.suppress(ValueError):  # the shell will say what is wrong with it
        for statement in shell.statements(source):
            words = list(statement.words)
            while words and (words[0] in ("exec", "time") or shell.ASSIGNMENT.fullmatch(words[0])):
                del words[0]
            if words:
                yield words


def missing_script(config: spec.Config) -> str | None:
    """A complaint, if the command runs a file that the workdir lacks and nothing may bring."""
    if not config.trainer or config.setup or config.container:
        return None
    words, workdir = list(config.trainer.command), config.trainer.workdir
    while len(words) > 1 and (words[0] == "env" or re.match(r"\w+=", words[0])):
        del words[0]
    program, *rest = words
    script = rest[0] if rest and (is_python(program) or program in SHELLS) else ""
    is_plain = re.fullmatch(r"[\w.][\w./-]*\.(py|sh)", script)  # in the workdir, no placeholder
    if is_plain and not os.path.exists(Path(workdir, script)):  # noqa: PTH110 (it never raises)
        return f"there is no {script} in {workdir}, where the workers run"
    return None


def _wrapper(trainer: spec.TrainerConfig) -> tuple[str, str]:
    """The name and the text of the shell script that the command is, if it is one."""
    first, *rest = trainer.command
    if PurePath(first).name in SHELLS:
        flags = list(itertools.takewhile(re.compile(r"-[a-z]+").fullmatch, rest))
        first = next(iter(rest[len(flags) :]), "")
        if any("c" in flag for flag in flags):
            return "the command", first
    elif not first.endswith(".sh"):
        return first, ""
    path = Path(trainer.workdir, first)
    try:
        is_small = path.is_file() and path.stat().st_size <= _MAX_WRAPPER_BYTES
        return first, path.read_text(errors="replace") if is_small else ""
    except OSError:  # its workers will say so
        return first, ""
