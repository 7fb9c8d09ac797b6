"""What is known of a run's updates, folded from their events."""

from meshctl.store import events as ev
from meshctl.store.records import Replica


class Updates:
    def __init__(self, replicas: list[Replica]) -> None:
        self._replicas = replicas

    def apply(self, event: ev.Event) -> None:
        """After the rest of the state has taken the event."""

    @property
    def under_way(self) -> bool:
        return False

    def is_to_blame(self, failure: ev.ReplicaFailed) -> bool:
        """If so, the failure counts against neither its replica nor its host."""
        return False
