"""The supervisor: one loop that observes, lets the policy decide, and sets the decisions going."""

import asyncio
import asyncio.sslproto
import contextlib
import logging
import os
import signal
import sys
import time
from collections import Counter

from meshctl import entry, process_log, wire
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.arguments import HostArgs, SupervisorArgs
from meshctl.store import epochs, lease, outcome
from meshctl.store import events as ev
from meshctl.supervisor import actions, inject
from meshctl.supervisor.checks import Checks
from meshctl.supervisor.context import Context
from meshctl.supervisor.discovery import Discovery
from meshctl.supervisor.heartbeats import Heartbeats, Member
from meshctl.supervisor.policy import liveness
from meshctl.supervisor.scheduler import Scheduler
from meshctl.supervisor.workload.training import Training

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# A step's cost grows with the run. These multiples of it keep a large run's steps to a share of
# the time: the pause after each one, and the further pause when there is no news.
_REST_PER_STEP, _IDLE_PER_STEP = 3, 30
_SUBMISSION_SECONDS = 300  # for the submitter to journal all its jobs
_LEASE_SECONDS = 2  # between two looks at the owner's lease
_SHUTDOWN_SECONDS = 5  # for an agent to answer
_TLS_BUFFER = 16 << 10  # asyncio's is 256 KiB, for each of what may be thousands of connections


