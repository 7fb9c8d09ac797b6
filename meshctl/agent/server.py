"""The agent: its requests, its state, and its life from start to shutdown."""

import asyncio
import json
import logging
import os
import re
import resource
import signal
import sys
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

import msgspec

from meshctl import future, process_log, system, text, variables, wire
from meshctl.agent import fence, output
from meshctl.agent.candidate import Candidate
from meshctl.agent.children import Children
from meshctl.agent.collector import Collector
from meshctl.agent.execute import execute
from meshctl.agent.gpus import Gpus
from meshctl.agent.host_check import HostCheck
from meshctl.agent.memory_kills import MemoryKills
from meshctl.agent.ports import Ports
from meshctl.agent.probes import Probes
from meshctl.agent.processes import Processes
from meshctl.agent.reach import reach
from meshctl.agent.relay import Relay
from meshctl.agent.tasks import in_background
from meshctl.agent.vault import VaultKeeper
from meshctl.agent.watch import Alarms, Watch
from meshctl.config.spec import Plan
from meshctl.diagnosis.records import Sight
from meshctl.errors import MeshError, SupervisionError
from meshctl.health import paths
from meshctl.lighthouse.rule import Roll
from meshctl.process_log import tolerate
from meshctl.rdma.host import addresses, gpus
from meshctl.remote import protocol
from meshctl.remote.arguments import HostArgs
from meshctl.remote.witnesses import DEAF
from meshctl.store import atomic, epochs
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_SHUTDOWN_GRACE = 2  # for processes that outlive their run
_SUPERVISOR_SECONDS = 20  # for this host's supervisor to finish
_RETRY_SECONDS = 1
_QUIET_SECONDS = 1.5  # at least, before a replica that sends no heartbeat is believed
_REPLY_SECONDS = 0.05  # for an answer to leave before an injected crash


