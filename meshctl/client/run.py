"""A run, as its user holds it."""

import contextlib
import pickle
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self

from meshctl import text, wire
from meshctl.actors import remote_output
from meshctl.actors.calls import dumps
from meshctl.actors.meshes import HostMesh
from meshctl.client.status import Status, status_of
from meshctl.client.submission import submit
from meshctl.client.tracker import Tracker, stopped
from meshctl.errors import AllocationError, ConfigError, MeshError, error_for
from meshctl.rdma.analysis.results import Report
from meshctl.rdma.buffers import membership
from meshctl.remote import protocol
from meshctl.remote.host import RemoteHost
from meshctl.store import events as ev
from meshctl.store import runfolder
from meshctl.store.state import State

if TYPE_CHECKING:
    from meshctl.config.load import Source

_CHECK_SECONDS = 24 * 3600  # every probe in it has a deadline of its own


class JobState:
    """A run's meshes by name: `state.trainer`, or `state["replica_0"]`."""

    def __init__(self, meshes: Mapping[str, HostMesh]) -> None:
        vars(self).update(meshes)

    def __getitem__(self, name: str) -> HostMesh:
        mesh: HostMesh = getattr(self, name)
        return mesh

    def __getattr__(self, name: str) -> HostMesh:
        raise AttributeError(f"no mesh is called {name!r}; {text.suggest(name, vars(self))}")

    def __repr__(self) -> str:
        return f"JobState({', '.join(f'{name}={mesh!r}' for name, mesh in vars(self).items())})"


