"""Healing torchft replicas over RDMABuffers."""

import json
import secrets
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from meshctl.errors import MeshError
from meshctl.rdma.buffers import owner, snapshot
from meshctl.rdma.buffers.move import Transfer
from meshctl.rdma.buffers.owner import Contact

_MANAGER_KEYS = 2  # the Manager wraps a script's state in {"user": {NAME: ...}}


class RDMATransport:
    """A torchft CheckpointTransport: `Manager(checkpoint_transport=meshctl.RDMATransport())`.

    With `into`, the function given to the Manager as `state_dict`, a replica receives straight
    into its own tensors and needs no memory for a copy. The price: if the sender dies halfway,
    they hold a mix until the replica heals from another.
    """

    def __init__(self, into: Callable[[], Any] | None = None) -> None:
        self._into, self._name = into, secrets.token_hex(8)
        self._offered: snapshot.Snapshot | None = None
        self.last_transfer: Transfer | None = None

    def metadata(self) -> str:
        # torchft asks before there is anything to send, so this names a place and no buffers.
        if not (contacts := owner.this_process().contacts()):
            raise MeshError("RDMATransport works only in processes that meshctl started")
        return json.dumps([self._name, *contacts[0]])

    def send_checkpoint(
        self, dst_ranks: list[int], step: int, state_dict: Any, timeout: timedelta
    ) -> None:
        self.disallow_checkpoint()
        self._offered = snapshot.Snapshot.of(state_dict, step)
        owner.this_process().publish(self._name, self._offered)

    def disallow_checkpoint(self) -> None:
        """The optimizer is about to change the tensors, so a read that is not done must fail."""
        if self._offered:
            owner.this_process().publish(self._name, None)
            self._offered.drop()
            self._offered = None

    def recv_checkpoint(self, src_rank: int, metadata: str, step: int, timeout: timedelta) -> Any:
        name, ip, port, _ = json.loads(metadata)
        # Not the peer's key: its metadata comes over torchft's unauthenticated connections.
        *_, own_key = json.loads(self.metadata())
        contact = Contact(ip, port, own_key)
        own = dict(snapshot.tensors_in(self._into())) if self._into else {}

        def place(entry: snapshot.Entry) -> Any:
            mine: Any = own.pop(entry.path[_MANAGER_KEYS:], None) if entry.path else None
            fits = mine is not None and (mine.shape, mine.dtype) == (entry.shape, entry.dtype)
            is_usable = fits and mine.is_contiguous()
            return mine if is_usable else snapshot.allocate(entry.shape, entry.dtype)

        seconds = timeout.total_seconds()
        sent, state, self.last_transfer = snapshot.fetch(contact, name, step - 1, seconds, place)
        if sent != step:
            raise MeshError(f"asked for step {step}, but the peer has moved on to {sent}")
        return state

    def shutdown(self, wait: bool = True) -> None:
        self.disallow_checkpoint()