class Agent:
    def __init__(
        self,
        folder: RunFolder,
        plan: Plan,
        job: str,
        host: str,
        children: Children,
        to_keeper: int | None = None,
    ) -> None:
        self._folder, self._plan, self._job, self._host = folder, plan, job, host
        self._children = children
        self._local = plan.on_one_machine
        self._clock = system.AwakeClock()
        self._processes = Processes(
            children, folder, host, self._clock, self._changed, loopback=self._local
        )
        self._candidate = Candidate(folder, plan, host, children, self._fence, self.shut_down)
        self._probes = Probes(children, folder.key, folder.log("prober", host), plan.config)
        self._vault = VaultKeeper(children, folder, plan, host)
        os.environ[variables.VAULT] = self._vault.name
        lighthouse = plan.config.lighthouse
        quiet_after = max(_QUIET_SECONDS, lighthouse.heartbeat_timeout if lighthouse else 0)
        self._relay = Relay(self._changed, quiet_after)
        self._membership: tuple[str, protocol.QuorumMembership] | None = None
        self._lost_replicas: list[str] = []
        self._to_keeper = to_keeper
        self._lease_until: float | None = None  # as the keeper knows it
        self._revision = 0
        self._news = asyncio.Event()
        self._ports = Ports(self._clock, self._changed)
        self._alarms = Alarms(self._clock, self._changed)
        self._gpus = Gpus(children, folder.log("nvml", host), self._alarms.add)
        kills = MemoryKills(HostArgs(folder.path, job, host))
        self._watch = Watch(self._alarms, kills, paths.of_a_run(plan, folder.path))
        self._leaving = asyncio.Event()
        self._draining = False
        self._is_dismissed = False  # by a supervisor, which has seen to the checkpoints

    async def run(self) -> None:
        listener = wire.listening_socket(loopback=self._local)
        self._relay_port = await self._relay.start() if self._plan.config.lighthouse else 0
        self._info = protocol.AgentInfo(
            self._host, listener.getsockname()[1], os.getpid(), self._interfaces(), gpus.granted()
        )
        server = await wire.serve(listener, self._folder.key, self._handlers())
        self._vault.open(self._info.port)
        listed = ", ".join(f"{each.ip} ({each.name})" for each in self._info.interfaces)
        log.info("listening on port %d of %s; GPUs: %s", self._info.port, listed, self._info.gpus)
        async with asyncio.TaskGroup() as group:
            watches = self._ports.watch, self._watch.keep, self._gpus.watch
            repeated = map(_repeat, [*self._candidate.duties(), *watches])
            tasks = [group.create_task(work) for work in (self._announce(), *repeated)]
            await self._leaving.wait()
            for task in tasks:
                task.cancel()
        self._fence()
        grace = self._plan.config.recovery.checkpoint_time if self._draining else _SHUTDOWN_GRACE
        deadline = time.monotonic() + self._plan.config.recovery.checkpoint_time
        await self._processes.stop([""], grace)
        await self._vault.close(0 if self._is_dismissed else deadline - time.monotonic())
        await self._candidate.wait_for_own(_SUPERVISOR_SECONDS)
        await output.flush_logs()
        server.cancel()

    def drain(self) -> None:
        """The scheduler is taking the host back. Workers get time to save."""
        if not self._leaving.is_set():
            self._draining = True
        self._changed()
        self.shut_down("SIGTERM has come")

    def shut_down(self, why: str) -> None:
        log.info("shutting down: %s", why)
        self._leaving.set()

    async def _announce(self) -> None:
        announcement = self._folder.agent_file(self._job, self._host)
        while True:
            with tolerate(log, f"write {announcement}", OSError):
                await future.in_thread(
                    atomic.replace, announcement, msgspec.json.encode(self._info)
                )
                # Made now, it can still be rewritten once the disk is full.
                return await future.in_thread(epochs.beat, self._folder, self._host)
            await asyncio.sleep(_RETRY_SECONDS)

    def _fence(self) -> None:
        """Tell the keeper until when which processes may run."""
        view, now = self._candidate.view, time.monotonic()
        groups = self._processes.supervised_groups()
        view.has_workers = bool(groups)
        was_over = self._lease_until is not None and now > self._lease_until
        # Workers that have had SIGTERM need their time to save, whoever is left to supervise.
        self._lease_until = None if self._leaving.is_set() and not was_over else view.lease_until
        is_over = self._lease_until is not None and now > self._lease_until
        if was_over or is_over:
            self._processes.set_fenced(is_over)
            self._relay.excuse_silence()
        if is_over and groups:
            log.warning("the lease has run out, so the workers are frozen")
        elif was_over and groups:
            log.warning("the lease has been renewed, so the workers are thawed")
        if self._to_keeper is not None:
            with tolerate(log, "tell the keeper of the lease", OSError):
                fence.announce(self._to_keeper, self._lease_until, groups)

    def _call_the_roll(self) -> None:
        """If the lighthouse runs here, tell it the quorum's members, and how long that holds."""
        if self._membership:
            key, membership = self._membership
            valid_until = time.monotonic() + DEAF * self._plan.config.recovery.host_timeout
            roll = Roll(**msgspec.structs.asdict(membership), valid_until=valid_until)
            with tolerate(log, "tell the lighthouse its members", MeshError, level=logging.DEBUG):
                self._processes.tell(key, json.dumps(roll))

    def _retire_lighthouse(self, unless: str | None) -> None:
        if self._membership and (key := self._membership[0]) != unless:
            in_background("stop the lighthouse", self._processes.stop([key], _SHUTDOWN_GRACE))

    def _interfaces(self) -> list[addresses.Interface]:
        if self._local:
            return [addresses.LOOPBACK]
        found = addresses.ranked(addresses.interfaces())
        if len(found) <= 1:  # which spares a lookup that may be slow
            return found
        return addresses.ranked(found, addresses.own_name_resolves_to())

    def _handlers(self) -> wire.Handlers:
        processes, timeout = self._processes, self._plan.config.recovery.host_timeout
        relayed: wire.Handlers = {protocol.RelayedPoll: self._relayed_poll}
        return {
            **relayed,
            protocol.PollSection: Collector(self._host, self._folder.key, timeout, relayed).poll,
            **self._probes.handlers(),
            **self._gpus.handlers(),
            **HostCheck(self._plan, self._folder).handlers(),
            protocol.Hello: lambda _: msgspec.structs.replace(self._info, draining=self._draining),
            protocol.Configure: self._configure,
            protocol.Poll: self._poll,
            protocol.Reach: reach,
            **self._candidate.handlers(),
            protocol.AwaitFreeGpus: lambda _: self._gpus.wait_until_free(),
            protocol.FindVault: self._vault.find,
            protocol.Warm: processes.warm,
            protocol.Reserve: lambda r: processes.reserve(r.key, r.port),
            protocol.Spawn: self._spawn,
            protocol.Wait: self._wait,
            protocol.Signal: lambda r: processes.signal(r.key, r.number, to_script=r.to_script),
            protocol.Stacks: lambda r: processes.stacks(r.key),
            protocol.Look: self._look,
            protocol.Stop: self._stop,
            protocol.Execute: lambda r: execute(self._children, r),
            protocol.Shutdown: self._shutdown,
        }

    def _changed(self) -> None:
        self._fence()
        self._revision += 1
        self._news.set()
        self._news = asyncio.Event()
        self._ports.look_soon()  # a port that has just flapped may be the cause

    def _configure(self, request: protocol.Configure) -> int:
        self._candidate.admit(request.epoch, request.supervisor_host)
        self._candidate.configure(request)
        self._relay.aim(request.lighthouse)
        self._retire_lighthouse(unless=request.membership[0] if request.membership else None)
        self._membership = request.membership
        self._call_the_roll()
        self._ports.choose(request.watch)
        if request.lost_replicas != self._lost_replicas:
            self._lost_replicas = request.lost_replicas
            self._processes.tell_of_lost(request.lost_replicas)
        return self._relay_port

    async def _poll(self, request: protocol.Poll) -> protocol.HostState:
        self._candidate.admit(request.epoch)
        if request.epoch:
            self._candidate.polled(request.in_touch_at, show_on_disk=request.show_on_disk)
            self._call_the_roll()
        if request.look:
            await self._watch.look()
        if request.revision == self._revision:
            await future.pause(request.wait, unless=self._news)
        return self._state()

    def _relayed_poll(self, request: protocol.RelayedPoll) -> protocol.HostState:
        self._candidate.admit_relayed(request.epoch)
        self._candidate.polled(request.in_touch_at)
        self._call_the_roll()
        return self._state()

    def _state(self) -> protocol.HostState:
        return protocol.HostState(
            self._revision,
            self._processes.states(),
            list(self._ports.changes),
            self._draining,
            self._relay.used,
            self._relay.replica_id,
            self._relay.is_quiet,
            time.monotonic(),
            self._candidate.vouches(),
            self._alarms.latest(),
            self._watch.unanswered(),
        )

    async def _look(self, request: protocol.Look) -> dict[str, Sight]:
        if request.stalled:
            self._watch.look_at_paths()
        return await self._processes.look(request)

    def _spawn(self, request: protocol.Spawn) -> asyncio.Future[int]:
        self._candidate.admit(request.epoch)
        if self._leaving.is_set():
            raise SupervisionError(f"{self._host} is shutting down")
        supervised, is_lighthouse = request.epoch > 0, request.spec.reads_lines
        if supervised and not (is_lighthouse or request.spec.stops_last):
            self._relay.replica_id = None
            self._alarms.end_the_quiet()
        return self._processes.spawn(request.spec, wire.Connection.caller(), supervised=supervised)

    def _wait(self, request: protocol.Wait) -> asyncio.Future[protocol.ProcState]:
        """Whoever calls an actor waits for its end, and may go long before that."""
        waiting = asyncio.ensure_future(
            self._processes.wait(request.key, for_port=request.for_port)
        )
        hung_up = wire.Connection.caller().closed
        hung_up.add_done_callback(waiting.cancel)
        waiting.add_done_callback(lambda _: hung_up.remove_done_callback(waiting.cancel))
        return waiting

    async def _stop(self, request: protocol.Stop) -> None:
        self._candidate.admit(request.epoch)
        self._fence()
        await self._processes.stop(request.prefixes, request.grace)
        self._watch.look_at_memory()  # or a late kill could be laid on the next workers

    def _shutdown(self, request: protocol.Shutdown) -> None:
        self._candidate.admit(request.epoch)
        if request.crash:
            asyncio.get_running_loop().call_later(
                _REPLY_SECONDS, os.kill, os.getpid(), signal.SIGKILL
            )
        else:
            self._is_dismissed = True
            self.shut_down("the supervisor says so")


