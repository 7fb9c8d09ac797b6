"""A peer and an owner may be of different releases, so what travels between them is fixed."""

import msgspec

from meshctl import wire
from meshctl.rdma.buffers import messages


def encoded_names(kind):
    return " ".join(field.encode_name for field in msgspec.structs.fields(kind))


def test_names_on_the_wire_are_those_of_the_first_release():
    requests = [k for k in wire.Request.__subclasses__() if k.__module__ == messages.__name__]
    assert {wire.name_of(kind): encoded_names(kind) for kind in requests} == {
        "Greet": "card",
        "Locate": "spans write rails",
        "Join": "rail endpoint",
        "Stream": "spans write",
        "Pull": "span address",
        "Drop": "buffer",
        "Look": "name after wait",
        "Slots": "",
        "Copy": "slot span upload",
        "Settle": "slot",
    }
    assert encoded_names(messages.HandshakeReply) == "card reads_caller channels rails owner"
    assert encoded_names(messages.ProcessIdentity) == "machine pid address content"
    assert encoded_names(messages.QueuePairAddress) == "number psn lid gid mtu max_reads"
    assert msgspec.to_builtins(messages.ByteRange("b", 1, 2)) == ["b", 1, 2]
