"""Taking healthy replicas out of training one at a time, while the others go on."""

from meshctl.store import events as ev
from meshctl.store.records import Replica
from meshctl.store.state import State


def can_heal(state: State) -> bool:
    """Whether a replica that restarts gets the model from its peers."""
    return len(state.replicas) > 1 and state.plan.config.lighthouse is not None and state.quorum > 0


def may_leave(state: State, replica: Replica) -> bool:
    """Whether another holds the model, and none is on its way out or in."""
    others = [r for r in state.replicas if r is not replica and not state.updates.is_parked(r)]
    present = [other for other in others if other.live or state.is_whole(other.group)]
    is_calm = bool(present) and all(other.holds_the_model for other in present)
    return can_heal(state) and replica.phase == "running" and is_calm


def leave(state: State, replica: Replica) -> ev.ReplicaStopping:
    grace = state.plan.config.recovery.checkpoint_time
    return ev.ReplicaStopping(replica.index, grace, between_steps=True)
