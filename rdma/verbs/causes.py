"""From a verbs failure to a finding code and its likely cause."""

import errno
from collections.abc import Iterable
from typing import NamedTuple

from meshctl.errors import FabricError
from meshctl.rdma.verbs.interface import Completion, Operation, VerbsError

# Values of `enum ibv_wc_status`.
FLUSHED = 5
RETRIES_EXCEEDED = 12

# For each status: the finding code, the status in words, and its likely cause.
_STATUSES = {
    1: ("mtu-mismatch", "local length error", "the ends may disagree on the MTU"),
    2: ("verbs-error", "local operation error", "the adapter rejected a request"),
    4: (
        "verbs-error",
        "local protection error",
        "with GPU memory this is usually PCI ACS; retest with NCCL_NET_GDR_LEVEL=0",
    ),
    FLUSHED: ("verbs-error", "flushed", "the queue pair had failed before"),
    9: ("mtu-mismatch", "remote invalid request", "the ends may disagree on the MTU"),
    10: ("verbs-error", "remote access error", "the peer's memory key is stale"),
    11: ("verbs-error", "remote operation error", "the peer's adapter failed"),
    RETRIES_EXCEEDED: ("unreachable", "retries exceeded", "no acknowledgement came"),
    13: ("verbs-error", "receiver not ready", "the peer posted no receive"),
}


class CompletionError(FabricError):
    def __init__(self, completion: Completion) -> None:
        self.status = completion.status
        unknown = ("verbs-error", "adapter error", "suspect the adapter or its firmware")
        self.code, name, cause = _STATUSES.get(self.status, unknown)
        vendor = f", vendor error {completion.vendor_error}" if completion.vendor_error else ""
        super().__init__(f"{name} (status {self.status}{vendor}); {cause}")


def check(completions: Iterable[Completion]) -> None:
    """Raise for the first real failure. Those that follow it are only its aftermath."""
    if failed := [completion for completion in completions if completion.status]:
        raise CompletionError(min(failed, key=lambda completion: completion.status == FLUSHED))


class Cause(NamedTuple):
    code: str  # of a finding
    own_fault: bool = True  # the host that made the call is to blame, whatever its peer does


def classify(error: VerbsError) -> Cause:
    if error.operation is Operation.OPEN_DEVICE:
        return Cause("no-device" if error.errno == errno.ENODEV else "no-device-node")
    if error.operation is Operation.CONNECT_QP:
        if error.errno in (errno.ENODEV, errno.ENODATA):
            return Cause("bad-gid")
        return Cause("bad-gid" if error.errno == errno.EINVAL else "unreachable", own_fault=False)
    if error.errno in (errno.ENOMEM, errno.EPERM):
        return Cause("memlock")
    if error.operation is Operation.CREATE_QP and error.errno in (errno.EOPNOTSUPP, errno.EINVAL):
        return Cause("untested")  # the adapter has no queue pairs of this kind
    return Cause("verbs-error")
