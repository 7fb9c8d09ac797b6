"""What an agent and a supervisor are told when they start."""

import os
from pathlib import Path
from typing import NamedTuple

from meshctl import variables


class HostArgs(NamedTuple):
    """A job's script leaves these in the environment, for its agent and all below that."""

    run_dir: Path
    job: str
    host: str

    @classmethod
    def from_environment(cls) -> "HostArgs":
        env = os.environ
        return cls(Path(env[variables.RUN_DIR]), env[variables.JOB], env[variables.HOST])


class SupervisorArgs(NamedTuple):
    epoch: int
    silent_host: str = ""  # the last supervisor's, if its silence is why this one starts
    silence: float = 0  # how many seconds that has lasted
