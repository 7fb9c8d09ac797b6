"""What a binding provides. The numbers are libibverbs' own, which its ABI keeps fixed."""

import errno
import functools
import importlib
import logging
import os
from collections.abc import Callable, Mapping
from enum import Enum, IntEnum
from typing import NamedTuple, Protocol

from meshctl import process_log, variables
from meshctl.errors import ConfigError, FabricError

log = logging.getLogger(__name__)

QP_RC, QP_UD = 2, 4  # IBV_QPT_RC (reliable connection) and IBV_QPT_UD (datagrams)
SIGNALED = 2  # IBV_SEND_SIGNALED
GRH_REQUIRED = 1  # IBV_QPF_GRH_REQUIRED
HOP_LIMIT = 255  # the most that the header holds, so that no router drops a packet for its age
POLL_BATCH = 16  # completions that one poll takes: as many as a probe has in flight
_MTU_UNIT = 128  # `enum ibv_mtu` counts doublings of this: 1 is 256 bytes, and 5 is 4096


def mtu_bytes(code: int) -> int:
    return _MTU_UNIT << code


def mtu_code(nbytes: int) -> int:
    return nbytes.bit_length() - _MTU_UNIT.bit_length()


class Opcode(IntEnum):
    WRITE = 0
    SEND = 2
    READ = 4


class Access(IntEnum):
    NONE = 0
    LOCAL_WRITE = 1
    REMOTE_READ = 4
    READ_ONLY_TO_PEERS = 5
    ALL = 7
    ALL_RELAXED = 7 | 1 << 20  # with IBV_ACCESS_RELAXED_ORDERING, which rdma-core has since 28


class Operation(Enum):
    """A call that can fail. Its value only words the error, as in "cannot open mlx5_0"."""

    OPEN_DEVICE = "open"
    LIST_DEVICES = "list the devices"
    QUERY_PORT = "query the port"
    REGISTER_MEMORY = "register memory"
    REGISTER_DMABUF = "register a dma-buf"
    EXPORT_GPU_MEMORY = "export GPU memory"
    CREATE_CQ = "create a completion queue"
    CREATE_QP = "create a queue pair"
    CONNECT_QP = "connect a queue pair"
    POST_SEND = "post a request"
    POST_RECEIVE = "post a receive"
    POLL = "poll for completions"


class VerbsError(FabricError):
    def __init__(self, operation: Operation, number: int, device: str | None = None) -> None:
        action = f"{operation.value} {device}" if device else operation.value
        super().__init__(f"cannot {action}: {os.strerror(number).lower()} (errno {number})")
        self.operation, self.errno = operation, number


class PortInfo(NamedTuple):
    lid: int
    mtu: int
    max_message: int
    max_reads: int  # in flight on one queue pair
    needs_grh: bool


class Route(NamedTuple):
    port: int
    lid: int
    service_level: int
    gid: str | None  # the peer's; None sends no global header
    gid_index: int  # our own
    traffic_class: int


class Region(NamedTuple):
    lkey: int
    rkey: int
    close: Callable[[], None]


class Completion(NamedTuple):
    wr_id: int
    status: int
    vendor_error: int


class QueuePair(Protocol):
    """A queue pair with a completion queue of its own. Every request is signalled."""

    number: int

    def modify(self, mask: int, fields: Mapping[str, int], route: Route | None = None) -> None:
        """`fields` are members of `struct ibv_qp_attr`."""

    def set_destination(self, route: Route, number: int, qkey: int) -> None:
        """Choose where a datagram queue pair's SENDs go."""

    def post(
        self,
        opcode: Opcode,
        wr_id: int,
        address: int,
        length: int,
        lkey: int,
        remote: int = 0,
        rkey: int = 0,
    ) -> None: ...

    def post_receive(self, wr_id: int, address: int, length: int, lkey: int) -> None: ...

    def poll(self) -> list[Completion]: ...

    def close(self) -> None:
        """Destroy it. From then on the adapter touches no memory on its behalf."""


class Device(Protocol):
    """An open device with one protection domain. Calls raise VerbsError."""

    def port(self, number: int) -> PortInfo: ...

    def register(self, address: int, length: int, access: Access) -> Region: ...

    def register_dmabuf(self, fd: int, address: int, length: int, access: Access) -> Region:
        """Register an exported buffer, so that requests reach it at `address`."""

    def queue_pair(self, kind: int, depth: int) -> QueuePair: ...

    def close(self) -> None: ...


class Binding(Protocol):
    NAME: str

    def devices(self) -> list[str]: ...

    def open(self, name: str) -> Device: ...


@functools.cache
def binding(*, for_dmabuf: bool = False) -> Binding | None:
    """The first that sees a device. MESHCTL_VERBS names one. Only ctypes takes a GPU's dma-buf."""
    names = ("ctypes", "pyverbs") if for_dmabuf else ("pyverbs", "ctypes")
    wanted = os.environ.get(variables.VERBS)
    if wanted and wanted not in names:
        raise ConfigError(f"{variables.VERBS} is {wanted!r}; use pyverbs or ctypes")
    for name in [wanted] if wanted else names:
        # One binding is often missing, but an administrator should hear why a named one is.
        level = logging.WARNING if wanted else logging.DEBUG
        unusable = (ImportError, OSError, VerbsError)
        with process_log.tolerate(log, f"use verbs through {name}", *unusable, level=level):
            module: Binding = importlib.import_module(f"{__package__}.with_{name}")
            if module.devices():
                return module
    return None


def takes_dmabuf(device: Device) -> bool:
    """NCCL's test: a driver that supports dma-buf gets as far as rejecting a bad descriptor."""
    try:
        device.register_dmabuf(-1, 0, 0, Access.NONE).close()
    except VerbsError as error:
        return error.errno not in (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT)
    return True
