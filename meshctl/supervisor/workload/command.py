"""How a trainer's command is started, and with which variables."""

import importlib.util
import os
import re
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from meshctl import files
from meshctl.config.spec import Plan, TrainerConfig
from meshctl.supervisor.workload import failures

_PLACEHOLDER = re.compile(r"\{(replica|replicas|run_dir)\}")
# Read once, when Python or torch loads, so they cannot differ between forks of one server.
_READ_AT_IMPORT = re.compile(r"PYTHON|LD_|OMP_|MKL_|RUST_|MALLOC_|(PY)?TORCH")
_QUORUM_RETRY_SECONDS = 0.25
_USUAL_HANG_SECONDS = 600  # stands in for a hang_timeout that is off
_RESTART_SECONDS = 60
_MOVE_TIMEOUTS = 6  # host_timeouts to lose a host, elect a supervisor and start a lighthouse


def fill(template: str, values: Mapping[str, object]) -> str:
    return _PLACEHOLDER.sub(lambda match: str(values[match[1]]), template)


@dataclass(frozen=True)
class Command:
    """A command, split where it is the run's Python running a script, a module or code."""

    argv: Sequence[str]
    flags: Sequence[str] = ()
    script: Sequence[str] | None = None

    @classmethod
    def parse(cls, argv: Sequence[str]) -> "Command":
        if argv[0] not in ("python", "python3", sys.executable):
            return cls(argv)
        plain, rest = [sys.executable, *argv[1:]], list(argv[1:])
        flags: list[str] = []
        while rest and re.fullmatch(r"-[uBO]+|-[XW].*", rest[0]):
            taken = 2 if rest[0] in ("-X", "-W") else 1
            flags, rest = flags + rest[:taken], rest[taken:]
        if rest and (not rest[0].startswith("-") or (rest[0] in ("-m", "-c") and rest[1:])):
            return cls(plain, [flag for flag in flags if flag != "-u"], rest)
        return cls(plain)

    @property
    def cold(self) -> list[str]:
        if self.script is None:
            return list(self.argv)
        return [sys.executable, *self.flags, "-P", "-m", "meshctl.worker.shim", *self.script]


def can_start_warm(trainer: TrainerConfig) -> bool:
    command = Command.parse(trainer.command)
    varying = (name for name, value in trainer.env.items() if "{replica}" in value)
    return (
        trainer.warm_start
        and trainer.backend != "mpi"
        and command.script is not None
        and not command.flags
        and not any(map(_READ_AT_IMPORT.match, varying))
        and importlib.util.find_spec("torch") is not None
    )


def mentions_torch(trainer: TrainerConfig) -> bool:
    """Whether importing torch ahead is sure to pay. If not, the first start will tell."""
    script = Command.parse(trainer.command).script or [""]
    source = " ".join(script) + "\n"
    if script[0] == "-m":
        module = script[1].replace(".", "/")
        for base in (trainer.workdir, str(Path(files.__file__).parents[1]), *sys.path):
            for name in (f"{module}.py", f"{module}/__main__.py"):
                source += files.read_text(Path(base, name)) or ""
    elif script[0] != "-c":
        source += files.read_text(Path(trainer.workdir, script[0])) or ""
    return bool(re.search(r"\b(import|from) [\w ,.]*\btorch|-m torch", source))


def host_variables(plan: Plan, run_dir: Path, procs: int) -> dict[str, str]:
    """What all workers on a host share. A variable that the user has set is left alone."""
    config, trainer = plan.config, plan.config.trainer
    assert trainer
    defaults = {"PYTHONUNBUFFERED": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1", "RUST_LOG": "warn"}
    if procs > 1 or (plan.on_one_machine and plan.hosts > 1):
        defaults["OMP_NUM_THREADS"] = "1"
    if config.lighthouse:
        # Survivors must outwait a hung peer and a silent host, or their state dies with them.
        recovery = config.recovery
        deadlock = failures.DEADLOCK_TIMEOUTS * (recovery.hang_timeout or _USUAL_HANG_SECONDS)
        outage = recovery.replace_timeout + _MOVE_TIMEOUTS * recovery.host_timeout
        patience = max(deadlock + _RESTART_SECONDS, outage)
        defaults["TORCHFT_QUORUM_TIMEOUT_SEC"] = str(round(patience))
        # torchft spreads its retries evenly over the timeout.
        defaults["TORCHFT_QUORUM_RETRIES"] = str(round(patience / _QUORUM_RETRY_SECONDS))
    values = {"replicas": config.mesh.replicas, "run_dir": run_dir}
    return {
        **{name: value for name, value in defaults.items() if name not in os.environ},
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ.get('PATH', os.defpath)}",
        **{name: fill(v, values) for name, v in trainer.env.items() if "{replica}" not in v},
    }
