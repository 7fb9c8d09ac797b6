"""Starting a replica group under Open MPI's launcher.

mpirun reaches the other hosts through our agents, in place of ssh or srun. Run as a module, this
is that remote shell: python -m meshctl.supervisor.workload.mpi HOST COMMAND...
"""

import os
import secrets
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from msgspec.structs import replace

from meshctl import entry, future, variables
from meshctl.remote import protocol
from meshctl.remote.host import Proc, RemoteHost
from meshctl.remote.protocol import ProcSpec
from meshctl.store import atomic, runfolder
from meshctl.store.journal import JournalReader
from meshctl.store.state import State

# Open MPI must not see SLURM, or it would take this one-task step for the whole allocation.
_WITHOUT_SLURM = 'unset "${!SLURM_@}"; '
_SHELL = "mpi-shell"


def write_shell(ranks: Path) -> None:
    script = f'#!/bin/sh\nexec "$MESHCTL_PYTHON" -P -m {__name__} "$@"\n'
    atomic.replace(ranks.with_name(_SHELL), script.encode(), mode=0o700)


def launcher(
    first: ProcSpec, argv: Sequence[str], on: Sequence[RemoteHost], ranks: Path, *, local: bool
) -> ProcSpec:
    """The mpirun that stands in for rank 0. `on` has each rank's host, `ranks` its variables."""
    slots = Counter("localhost" if local or host is on[0] else host.name for host in on)
    shell = ranks.with_name(_SHELL)
    mpirun = [
        *("mpirun", "--tag-output", "--bind-to", "none", "--oversubscribe", "-n", str(len(on))),
        *("--host", ",".join(f"{host}:{count}" for host, count in slots.items())),
        *("--mca", "plm_rsh_agent", shell.name, "--mca", "plm_rsh_no_tree_spawn", "1"),
        *entry.command("meshctl.worker.mpi_rank", [str(ranks), *argv]),
    ]
    env = {
        "PATH": f"{shell.parent}{os.pathsep}{first.env.get('PATH', os.environ['PATH'])}",
        variables.PYTHON: sys.executable,
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    if local:
        env |= {f"OMPI_MCA_{part}_tcp_if_include": "lo" for part in ("oob", "btl")}
    command = ["bash", "-c", f'{_WITHOUT_SLURM}exec "$@"', "bash", *mpirun]
    return replace(first, argv=command, env=env, warm_args=None, is_users=False)


async def _remote_shell(name: str, command: str) -> int:
    folder = runfolder.current()
    state = State(folder.plan())
    for event in JournalReader(folder.journal).read():
        state.apply(event)
    host = RemoteHost.of(state.hosts[name], folder, state.plan.config.recovery.host_timeout)
    key, output = f"mpi.{secrets.token_hex(4)}", folder.log("mpi", name)
    argv = ["bash", "-c", _WITHOUT_SLURM + command.replace("--daemonize", "")]
    env = {"PATH": os.environ["PATH"]}  # the daemon looks for this shell too
    spec = ProcSpec(key, argv, output.name, str(Path.cwd()), env, tied=True, runs_workers=True)
    await Proc(host, key).start(spec)
    ended = await host.call(protocol.Wait(key), None)
    print(ended.tail, end="", file=sys.stderr)
    return abs(ended.exit_code or 0)


if __name__ == "__main__":
    sys.exit(future.start(_remote_shell(sys.argv[1], " ".join(sys.argv[2:]))).get())
