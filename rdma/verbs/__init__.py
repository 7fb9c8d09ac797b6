"""The few verbs that meshctl needs, behind one interface with two bindings."""

from meshctl.rdma.verbs.interface import (
    Access,
    Binding,
    Completion,
    Device,
    Opcode,
    Operation,
    QueuePair,
    Region,
    VerbsError,
    binding,
    takes_dmabuf,
)

__all__ = [
    "Access",
    "Binding",
    "Completion",
    "Device",
    "Opcode",
    "Operation",
    "QueuePair",
    "Region",
    "VerbsError",
    "binding",
    "takes_dmabuf",
]
