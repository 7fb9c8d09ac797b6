"""An sbatch script's launch line, as the command of one worker."""

import itertools
import math
import re
from collections.abc import Callable

from meshctl.config import launchers, shell
from meshctl.config.sbatch_script import LaunchLine

_ACCELERATE_TOPOLOGY = re.compile(
    r"--(num.processes|num.machines|machine.rank|main.process.(ip|port)|rdzv.\w+|same.network)(=.*)?"
)
_TORCHRUN_TOPOLOGY = re.compile(
    r"nnode|nproc|node-rank|master|rdzv|standalone|local-addr|m$|module|no-python|use-env"
    r"|num-(gpus|nodes)|hostfile|np?$"
)
_LAUNCHES = re.compile(r"srun|torchrun|accelerate|deepspeed|mpirun|torch\.distributed\.\w+")


def command(
    launch: LaunchLine,
    hosts: int,
    tasks: int,
    expander: shell.Expander,
    note: Callable[[str], None],
) -> tuple[list[str], int | None]:
    """The trainer's command, and the workers on each host."""
    words = launch.words
    procs: int | None = 1 if launch.srun is None else tasks
    launcher = launchers.parse(words)
    for part in launch.left_out:
        note(f"`{part}` is left out of the launch line")
    if launcher:
        words, procs = _without_launcher(launch, launcher, hosts, note)
    elif launch.srun is None and hosts > 1:
        note("without srun this ran on one host, and now runs on each")
    elif any(word.endswith(".sh") or _LAUNCHES.fullmatch(word) for word in words):
        note("if this starts a launcher, set mesh.procs_per_host to its count")
    # A word that is one mark is a whole expansion of unknown value, such as $LAUNCHER.
    if any(len(word) == 1 and not expander.is_known(word) for word in words[:2]):
        note(f"check that `{' '.join(words[:2])}` holds no launcher or options of one")
    words = [*launch.runner, *words]
    if launch.preamble or not expander.is_known("".join(words)):
        script = "\n".join([*launch.preamble, f"exec {expander.source(words)}"])
        if re.search(r"\$\([^(]|`", script) or launch.preamble:
            note("each worker now runs the shell code in the command")
        if re.search(r"\$\{\w+\[", script):
            note("an array cannot reach workers; write out its items")
        words = ["bash", "-c", script]
    return words, procs


def _without_launcher(
    launch: LaunchLine, launcher: launchers.Launch, hosts: int, note: Callable[[str], None]
) -> tuple[list[str], int | None]:
    name, words = launcher.name, launchers.innermost(launch.words)
    each = launcher.option("nproc") or launcher.option("num-gpus")
    total = launcher.option("num-proc") or launcher.options.get("np", launcher.options.get("n"))
    typed = each or total or ("1" if name.startswith("torch") else "auto")
    procs = None
    if typed.isdecimal():
        procs = int(typed) if each else math.ceil(int(typed) / hosts)
    if not procs and typed not in ("auto", "gpu"):
        note(f"{typed} workers is taken as one for each GPU")
    nodes = launcher.number("nnode") or launcher.number("num-mach") or hosts
    if nodes != hosts:
        note(f"{name} is told of {nodes} nodes, but the job has {hosts}")
    if name == "accelerate launch":
        return _without_topology(launch.words, len(launcher.command[1:])), procs
    if not words:
        raise ValueError(f"{launch.line}: cannot tell what {name} runs; name a .py file there")
    if unused := [f"--{key}" for key in launcher.options if not _TORCHRUN_TOPOLOGY.match(key)]:
        note(f"{name}'s {', '.join(unused)} is left out, as is {name}")
    if name in ("deepspeed", "torch.distributed.launch") and "use-env" not in launcher.options:
        note(f"{name} passed --local_rank; read LOCAL_RANK in its place")
    if name.startswith("mpi"):
        note("if the trainer itself uses MPI, set `trainer.backend: mpi`")
    return words, procs


def hides_a_launch(statement: shell.Statement) -> bool:
    """Whether a launcher is run in a block, or after another command."""
    return any(
        _LAUNCHES.fullmatch(token) and before in (*shell.BEFORE_A_COMMAND, "-m", "time", "exec")
        for before, token in itertools.pairwise(statement.tokens)
        if token not in statement.words
    )


def _without_topology(words: list[str], command_length: int) -> list[str]:
    """`accelerate launch` joins the replica's world by itself, so it is told of no other."""
    end = len(words) - command_length
    kept, is_value = [], False
    for word in words[:end]:
        if _ACCELERATE_TOPOLOGY.fullmatch(word):
            is_value = "=" not in word and "same" not in word  # --same_network takes none
        elif is_value:
            is_value = False
        else:
            kept.append(word)
    return [*kept, *words[end:]]
