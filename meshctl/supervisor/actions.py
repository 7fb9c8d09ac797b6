"""From the policy's decisions to the work that each one sets going."""

from collections.abc import Callable
from typing import Protocol

from meshctl.store import events as ev
from meshctl.store.state import State
from meshctl.supervisor import policy


class Actions(Protocol):
    """All but `record` only begin their work. The event that ends it is recorded later."""

    def record(self, event: ev.Event) -> None: ...
    def check(self, check: ev.CheckStarted) -> None: ...
    def add_hosts(self) -> None: ...
    def renew_allocation(self) -> None: ...
    def cancel_job(self, job: str) -> None: ...
    def prepare(self) -> None: ...
    def start_lighthouse(self, host: str) -> None: ...
    def start_replica(self, index: int) -> None: ...
    def stop_replica(self, index: int, grace: float) -> None: ...
    def signal_workers(self, number: int) -> None: ...
    def flush_vaults(self) -> None: ...


def settle(state: State, clock: Callable[[], float], actions: Actions) -> None:
    """Record and carry out the policy's decisions, until it has none left."""
    while decisions := policy.decide(state, clock()):
        for decision in decisions:
            actions.record(decision)
            _carry_out(decision, actions)


def _carry_out(decision: ev.Event, actions: Actions) -> None:
    """A decision that is not listed here only changes the state."""
    match decision:
        case ev.CheckStarted():
            actions.check(decision)
        case ev.HostsWanted():
            actions.add_hosts()
        case ev.Renewing():
            actions.renew_allocation()
        case ev.JobReleased():
            actions.cancel_job(decision.job)
        case ev.TimeWarned():
            actions.signal_workers(decision.signal)
        case ev.Preparing():
            actions.prepare()
        case ev.LighthouseStarting():
            actions.start_lighthouse(decision.host)
        case ev.ReplicaStarting():
            actions.start_replica(decision.replica)
        case ev.ReplicaStopping():
            actions.stop_replica(decision.replica, decision.grace)
        case ev.VaultsFlushing():
            actions.flush_vaults()
