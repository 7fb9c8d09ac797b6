"""The errors that meshctl raises, each with the exit status that the CLI gives it."""


class MeshError(Exception):
    """Base of every error. Its message says what failed, where, and what to do."""

    exit_code = 1


class ConfigError(MeshError):
    """A config, an argument or a run's name is wrong. Nothing was submitted."""

    exit_code = 2


class AllocationError(MeshError):
    """The scheduler refused the hosts or took them away."""

    exit_code = 3


class FabricError(MeshError):
    """The hosts failed their check, or a transfer over the fabric failed."""

    exit_code = 4


class ActorError(MeshError):
    """A remote call raised. The message holds the remote traceback."""

    rank: int | None = None
    host: str | None = None


class SupervisionError(MeshError):
    """The process or host behind a call is gone. Only a call to a mesh sets the fields."""

    rank: int | None = None
    host: str | None = None


INTERRUPTED = 130


def error_for(exit_code: int, message: str) -> MeshError:
    """The error that stands for a run's exit status."""
    kinds = {kind.exit_code: kind for kind in (ConfigError, AllocationError, FabricError)}
    return kinds.get(exit_code, MeshError)(message)
