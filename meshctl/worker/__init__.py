"""Code that runs in the processes an agent starts, beside the user's. It imports little."""

import os

from meshctl import variables

MAX_FORK_REQUEST = 1 << 17  # bytes; a worker whose request is longer starts cold
STDOUT, STDERR = 1, 2


def own_address() -> str:
    """This host's checked address, as a URL spells it."""
    ip = os.environ[variables.ADDRESS]
    return f"[{ip}]" if ":" in ip else ip


def set_up_fork(output: int, cwd: str, env: dict[str, str]) -> None:
    """Give a forked process the output, folder and variables that a new one would start with."""
    os.dup2(output, STDOUT)
    os.dup2(output, STDERR)
    os.close(output)
    os.chdir(cwd)
    os.environ.update(env)
