"""From a verbs failure to a finding code and its likely cause."""

import errno
from collections.abc import Iterable

from meshctl.errors import FabricError
from meshctl.rdma.verbs.interface import Completion, VerbsError

FLUSHED = 5
RETRIES_EXCEEDED = 12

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


def classify(error: VerbsError) -> tuple[str, bool]:
    """The finding code for a failed call, and whether its own host alone is to blame."""
    if error.action.startswith("open"):
        return ("no-device" if error.errno == errno.ENODEV else "no-device-node"), True
    if error.action.startswith("connect"):
        if error.errno in (errno.ENODEV, errno.ENODATA):
            return "bad-gid", True
        return ("bad-gid" if error.errno == errno.EINVAL else "unreachable"), False
    if error.errno in (errno.ENOMEM, errno.EPERM):
        return "memlock", True
    if error.action == "create a queue pair" and error.errno in (errno.EOPNOTSUPP, errno.EINVAL):
        return "untested", True
    return "verbs-error", True
