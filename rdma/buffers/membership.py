"""Which run this process belongs to, and what the run found out about its host."""

import functools
import os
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


_joined: Membership | None = None


def join(membership: Membership) -> None:
    """For a program that drives a run from outside. Its workers are told by their environment."""
    global _joined
    _joined = membership


def current() -> Membership | None:
    if _joined is None and {variables.RUN_DIR, variables.ADDRESS} <= os.environ.keys():
        env = os.environ
        key = Path(env[variables.RUN_DIR], "key.pem")
        return Membership(key, env[variables.ADDRESS], env.get(variables.RDMA_MODE, "auto"))
    return _joined


def mode() -> str:
    run = current()
    return os.environ.get(variables.RDMA, "").lower() or (run.mode if run else "auto")


def channels() -> list[str]:
    """Those that this process may use. MESHCTL_CHANNELS narrows them."""
    listed = os.environ.get(variables.CHANNELS, ",".join(CHANNELS)).replace(" ", "").split(",")
    if unknown := set(listed) - set(CHANNELS):
        raise ConfigError(f"{variables.CHANNELS} has {unknown.pop()!r}; use {', '.join(CHANNELS)}")
    return [name for name in listed if name != "verbs" or mode() != "off"]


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
    if not usable or not verbs.binding():
        return []
    return [nccl.local_port(port, settings) for port in usable]


def rdma_available() -> bool:
    """Whether this process can use verbs. A transfer's `channel` tells whether it did."""
    return "verbs" in channels() and bool(rails())
