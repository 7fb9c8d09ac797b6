"""torchrun, and launchers that are built on it, when they turn up inside a worker.

meshctl has started each worker already, so a launcher there becomes the one worker that it stands
for. Importing this does not import torch.
"""

import functools
import inspect
import os
import shlex
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from meshctl.errors import ConfigError
from meshctl.worker import place, reports
from meshctl.worker.compat.patch import TORCH, Patch, expect

LAUNCHER = Patch(
    TORCH,
    "launcher",
    loss="a torchrun inside a worker starts a world of its own",
    workaround="take torchrun out of the command",
)

_LOCAL_RANK = "${local_rank}"  # as torchrun spells it in arguments


def patch(api: Any) -> None:
    """`api` is torch.distributed.launcher.api."""
    with LAUNCHER.guard():
        original = api.launch_agent
        names = list(inspect.signature(original).parameters)[:3]
        expect(names == ["config", "entrypoint", "args"], f"launch_agent takes {names}")

        @functools.wraps(original)
        def launch_agent(config: Any, entrypoint: Any, args: Any, *more: Any, **named: Any) -> Any:
            if isinstance(entrypoint, str):
                _join(config, [entrypoint, *map(str, args)])
            elif getattr(entrypoint, "__name__", "") == "run_script_path":
                _join(config, [sys.executable, *args])
            return original(config, entrypoint, args, *more, **named)

        api.launch_agent = launch_agent


def _join(config: Any, argv: list[str]) -> None:
    """Returns only if the launcher makes one world of the replica's hosts by itself."""
    own = place.own()
    if own is None:
        return
    if config.nproc_per_node == own.procs:
        argv = [word.replace(_LOCAL_RANK, str(own.local_rank)) for word in argv]
        sys.stdout.flush()
        os.execvp(argv[0], argv)
    spans_the_replica = own.procs == 1 and config.min_nodes <= own.nodes <= config.max_nodes
    if not spans_the_replica or config.rdzv_endpoint.endswith(f":{own.port}"):
        command = shlex.join(["python", *argv[2:]] if argv[1:2] == ["-u"] else argv)
        _refuse(
            f"torchrun, inside the command, is to start {config.nproc_per_node} workers on a host "
            f"that has {own.procs}; set mesh.procs_per_host to {config.nproc_per_node}, "
            f"or make that line `{command}`"
        )


def refuse_unless_alone(name: str, words: Sequence[str]) -> None:
    own = place.own()
    if own and own.world > 1:
        script = next((i for i, word in enumerate(words) if word.endswith(".py")), None)
        command = shlex.join(["python", *(["SCRIPT"] if script is None else words[script:])])
        _refuse(
            f"{name}, inside the command, would start workers of its own in each worker; "
            f"make that line `{command}`"
        )


def _refuse(why: str) -> NoReturn:
    reports.send("refusal", why, retry=True)
    print(f"meshctl: {why}", file=sys.stderr, flush=True)
    os._exit(ConfigError.exit_code)
