"""Which runs this process belongs to, and what they found out about its host."""

import functools
import os
import re
import socket
import zlib
from pathlib import Path
from typing import NamedTuple

from meshctl import variables
from meshctl.errors import ConfigError
from meshctl.rdma import verbs
from meshctl.rdma.host import inventory, nccl, selection
from meshctl.rdma.verbs.channel import LocalPort

CHANNELS = ("memory", "verbs", "tcp")  # fastest first


class Membership(NamedTuple):
    key: Path
    ip: str
    mode: str  # the run's rdma.mode


_joined: dict[Path, Membership] = {}


def join(membership: Membership) -> None:
    """For a program that drives a run from outside. Its workers are told by their environment."""
    _joined[membership.key] = membership


def leave(key: Path) -> None:
    _joined.pop(key, None)


def runs() -> dict[Path, Membership]:
    """By key, beginning with the one that started this process, if one did."""
    env = os.environ
    if not {variables.RUN_DIR, variables.ADDRESS} <= env.keys():
        return dict(_joined)
    key = Path(env[variables.RUN_DIR], "key.pem")
    own = Membership(key, env[variables.ADDRESS], env.get(variables.RDMA_MODE, "auto"))
    return {key: own} | _joined


def mode(key: Path | None = None) -> str:
    """The rdma.mode of the run with this key, or else of the first. MESHCTL_RDMA overrides it."""
    known = runs()
    run = known[key] if key in known else next(iter(known.values()), None)
    return os.environ.get(variables.RDMA, "").lower() or (run.mode if run else "auto")


def is_first_to_say(key: Path, problem: str) -> bool:
    """Whether no process of the run has reported a like problem, on any host. This claims it."""
    kind = re.sub(r"\d", "", problem.replace(socket.gethostname(), ""))
    try:
        (key.parent / "warned" / f"{zlib.crc32(kind.encode()):08x}").mkdir(parents=True)
    except OSError as error:
        return not isinstance(error, FileExistsError)
    return True


def channels(key: Path | None = None) -> list[str]:
    """Those that this process may use. MESHCTL_CHANNELS narrows them."""
    listed = os.environ.get(variables.CHANNELS, ",".join(CHANNELS)).replace(" ", "").split(",")
    if unknown := set(listed) - set(CHANNELS):
        raise ConfigError(f"{variables.CHANNELS} has {unknown.pop()!r}; use {', '.join(CHANNELS)}")
    return [name for name in listed if name != "verbs" or mode(key) != "off"]


@functools.cache
def rails() -> list[LocalPort]:
    """The ports that passed the check, in rail order, and that can do one-sided transfers."""
    settings = nccl.settings({})
    found = nccl.with_pkeys(inventory.read_ports(), settings)
    ports = {port.name: port for port in selection.select(found, None, settings)[0]}
    if variables.PORTS in os.environ:
        chosen = [ports[name] for name in os.environ[variables.PORTS].split(",") if name in ports]
    else:
        chosen = [port for port in ports.values() if port.selected]
    usable = [port for port in chosen if port.fabric in ("infiniband", "roce")]
    if not usable or not verbs.binding(for_dmabuf=True):
        return []
    return [nccl.local_port(port, settings) for port in usable]


def rdma_available() -> bool:
    """Whether this process can use verbs. A transfer's `channel` tells whether it did."""
    return "verbs" in channels() and bool(rails())