async def _repeat(duty: Callable[[], Awaitable[None]]) -> None:
    """For ever. A bug in a duty must not end the agent, and the workers with it."""
    while True:
        try:
            await duty()
        except Exception:
            log.exception("%s has failed, and starts again", duty.__name__)
            await asyncio.sleep(_RETRY_SECONDS)


async def _serve(folder: RunFolder, plan: Plan, where: HostArgs, to_keeper: int) -> None:
    agent = Agent(folder, plan, where.job, where.host, Children(), to_keeper)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, agent.drain)
    await agent.run()


def _divide_gpus(plan: Plan, host: str) -> None:
    """Give one of the hosts on this machine its share of the GPUs."""
    # A supervisor here may start further hosts, which must divide the same GPUs.
    granted = os.environ.setdefault(variables.GPUS, ",".join(gpus.granted()))
    if granted:
        index = int(re.sub(r"\D", "", host))
        share = gpus.share_of(granted.split(","), index, plan.hosts)
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(share)


def _log_start(where: HostArgs) -> None:
    memlock, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    log.info("agent of job %s starts on %s as process %d", where.job, where.host, os.getpid())
    log.info(
        "interpreter %s, locked memory %s, open files %d",
        sys.executable,
        "unlimited" if memlock == resource.RLIM_INFINITY else text.size(memlock),
        open_files,
    )


def main(to_keeper: int) -> NoReturn:
    """It never returns: a thread may be stuck on a dead file system, and the keeper cleans up."""
    where, status = HostArgs.from_environment(), 0
    output.start_own_log()
    wire.tls.use_small_buffers()
    _log_start(where)
    try:
        folder = RunFolder(where.run_dir)
        if not folder.ended.exists():
            plan = folder.plan()
            os.environ[variables.RDMA_MODE] = plan.config.rdma.mode
            os.environ[variables.AGENT] = __package__
            if plan.on_one_machine:
                _divide_gpus(plan, where.host)
            asyncio.new_event_loop().run_until_complete(_serve(folder, plan, where, to_keeper))
    except Exception:
        log.exception("the agent has crashed")
        status = 1
    process_log.flush()
    os._exit(status)
