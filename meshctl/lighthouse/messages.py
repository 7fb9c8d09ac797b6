"""The messages of torchft's lighthouse service, as far as the rule reads them.

A member's description passes through as bytes, so the fields that a later torchft adds arrive too.
"""

from typing import Any

from google.protobuf import descriptor_pb2, message_factory

from meshctl.lighthouse.rule import Ask, Grant

_Field = descriptor_pb2.FieldDescriptorProto
_SINGLE, _REPEATED = _Field.LABEL_OPTIONAL, _Field.LABEL_REPEATED


def _message(**fields: tuple[int, Any, Any]) -> Any:
    """A class with these fields, each given by its number, its type and its label."""
    file = descriptor_pb2.FileDescriptorProto(name="torchft.proto", syntax="proto3")
    message = file.message_type.add(name="Message")
    for name, (number, kind, label) in fields.items():
        message.field.add(name=name, number=number, type=kind, label=label)
    return message_factory.GetMessages([file])["Message"]


# A request and a response have one field each: the replica's id, the member, or the quorum.
_Envelope = _message(content=(1, _Field.TYPE_BYTES, _SINGLE))
_Member = _message(
    id=(1, _Field.TYPE_STRING, _SINGLE),
    step=(4, _Field.TYPE_INT64, _SINGLE),
    shrink_only=(6, _Field.TYPE_BOOL, _SINGLE),
    commit_failures=(8, _Field.TYPE_INT64, _SINGLE),
)
_Quorum = _message(
    id=(1, _Field.TYPE_INT64, _SINGLE),
    members=(2, _Field.TYPE_BYTES, _REPEATED),
    created=(3, _Field.TYPE_BYTES, _SINGLE),
)
_Timestamp = _message(seconds=(1, _Field.TYPE_INT64, _SINGLE))


def read_heartbeat(data: bytes) -> str:
    return str(_Envelope.FromString(data).content, "utf-8")


def read_ask(data: bytes) -> Ask:
    described = _Envelope.FromString(data).content
    member = _Member.FromString(described)
    return Ask(member.id, member.step, member.commit_failures, member.shrink_only, described)


def write_grant(grant: Grant, created: float) -> bytes:
    quorum = _Quorum(
        id=grant.quorum_id,
        members=[ask.member for ask in grant.members],
        created=_Timestamp(seconds=int(created)).SerializeToString(),
    )
    return bytes(_Envelope(content=quorum.SerializeToString()).SerializeToString())
