"""Starting the user's processes, in the run's image if it has one, and looking into that."""

import json
import os
import shlex
from collections.abc import Mapping, Sequence

import msgspec

from meshctl import entry, variables, worker
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.errors import ConfigError
from meshctl.rdma.host.image import Image

_MAX_DESCRIPTION = 1 << 18
_MAX_QUOTED = 500  # characters of its output, in an error


def is_in_use() -> bool:
    return bool(os.environ.get(variables.ENTER))


def as_users(
    argv: Sequence[str], cwd: str, env: Mapping[str, str]
) -> tuple[list[str], dict[str, str]]:
    """The command and the variables that start `argv` in the user's environment."""
    if not is_in_use():
        return list(argv), {**env, **worker.with_boot_folder({**os.environ, **env})}
    *runtime, python = shlex.split(os.environ[variables.ENTER])
    inside = {variables.INSIDE: json.dumps([cwd, env])}
    return [*runtime, *entry.command("meshctl.worker.enter", argv, python)], inside


async def describe(children: Children) -> Image:
    python = shlex.split(os.environ[variables.ENTER])[-1]
    argv, env = as_users(entry.command("meshctl.worker.image", (), python), "/", {})
    with OutputPipe(None, _MAX_DESCRIPTION) as output:
        _, ended = await children.start(argv, env=env, stdout=output.fd, stderr=output.fd)
    await ended
    await output.drain()
    said = output.since(0).strip()
    try:
        return msgspec.json.decode(said.rpartition("\n")[2], type=Image)
    except msgspec.DecodeError:
        raise ConfigError(f"could not look into the image: {said[-_MAX_QUOTED:]}") from None