class Run:
    """Get one from `up` or `attach`. As a context manager, it stops the run on leaving."""

    def __init__(self, tracker: Tracker) -> None:
        self._tracker = tracker
        self._asked = False
        self._hosts: dict[tuple[str, int], RemoteHost] = {}

    @property
    def name(self) -> str:
        return self._tracker.plan.config.name

    @property
    def run_dir(self) -> Path:
        return self._tracker.folder.path

    def __repr__(self) -> str:
        return f"Run({self._tracker.folder.id!r})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def status(self) -> Status:
        tracker = self._tracker
        tracker.reconcile(if_due=self._asked)
        self._asked = True
        if any(replica.active for replica in tracker.state.replicas):
            with contextlib.suppress(MeshError):  # the journal's steps are only a little older
                tracker.state.apply(ev.Progress(tracker.ask(protocol.Steps(), 2)))
        return status_of(tracker.folder, tracker.state, tracker.waiting_for)

    def wait(self, timeout: float | None = None) -> Status:
        """Block until the trainer is done and the hosts are released.

        A run without a trainer is done once it is ready. A failed run raises the MeshError for its
        first cause. After a TimeoutError the run goes on.
        """
        plan = self._tracker.plan
        runs_to_an_end = plan.config.trainer or plan.check_only
        state = self._until(lambda state: state.ready and not runs_to_an_end, timeout)
        if state.ended:
            self._tracker.release()
            self.detach()
            if state.ended.state == "failed" or state.ended.exit_code == AllocationError.exit_code:
                raise _error(state.ended)
        return self.status()

    def state(self, timeout: float | None = None) -> JobState:
        """The checked meshes as they are now. Blocks while one waits for a host or its check."""

        def settled(state: State) -> bool:
            spare = any(host.usable and not host.group for host in state.hosts.values())
            pending = any(host.health == "unchecked" for host in state.hosts.values())
            return state.ready and (
                all(map(state.is_whole, state.groups)) or not (spare or pending)
            )

        state = self._until(settled, timeout)
        if state.ended:
            raise _error(state.ended)
        self._join()
        return JobState({group: self._mesh(hosts) for group, hosts in state.groups.items()})

    @property
    def report(self) -> Report:
        """The check that the hosts took when they were allocated. Blocks until there is one."""
        state = self._until(lambda state: state.check is not None, None)
        if state.check is None:
            assert state.ended
            raise _error(state.ended)
        return self._tracker.report(state.check.number)

    def rdma_check(self, *, full: bool = False) -> Report:
        """Check the fabric again. This only reports: no host is swapped because of it."""
        self._until(lambda state: state.ready, None)
        return self._tracker.report(self._tracker.insist(protocol.CheckNow(full), _CHECK_SECONDS))

    def replace(self, host: str, timeout: float | None = None) -> str:
        """Give up a host, and return the name of the checked spare that takes its place."""
        state = self._until(lambda state: state.ready, timeout)
        if host not in state.hosts:
            raise ConfigError(f"{host!r} is not in this run; {text.suggest(host, state.hosts)}")
        if state.hosts[host].group and not any(
            h.usable and not h.group for h in state.hosts.values()
        ):
            raise AllocationError(f"there is no spare to replace {host}; ask for more spares")
        if state.hosts[host].usable and not state.hosts[host].group:
            raise ConfigError(f"{host} is a spare, so it has no place to give up")
        self._tracker.insist(protocol.Exclude(host))
        self._until(lambda state: not state.hosts[host].usable, timeout)
        self.state(timeout)
        while host in state.replaced_by and not state.hosts[host].group:
            host = state.replaced_by[host]
        if not state.hosts[host].usable:
            raise AllocationError(f"no spare passed its check: {host} {state.hosts[host].reason}")
        return host

    def detach(self) -> None:
        """Let the run outlive this process. `attach` finds it again."""
        self._tracker.detach()

    def kill(self) -> None:
        """Stop everything, and return once the scheduler agrees. Safe to repeat."""
        self._tracker.stop(stopped("stopped on request"))
        remote_output.finish(self.run_dir)

    def _until(self, holds: Callable[[State], bool], timeout: float | None) -> State:
        deadline = None if timeout is None else time.monotonic() + timeout
        for _ in self._tracker.follow():
            if holds(self._tracker.state):
                break
            if deadline and time.monotonic() > deadline:
                waiting = self._tracker.waiting_for
                raise TimeoutError(
                    f"{self.name} goes on" + (f", waiting for {waiting}" * bool(waiting))
                )
        return self._tracker.state

    def _join(self) -> None:
        """Let this process share RDMABuffers with the run's."""
        tracker = self._tracker
        if agent := next((host.agent for host in tracker.state.hosts.values() if host.agent), None):
            ip = wire.local_ip_towards(wire.Address(agent.address, agent.port))
            membership.join(
                membership.Membership(tracker.folder.key, ip, tracker.plan.config.rdma.mode)
            )

    def _mesh(self, names: Sequence[str]) -> HostMesh:
        tracker, hosts = self._tracker, []
        for record in (tracker.state.hosts[name] for name in names):
            host = RemoteHost.of(record, tracker.folder, tracker.plan.config.recovery.host_timeout)
            hosts.append(self._hosts.setdefault((host.name, host.address.port), host))
        return HostMesh({"hosts": len(hosts)}, hosts)


def _error(ended: ev.Ended) -> MeshError:
    message = "\n".join(filter(None, (ended.cause or f"the run has {ended.state}", ended.detail)))
    return error_for(ended.exit_code, message)


def up(
    config: "Source", *, function: Callable[[], object] | None = None, detach: bool = False
) -> Run:
    """Do what `meshctl up` does, from a config's path or a dict. Returns once it is submitted.

    With `function`, each worker calls that in place of `trainer.command`. Unless `detach` is set,
    the run ends when this process does.
    """
    from meshctl.config.load import load

    if function is None:
        return Run(submit(load(config), detach=detach))
    payload = pickle.dumps((sys.path, dumps(function, "the function")))
    command = ["python", "-m", "meshctl.worker.call", "{run_dir}/function.pickle"]
    plan = load(config, command=command)
    return Run(submit(plan, detach=detach, attachments={"function.pickle": payload}))


def attach(name: str | None = None) -> Run:
    """The newest run of that name, or of any name."""
    return Run(Tracker(runfolder.find(name)))
