"""The statements before an sbatch script's launch line, as a config's `setup`."""

import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path

from meshctl.config import shell

WORKER_VARIABLES = frozenset({"MASTER_ADDR", "MASTER_PORT", "RANK", "LOCAL_RANK", "WORLD_SIZE"})

_RENDEZVOUS_NAME = re.compile(
    r"(?i)(master|head|main|rdzv)(_?(node|host|process|addr|address|ip|port|endpoint))+(_?name)?"
    r"|master|(node_|local_)?rank|world_size"
)
_FINDS_HOSTS = re.compile(r"scontrol +show +hostname|\bsrun\b.*\bhostname\b")
_HOLDS_A_LAUNCH = re.compile(r"torchrun|torch\.distributed|accelerate launch|deepspeed |\.py\s")
_OFTEN_FAILS = re.compile(
    r"(test|command|which|type|grep|pgrep|nvidia-smi|ibstat|ulimit|ln|clear)\b"
    r"|\[|conda deactivate|mkdir (?!.*-p)|(source|\.) \S*(bashrc|profile)"
)
_WRITES = re.compile(
    r"\b(cp|mv|rsync|tar|unzip|wget|curl|git|make|install|sbatch|srun|python[0-9.]*)\s"
)
_DELETES = re.compile(r"(?<![\w-])(rm|rmdir)\s|\s-delete\b")
_VARIES = re.compile(r"(\$\(|`) *(date|mktemp|uuidgen|shuf)\b|\$\{?RANDOM\b")
_IGNORES_THE_FOLDER = re.compile(r"(module|ml|set|ulimit|conda activate) [^.]|(source|\.) [/~]")


def entries(
    steps: Mapping[shell.Statement, Path],
    workdir: Path,
    launch_reads: set[str],
    command_reads: set[str],
    note: Callable[[int, str], None],
) -> list[str]:
    """`steps` have the folders that they ran in. `command_reads` is what workers still expand."""
    setup, here = [], workdir
    kept = _needed(list(steps), launch_reads, command_reads, note)
    for step in kept:
        if _DELETES.search(step.text):
            note(
                step.line, "is left out: `setup` runs again in each new job, and this deletes files"
            )
            continue
        is_plain = step.assignments and not re.search(r"PWD|\$\(|`", step.text)
        if steps[step] != here and not (is_plain or _IGNORES_THE_FOLDER.match(step.text)):
            here = steps[step]
            setup.append(f"cd {shlex.quote(str(here))}")
        setup.append(_entry(step, note))
    if here != workdir:
        setup.append(f"cd {shlex.quote(str(workdir))}")
    exported = {name for step in kept if step.tokens[0] == "export" for name in step.sets}
    hidden = command_reads - exported - WORKER_VARIABLES - {"HOME", "USER", "PWD"}
    if setup and (names := sorted(name for name in hidden if not name.startswith("SLURM"))):
        setup.append(f"export {' '.join(names)}")
    return setup


def _needed(
    steps: list[shell.Statement],
    launch_reads: set[str],
    command_reads: set[str],
    note: Callable[[int, str], None],
) -> list[shell.Statement]:
    """Without the rendezvous and the parts of the launch line, unless other steps use them."""
    rendezvous: set[str] = set()
    for step in steps:
        is_derived = step.tokens[0] != "export" and shell.names_in(step.text) & rendezvous
        if step.assignments and (is_derived or _FINDS_HOSTS.search(step.text)):
            rendezvous |= step.sets
        rendezvous |= set(filter(_RENDEZVOUS_NAME.fullmatch, step.sets))
    parts = _parts_of_the_launch(steps, launch_reads)
    replaced = rendezvous | parts
    kept: list[shell.Statement] = []
    wanted = command_reads - WORKER_VARIABLES
    for step in reversed(steps):
        reads = shell.names_in(step.text)
        only_prints = step.tokens[0] == "echo" and step.words == step.tokens
        only_sets = step.assignments or step.tokens[0] == "if"
        is_needless = only_sets and step.sets and step.sets <= replaced - wanted
        if only_prints and reads & replaced:
            note(step.line, "is left out: it prints a variable that the config replaces")
        elif not is_needless:
            kept.insert(0, step)
            wanted |= reads
        elif not step.sets <= parts or _FINDS_HOSTS.search(step.text):
            note(step.line, "is left out: meshctl sets up the rendezvous")
    return kept


def _parts_of_the_launch(steps: list[shell.Statement], launch_reads: set[str]) -> set[str]:
    """Variables that serve only to build the launch line. The trainer may read exported ones."""
    used = set(launch_reads)
    for step in reversed(steps):
        if step.assignments and step.sets <= used:
            used |= shell.names_in(step.text)
    commands: set[str] = set()
    private: set[str] = set()
    for step in steps:
        if not step.assignments:
            continue
        if _HOLDS_A_LAUNCH.search(step.text) or shell.names_in(step.text) & commands:
            commands |= step.sets
        elif step.tokens[0] != "export":
            private |= step.sets
    return used & (commands | private)


def _entry(step: shell.Statement, note: Callable[[int, str], None]) -> str:
    """The step's text, with `|| true` if it may well fail where the script would have gone on."""
    redirects = {">", ">>"} & set(step.tokens) and "/dev/null" not in step.tokens
    if redirects or _WRITES.search(step.text) or step.text.endswith("&"):
        note(step.line, "ran once, and now runs on every host at once; check that it can")
    if step.assignments and _VARIES.search(step.text):
        note(step.line, "now gives each host another value; for a folder, use {run_dir}")
    is_guarded = "&&" in step.tokens and any(test in step.tokens for test in shell.TESTS)
    if "||" in step.tokens or step.text.endswith("&"):
        return step.text
    if not (is_guarded or _OFTEN_FAILS.match(step.text)):
        return step.text
    return f"{{ {step.text}\n}} || true" if "<<" in step.text else f"{step.text} || true"
