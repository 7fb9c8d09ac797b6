"""The plan of `meshctl up -- COMMAND`, which takes the place of `srun torchrun` with no config."""

import contextlib
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import PurePath

from msgspec.structs import replace

from meshctl import text
from meshctl.allocators.slurm import steps
from meshctl.config import launchers, values
from meshctl.config.load import load
from meshctl.config.spec import Plan
from meshctl.errors import ConfigError

# As long as torchrun gives. With more, our warning could come before the job's own --signal.
_CHECKPOINT_SECONDS = 30


def make(command: Sequence[str], overrides: Sequence[str]) -> Plan:
    """One replica on all hosts of the surrounding allocation, or else on this machine."""
    command = completed(command)
    settings: dict[str, object] = {
        "name": _name(command),
        "recovery": {"checkpoint_time": _CHECKPOINT_SECONDS},
    }
    if job := steps.surrounding_job():
        settings |= {"allocator": "slurm", "slurm": {"allocation": job}}
        mesh = load(settings, [each for each in overrides if each.startswith("mesh.")]).config.mesh
        hosts = len(steps.hosts_of(job))
        if hosts < mesh.replicas + mesh.spares:
            raise ConfigError(
                f"job {job} has {text.count(hosts, 'host')}, too few for "
                f"{text.count(mesh.replicas, 'replica')} and {text.count(mesh.spares, 'spare')}"
            )
        settings["mesh"] = {"hosts_per_replica": (hosts - mesh.spares) // mesh.replicas}
    return replace(load(settings, overrides, command), has_no_file=True)


def completed(command: Sequence[str]) -> Sequence[str]:
    """With the program that a shell or torchrun would put in front."""
    if re.match(r"\w+=", command[0]):
        return ["env", *command]
    if command[0].endswith(".py") and not shutil.which(command[0]):
        return ["python", *command]
    return command


def _name(command: Sequence[str]) -> str:
    """The job's, unless SLURM made that up, or else the script's."""
    words = " ".join(launchers.innermost(command) or command).split() or [""]
    script = next((word for word in words if word.endswith((".py", ".sh"))), words[0])
    if "-m" in words[1:-1] and launchers.is_python(words[0]):
        script = words[words.index("-m") + 1].replace(".", "-")
    job_name = os.environ.get("SLURM_JOB_NAME", "")
    is_made_up = job_name in ("wrap", "sbatch", "interactive", "bash") or "." in job_name
    for name in ("" if is_made_up else job_name, PurePath(script).stem):
        with contextlib.suppress(ValueError):
            return values.name(name)
    return "mesh"
