"""What an update changes. It is stored in the journal: only add."""

from msgspec import Struct


class Revision(Struct, frozen=True):
    """The code and the command that workers run."""

    command: tuple[str, ...] = ()