class Supervisor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._scheduler = Scheduler(context)
        self._heartbeats = Heartbeats(context, self._welcome, self._scheduler.ask_soon)
        self._checks = Checks(context, self._heartbeats)
        self._training = Training(context, self._heartbeats) if context.state.replicas else None
        self._rewrites = 0
        self._resigned = False

    async def run(self, arguments: SupervisorArgs) -> str:
        """Returns why it has stopped."""
        context, state = self._context, self._context.state
        await self._take_over(arguments)
        while not state.ended:
            began = time.monotonic()
            self._step()
            if self._should_resign():
                self._resigned = True
                self._rewrite_epoch_file()
                await self._scheduler.cancel_released()
                return "this host is going"
            cost = time.monotonic() - began
            await asyncio.sleep(_REST_PER_STEP * cost)
            with contextlib.suppress(TimeoutError):
                idle = _TICK_SECONDS + _IDLE_PER_STEP * cost
                await asyncio.wait_for(context.changed.wait(), idle)
        await self._release()
        return "the run has ended"

    async def _take_over(self, arguments: SupervisorArgs) -> None:
        context, state = self._context, self._context.state
        context.spawn(self._keep_epoch())
        context.catch_up()
        deadline = time.monotonic() + _SUBMISSION_SECONDS
        while state.submitting and not (state.supervisor or state.ended):
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(0.02)
            context.catch_up()
        listener = wire.listening_socket(loopback=context.plan.on_one_machine)
        await wire.serve(listener, context.folder.key, self._handlers())
        port = listener.getsockname()[1]
        if not state.ended:
            context.take_over(ev.SupervisorStarted(context.host, os.getpid(), port))
        self._heartbeats.resume(arguments.silent_host, arguments.silence)
        await self._scheduler.refresh()
        discovery = Discovery(context, self._heartbeats, self._scheduler.ask_soon)
        for duty in (self._scheduler.watch(), discovery.watch(), self._watch_lease()):
            context.spawn(duty)

    def _step(self) -> None:
        self._heartbeats.review()
        if self._training:
            self._training.observer.observe()
        actions.settle(self._context.state, time.time, self)
        self._heartbeats.review()
        self._context.flush()
        self._context.changed.clear()

    # The policy's `Actions`

    def record(self, event: ev.Event) -> None:
        self._context.record(event)

    def check(self, check: ev.CheckStarted) -> None:
        self._context.spawn(self._checks.decided(check))

    def add_hosts(self) -> None:
        self._context.spawn(self._scheduler.grow())

    def renew_allocation(self) -> None:
        self._context.spawn(self._scheduler.renew())

    def cancel_job(self, job: str) -> None:
        self._context.spawn(self._scheduler.cancel([job]))

    def prepare(self) -> None:
        assert self._training
        self._context.spawn(self._training.launcher.prepare())

    def start_lighthouse(self, host: str) -> None:
        assert self._training
        self._context.spawn(self._training.start_lighthouse(host))

    def start_replica(self, index: int) -> None:
        assert self._training
        self._training.start(index)

    def stop_replica(self, index: int, grace: float) -> None:
        assert self._training
        self._context.spawn(self._training.stop(index, grace))

    # Its own life

    def _welcome(self, member: Member) -> None:
        if self._training:
            self._training.launcher.warm_up_soon(member)

    def _should_resign(self) -> bool:
        """Whether our host is going, and we have asked for the hosts that a successor will need."""
        context, state = self._context, self._context.state
        job, host = state.jobs.get(context.job), state.hosts.get(context.host)
        if job is None or state.submitting or state.ending:
            return False
        reclaimed = host is not None and host.job == job.id and host.reclaimed
        return (reclaimed or not job.live) and any(other.live for other in state.jobs.values())

    async def _keep_epoch(self) -> None:
        context = self._context
        while True:
            context.clock()  # which must be read often
            context.quit_if_replaced()
            with tolerate(log, "see whether the run has ended", OSError):
                if context.folder.ended.exists() and not context.state.ended:
                    context.quit("the run was ended from outside")
            self._rewrite_epoch_file()
            await asyncio.sleep(min(1, context.config.recovery.host_timeout * liveness.POLL))

    def _rewrite_epoch_file(self) -> None:
        context = self._context
        self._rewrites += 1
        lost = [
            host.name
            for host in context.state.hosts.values()
            if host.health == "lost" and host.name not in self._heartbeats.members
        ]
        witnesses = self._heartbeats.witnesses()
        content = epochs.EpochFile(context.host, self._rewrites, witnesses, lost, self._resigned)
        with tolerate(log, "rewrite the epoch's file", OSError):
            epochs.rewrite(context.folder, context.epoch, content)

    async def _watch_lease(self) -> None:
        context = self._context
        stamp, renewed_at = b"", context.clock()
        while context.clock() - renewed_at <= lease.EXPIRY_SECONDS:
            try:
                latest = lease.read(context.folder)
            except OSError as error:
                log.warning("could not read the owner's lease: %s", error)
                renewed_at = context.clock()
            else:
                if latest is None:
                    return
                if latest != stamp:
                    stamp, renewed_at = latest, context.clock()
            await asyncio.sleep(_LEASE_SECONDS)
        self._stop(lease.OWNER_GONE)

    def _stop(self, cause: str) -> None:
        if not self._context.state.ending:
            if self._training:
                self._training.observer.record_progress()
            self._context.record(ev.stopped(cause))

    async def _release(self) -> None:
        """Shut the agents down, which ends their jobs. Cancel the jobs that would stay."""
        context = self._context
        context.flush()
        with tolerate(log, "write the run's outcome", OSError):
            assert context.state.ended
            outcome.write(context.folder, context.state.ended)
        with tolerate(log, "mark the run as ended", OSError):
            context.folder.ended.touch()
        shut_down: Counter[str] = Counter()

        async def dismiss(member: Member) -> None:
            with tolerate(log, f"shut {member.host.name} down", Exception):
                await member.host.call(protocol.Shutdown(context.epoch), _SHUTDOWN_SECONDS)
                shut_down[member.job] += 1

        await asyncio.gather(*map(dismiss, list(self._heartbeats.members.values())))
        jobs = context.state.jobs.values()
        staying = [job.id for job in jobs if job.phase != "ended" and shut_down[job.id] < job.size]
        own_last = sorted(staying, key=lambda job: job == context.job)
        await self._scheduler.cancel(own_last)

    # Requests from clients

    def _handlers(self) -> wire.Handlers:
        context, training = self._context, self._training
        has_shim = bool(training and training.launcher.has_shim)
        return {
            protocol.StopRun: lambda r: self._stop(r.cause),
            protocol.CheckNow: lambda r: self._checks.requested(full=r.full),
            protocol.Exclude: self._exclude,
            protocol.Inject: lambda r: inject.inject(context, self._heartbeats, r, has_shim),
            protocol.Steps: lambda _: training.observer.steps() if training else {},
        }

    def _exclude(self, request: protocol.Exclude) -> None:
        host = self._context.state.hosts.get(request.host)
        if host and host.usable:
            self._context.record(ev.HostExcluded(host.name, "replaced on request"))


async def _supervise(where: HostArgs, arguments: SupervisorArgs) -> None:
    async with asyncio.TaskGroup() as tasks:
        context = Context(where, arguments.epoch, tasks)
        context.quit(await Supervisor(context).run(arguments))


def main() -> None:
    where, arguments = HostArgs.from_environment(), entry.parse(SupervisorArgs, sys.argv[1:])
    # SLURM signals every process of a job that it ends. We learn of that from the agents.
    signal.signal(signal.SIGTERM, lambda *_: None)
    asyncio.sslproto.SSLProtocol.max_size = _TLS_BUFFER
    process_log.start()
    log.info("supervisor %d starts on %s as process %d", arguments.epoch, where.host, os.getpid())
    try:
        asyncio.run(_supervise(where, arguments))
    except Exception:
        log.exception("the supervisor has crashed")
        sys.exit(1)
