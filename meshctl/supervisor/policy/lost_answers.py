"""Freeing replicas whose last quorum reached only some of them. Pure.

A lighthouse can die between two of its answers. Those that got one then wait in a collective for
the others, who wait for them at the next lighthouse. Breaking their group ends that, at the cost of
the step.
"""

from collections.abc import Sequence

from meshctl.supervisor.policy import copies
from meshctl.supervisor.policy.copies import ReplicaView


def member_to_break(replicas: Sequence[ReplicaView], replaced_at: float) -> str | None:
    """A member of that group, if all have stood waiting since the lighthouse was replaced.

    The news of them must be from some steps' time after that.
    """
    held = copies.holders(replicas)
    is_stuck = all(r.is_waiting for r in replicas) and all(r.stepped_at < replaced_at for r in held)
    return held[0].torchft_id if len(replicas) > 1 and is_stuck else None
