"""What an agent and a supervisor are told when they start."""

import os
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from meshctl import variables
from meshctl.config.spec import Plan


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


class Handover(Struct, frozen=True):
    """A supervisor's standard input: all that it needs to take over without the shared disk."""

    plan: Plan
    key: bytes
    voters: list[str]
    backup: list[bytes]  # the journal's lines, as the voters hold them
