"""Code that runs in the processes an agent starts, beside the user's.

It runs in the user's interpreter, so it needs nothing but the standard library of Python 3.10.
"""

import os
from collections.abc import Mapping

from meshctl import entry, system, variables

MAX_FORK_REQUEST = 1 << 17  # bytes; a worker whose request is longer starts cold
STDOUT, STDERR = 1, 2


def own_address() -> str:
    """This host's checked address, as a URL spells it."""
    ip = os.environ[variables.ADDRESS]
    return f"[{ip}]" if ":" in ip else ip


def with_boot_folder(env: Mapping[str, str]) -> dict[str, str]:
    """The change to `env` by which every Python process below a worker attaches to its agent."""
    folders = env.get("PYTHONPATH", "").split(os.pathsep)
    others = [folder for folder in folders if folder != entry.BOOT_FOLDER]
    if others == [""]:  # an empty entry would put the working folder on the path
        others = []
    return {"PYTHONPATH": os.pathsep.join([entry.BOOT_FOLDER, *others])}


def exit_status(leaving: SystemExit) -> int:
    """The status that the interpreter would exit with. A message, as a code, means failure."""
    if isinstance(leaving.code, int):
        return leaving.code
    return 0 if leaving.code is None else 1


def set_up_fork(output: int, cwd: str, env: dict[str, str]) -> None:
    """Give a forked process the output, folder and variables that a new one would start with."""
    os.dup2(output, STDOUT)
    os.dup2(output, STDERR)
    os.close(output)
    os.chdir(cwd)
    os.environ.update(env)
    system.heed_user_signals()
