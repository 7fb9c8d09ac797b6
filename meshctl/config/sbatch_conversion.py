"""The config that an sbatch script amounts to, with a note on all that does not carry over."""

import math
import os
import re
from functools import partial
from pathlib import Path
from typing import Any

from meshctl.config import (
    load,
    sbatch_command,
    sbatch_options,
    sbatch_script,
    sbatch_setup,
    shell,
    values,
)
from meshctl.config.sbatch_script import LaunchLine, Likelihood, ScriptOption, ScriptOptions
from meshctl.errors import ConfigError

_TASK_COUNTS = ("nodes", "ntasks", "ntasks-per-node")
_PER_TASK = ("cpu-bind", "gpu-bind", "mem-bind", "tres-bind", "distribution", "mpi")
_NEEDLESS_FOR_SRUN = ("jobid", "unbuffered", "overlap")
_OF_THE_STEP = ("network", "cpu-freq", "gpu-freq", "hint", "propagate", *sbatch_options.FLAGS)
_MAX_QUOTED = 60  # characters of a script's line that a note repeats
_JOB_CONTROL = re.compile(r"\bscontrol +requeue|^trap\b|^exec +[0-9&]?>")


class Conversion:
    """`convert` raises ValueError, whose text starts with a line number if one is to blame."""

    def __init__(self, source: str, submit_dir: Path) -> None:
        self._source, self.workdir = source, submit_dir
        self._options: ScriptOptions = {}
        self._expander = shell.Expander({})
        self.notes: list[tuple[int, str]] = []

    def convert(self) -> dict[str, Any]:
        """Text in the result is escaped for the config's reader. The workdir is left to add."""
        self._options, self.notes = sbatch_script.directives(self._source)
        job_variables = self._job_variables()
        if chdir := self._options.pop("chdir", None):
            self._enter(chdir.line, chdir.value or ".")
        statements = list(shell.statements(self._source))
        at = self._launch_index(statements, job_variables)
        self._expander = shell.Expander(job_variables)
        steps = self._steps(statements[:at])
        for name in ("MASTER_ADDR", "MASTER_PORT"):  # each worker is given its own
            self._expander.values.pop(name, None)
        launch = sbatch_script.launch_line(statements[at], self._expander)
        for statement in statements[at + 1 :]:
            if statement.tokens[0] not in ("wait", "exit"):
                self._quote(statement.line, "is left out: it comes after the launch line")
        for statement in statements[: at + 1]:
            if re.search(r"\$\{?[1-9@*]", re.sub("'[^']*'", "", statement.text)):
                self._quote(statement.line, "is read as if the script had no arguments")

        _, sbatch_tasks = self._shape()  # before srun's options change it
        allocated_cpus = sbatch_tasks * (self._number("cpus-per-task") or 1)
        srun = self._merge_srun(launch)
        hosts, tasks = self._shape()
        command, procs = sbatch_command.command(
            launch, hosts, tasks, self._expander, partial(self._note, launch.line)
        )
        reads = shell.names_in(command[-1]) if command[:2] == ["bash", "-c"] else set()
        exports = [f"export {self._expander.source([pair])}" for pair in launch.env]
        setup = sbatch_setup.entries(
            steps,
            self.workdir,
            shell.names_in(statements[at].text),
            reads | (shell.names_in(" ".join(exports)) - {"export"}),
            self._quote,
        )
        # `setup` runs in one host's step, where SLURM's variables no longer describe the whole job.
        for name, value in job_variables.items():
            setup = [_substitute(entry, name, value) for entry in setup]
        container = self._container(launch)
        config = {
            "name": self._name(),
            "allocator": "slurm",
            "mesh": {"hosts_per_replica": hosts, "procs_per_host": procs or "auto"},
            "slurm": self._slurm(hosts, tasks, allocated_cpus, srun),
            "container": container,
            "setup": setup + exports,
            "trainer": {"command": [escape(word) for word in command], "snapshot": True},
        }
        return {key: value for key, value in config.items() if value}

    def _note(self, line: int, message: str) -> None:
        self.notes.append((line, self._expander.restore(message)))

    def _quote(self, line: int, message: str) -> None:
        typed = self._source.split("\n")[line - 1].strip(" \t\\")
        if len(typed) > _MAX_QUOTED:
            typed = typed[: _MAX_QUOTED - len("...")] + "..."
        self._note(line, f"`{typed}` {message}")

    def _number(self, name: str) -> int | None:
        line, value = self._options.get(name, (0, None))
        found = re.fullmatch(r"(?:[\w.-]+:)?([1-9][0-9]{0,8})(-[0-9]+)?", value or "")
        if value and (not found or found[2]):
            outcome = f"is taken as {found[1]}" if found else "is left out: it is not a number"
            self._note(line, f"--{name}={value} {outcome}")
        return int(found[1]) if found else None

    def _shape(self) -> tuple[int, int]:
        """The number of hosts, and of tasks on each."""
        hosts, total, each = map(self._number, _TASK_COUNTS)
        hosts = hosts or (math.ceil(total / each) if total and each else 1)
        if total:
            return hosts, math.ceil(total / hosts)
        return hosts, each or 1

    def _job_variables(self) -> dict[str, str]:
        hosts, tasks = self._shape()
        _, gres = self._options.get("gres", (0, None))
        gpus = re.search(r"\bgpu(?::[\w.-]+)?:([0-9]+)", gres or "")
        known = {
            **dict.fromkeys(("NNODES", "JOB_NUM_NODES"), hosts),
            **dict.fromkeys(("NTASKS", "NPROCS"), hosts * tasks),
            "NTASKS_PER_NODE": tasks,
            "CPUS_PER_TASK": self._number("cpus-per-task"),
            "GPUS_PER_NODE": self._number("gpus-per-node"),
            "GPUS_ON_NODE": gpus[1] if gpus else self._number("gpus-per-node"),
            "GPUS": self._number("gpus"),
            "SUBMIT_DIR": self.workdir,
        }
        return {f"SLURM_{name}": str(value) for name, value in known.items() if value}

    def _launch_index(self, statements: list[shell.Statement], known: dict[str, str]) -> int:
        """Which statement trains: the likeliest, then one that says "train", then the first."""
        expander, scores = shell.Expander(known), []
        for statement in statements:
            likelihood = sbatch_script.launch_line(statement, expander).likelihood
            scores.append((likelihood, "train" in statement.text))
            expander.follow(statement)
        best = max(scores, default=(Likelihood.NONE, False))
        likelihood, _ = best
        nested = [statement for statement in statements if sbatch_command.hides_a_launch(statement)]
        if nested and likelihood < Likelihood.SRUN_OF_A_SCRIPT:
            raise ValueError(
                f"{nested[0].line}: the launch line is inside a block or behind a condition; "
                "convert a copy in which it stands alone"
            )
        if likelihood == Likelihood.NONE:
            raise ValueError(
                " no line runs srun, torchrun, accelerate, deepspeed or python outside a block; "
                "give the script that starts the training"
            )
        return scores.index(best)

    def _steps(self, statements: list[shell.Statement]) -> dict[shell.Statement, Path]:
        """What is to run before the launch, each with the folder that it ran in."""
        steps = {}
        for statement in statements:
            other = sbatch_script.launch_line(statement, self._expander)
            if _JOB_CONTROL.search(statement.text):
                self._quote(
                    statement.line,
                    "is left out: meshctl has the job's signals and output; "
                    "see slurm.signal and recovery.resubmit",
                )
            elif (
                other.srun is not None
                or other.likelihood > Likelihood.PYTHON
                or sbatch_command.hides_a_launch(statement)
            ):
                self._quote(statement.line, "is left out: a config has one launch line")
            elif statement.tokens[0] in ("cd", "pushd"):
                self._enter(statement.line, (other.words[1:] or [str(Path.home())])[-1])
            else:
                steps[statement] = self.workdir
                if "cd" in statement.tokens:
                    self._quote(statement.line, "has a cd, which does not set trainer.workdir")
            self._expander.follow(statement)
        return steps

    def _enter(self, line: int, folder: str) -> None:
        target = self.workdir / os.path.expandvars(self._expander.restore(folder))
        if os.path.isdir(target):  # noqa: PTH112 (which never raises)
            self.workdir = Path(os.path.normpath(target))
        else:
            self._note(line, f"{folder} is not a folder here; set trainer.workdir")

    def _merge_srun(self, launch: LaunchLine) -> list[str]:
        """Moves srun's options for the job among sbatch's, and returns those for the step."""
        kept, given = [], launch.srun or {}
        if given.keys() & {"nodes", "ntasks-per-node"}:
            self._options.pop("ntasks", None)
        for name, (line, value) in given.items():
            typed = _long_option(name, value)
            is_for_the_job = name in sbatch_options.KNOWN and name not in _OF_THE_STEP
            if name == "chdir":
                self._enter(line, value or ".")
            elif name in _NEEDLESS_FOR_SRUN:
                continue
            elif not (name.startswith("container-") or self._expander.is_known(value or "")):
                self._note(line, f"srun's {typed} is left out: its value is known only in the job")
            elif name in (*_TASK_COUNTS, "gpus", "cpus-per-task") or "container-" in name:
                self._options[name] = ScriptOption(line, value)
            elif why := sbatch_options.RESERVED_FOR_SRUN.get(name):
                self._note(line, f"srun's {typed} is left out: {why}")
            elif name in _PER_TASK:
                self._note(line, f"srun's {typed} is left out: a host's workers share one task")
            elif is_for_the_job:
                self._options.setdefault(name, ScriptOption(line, value))
            else:
                kept.append(escape(typed))
        return kept

    def _name(self) -> str | None:
        line, name = self._options.pop("job-name", (0, None))
        try:
            return name and escape(values.name(name))
        except ValueError as error:
            self._note(line, f"the job's name is left out: {error}")
            return None

    def _container(self, launch: LaunchLine) -> dict[str, Any] | None:
        _, image = self._options.pop("container-image", (0, None))
        _, mounts = self._options.pop("container-mounts", (0, None))
        runtime = "apptainer" if launch.image else "pyxis"
        image = launch.image or image
        if not image:
            return None

        def path(typed: str) -> str:
            """A variable in it is left for `up`, and must be set by then."""
            restored = "".join(map(self._expander.restore, escape(typed)))
            if set(filter(None, shell.names_in(restored))) - os.environ.keys() or "$(" in restored:
                self._note(launch.line, f"{typed} is known only in the job; mend it in `container`")
                return escape(restored)
            exists = os.path.exists(self.workdir / restored.split(":")[0])  # noqa: PTH110
            is_local = restored.startswith(".") or (exists and "://" not in restored)
            return os.path.normpath(self.workdir / restored) if is_local else restored

        paths = [*launch.mounts, *filter(None, (mounts or "").split(","))]
        section = {"image": path(image), "runtime": runtime, "mounts": list(map(path, paths))}
        return {key: value for key, value in section.items() if value}

    def _slurm(self, hosts: int, tasks: int, cpus: int, srun: list[str]) -> dict[str, Any]:
        options = self._options
        cpus = max(cpus, tasks * (self._number("cpus-per-task") or 1))
        if cpus > 1 and "cpus-per-gpu" not in options:
            options["cpus-per-task"] = ScriptOption(0, str(cpus))
        for name, factor in (("gpus", 1 / hosts), ("gpus-per-task", tasks)):
            count = self._number(name)
            line, value = options.pop(name, (0, None))
            if count and value and "gpu" not in str(options.get("gres")):
                each = re.sub("[0-9]+$", str(math.ceil(round(count * factor, 6))), value)
                options.setdefault("gpus-per-node", ScriptOption(line, each))
        line, total = options.get("ntasks", (0, None))
        is_as_asked = total == str(hosts * tasks) and options.keys() & {"nodes", "ntasks-per-node"}
        if total and total != "1" and not is_as_asked:
            self._note(line, f"--ntasks={total} is taken as {tasks} on each of {hosts} hosts")

        section: dict[str, Any] = {}
        for name, (line, value) in options.items():
            if name in _TASK_COUNTS:
                continue
            typed = _long_option(name, value)
            if why := _objection(name, value, tasks):
                self._note(line, f"{typed} is left out: {why}")
            elif name in sbatch_options.KNOWN:
                section[name.replace("-", "_")] = True if value is None else escape(value)
            else:
                section.setdefault("extra", []).append(escape(typed))
        return section | ({"srun": srun} if srun else {})


def escape(value: str) -> str:
    """Text that the config's reader will not expand."""
    return value.replace("${", "$${")


def _long_option(name: str, value: str | None) -> str:
    return f"--{name}" if value is None else f"--{name}={value}"


def _substitute(source: str, name: str, value: str) -> str:
    """Bash with `value` in place of $NAME, ${NAME} and ${NAME:-default}."""
    return re.sub(rf"\${name}\b|\$\{{{name}(:?-[^{{}}]*)?\}}", lambda _: value, source)


def _objection(name: str, value: str | None, tasks: int) -> str | None:
    """Why an option of sbatch's cannot go under `slurm`."""
    if "container-" in name:
        return "the `container` section has only an image and mounts"
    if name in sbatch_options.RESERVED:
        return sbatch_options.RESERVED[name]
    if name in _PER_TASK and tasks > 1:
        return "a host's workers share one task"
    try:
        load.load({"slurm": {"extra": [_long_option(name, value)]}})
    except ConfigError as error:
        return str(error).removeprefix("config: ")
    return None
