"""The supervisor: one loop that observes, lets the policy decide, and sets the decisions going."""

import asyncio
import logging
import os
import signal
import sys
import time
from collections import Counter

import msgspec

from meshctl import entry, future, process_log, system, wire
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.remote.arguments import Handover, HostArgs, SupervisorArgs
from meshctl.remote.readings import Read, Readings
from meshctl.remote.updates import Update
from meshctl.remote.witnesses import POLL
from meshctl.store import events as ev
from meshctl.store.runfolder import RunFolder
from meshctl.supervisor import actions, inject
from meshctl.supervisor.checkpoints import Checkpoints
from meshctl.supervisor.checks import Checks
from meshctl.supervisor.context import Context
from meshctl.supervisor.discovery import Discovery
from meshctl.supervisor.disk import Disk
from meshctl.supervisor.heartbeats import Heartbeats
from meshctl.supervisor.member import Member
from meshctl.supervisor.scheduler import Scheduler
from meshctl.supervisor.workload import updates
from meshctl.supervisor.workload.python import WorkersPython
from meshctl.supervisor.workload.training import Training

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.25
# A step of the loop takes longer the larger the run is. So that it never takes all the CPU, the
# loop pauses for these multiples of that time: always, and further while there is no news.
_REST_PER_STEP, _IDLE_PER_STEP = 3, 30
_FLUSH_SECONDS = 1
_SHUTDOWN_SECONDS = 5  # for an agent to answer


class Supervisor:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._tick = min(_TICK_SECONDS, POLL * context.config.recovery.host_timeout)
        self._scheduler = Scheduler(context)
        self._heartbeats = Heartbeats(context, self._welcome, self._scheduler.ask_soon)
        self._discovery = Discovery(context, self._heartbeats, self._scheduler.ask_soon)
        self._python = python = WorkersPython(context, self._heartbeats)
        self._checks = Checks(context, self._heartbeats, python.interpreter())
        self._checkpoints = Checkpoints(context, self._heartbeats)
        has_trainer = bool(context.state.replicas)
        self._training = Training(context, self._heartbeats, python) if has_trainer else None
        self._disk = Disk(context, self._heartbeats, self._stop)
        self._leaving_since: float | None = None

    async def run(self, arguments: SupervisorArgs, handover: Handover) -> str:
        """Returns why it has stopped."""
        context, state = self._context, self._context.state
        await self._take_over(arguments, handover)
        while not state.ended:
            began = time.monotonic()
            self._step()
            if why := self._reason_to_resign():
                await context.flushed(_FLUSH_SECONDS)
                await self._disk.resign()
                await self._scheduler.cancel_released()
                return why
            cost = time.monotonic() - began
            await asyncio.sleep(_REST_PER_STEP * cost)
            await future.pause(self._tick + _IDLE_PER_STEP * cost, unless=context.changed)
        await self._release()
        return "the run has ended"

    async def _take_over(self, arguments: SupervisorArgs, handover: Handover) -> None:
        context, disk, heartbeats = self._context, self._disk, self._heartbeats
        context.spawn(disk.keep_epoch())
        await disk.replay(handover.backup)
        listener = wire.listening_socket(loopback=context.plan.on_one_machine)
        # The loop keeps only a weak reference to a task.
        self._serving = await wire.serve(listener, context.folder.key, self._handlers())
        port = listener.getsockname()[1]
        if not context.state.ended:
            planned = context.state.supervisor_leaves
            context.record(ev.SupervisorStarted(context.host, os.getpid(), port, planned))
        if self._training:
            await self._python.read_script()
        heartbeats.resume(handover.voters, arguments.silent_host, arguments.silence)
        for duty in (
            disk.keep_journal(),
            disk.watch_owner(),
            heartbeats.keep_pinging(),
            self._scheduler.watch(),
            self._discovery.watch(),
        ):
            context.spawn(duty)

    def _step(self) -> None:
        context, heartbeats, training = self._context, self._heartbeats, self._training
        if training:
            training.observer.observe()
            training.quorum.observe()
        replicas = list(training.quorum.replicas().values()) if training else []
        expiring = {host.name for host in context.state.hosts.values() if host.expiring}
        heartbeats.roster.voters.phase_out(expiring, enough=sum(context.plan.groups.values()))
        heartbeats.review(replicas, self._scheduler.gone)
        self._discovery.review()
        if self._may_decide():
            actions.settle(context.state, time.time, self)
        if training:
            heartbeats.configure(training.quorum.membership(), training.quorum.lost())
        else:
            heartbeats.configure(None)
        context.flush()
        context.changed.clear()
        context.bell.ring()

    def _may_decide(self) -> bool:
        """Not if we may be cut off, have yet to learn that our job has started, or are going."""
        state = self._context.state
        own_job = state.jobs.get(self._context.job)
        is_behind = own_job is not None and own_job.is_queued
        is_going = own_job is not None and own_job.released and state.submitting
        may_act = self._heartbeats.roster.mandate.may_act
        return bool(state.ending) or (may_act and not (is_behind or is_going))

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

    def signal_workers(self, number: int) -> None:
        if self._training:
            self._context.spawn(self._training.signal_workers(number))

    def flush_vaults(self) -> None:
        self._context.spawn(self._checkpoints.flush())

    # Its own life

    def _welcome(self, member: Member) -> None:
        self._python.warm_up_soon(member)

    def _reason_to_resign(self) -> str | None:
        context, state = self._context, self._context.state
        job, host = state.jobs.get(context.job), state.hosts.get(context.host)
        if job is None or state.submitting or state.ending:
            return None
        if why := self._heartbeats.roster.reason_to_resign(time.monotonic()):
            return why
        if state.supervisor_leaves and job.live and self._is_ready_to_leave():
            return "its job is about to end"
        reclaimed = host is not None and host.job == job.id and host.reclaimed
        successor_has_hosts = any(other.live for other in state.jobs.values())
        return "this host is going" if (reclaimed or not job.live) and successor_has_hosts else None

    def _is_ready_to_leave(self) -> bool:
        """Once the voters have moved, and every agent knows them and the lighthouse."""
        roster, now = self._heartbeats.roster, time.monotonic()
        self._leaving_since = self._leaving_since or now
        is_late = now - self._leaving_since > self._context.config.recovery.host_timeout
        all_know = all(view.is_configured for view in roster.members.values())
        is_calm = all(r.phase in ("idle", "running") for r in self._context.state.replicas)
        if roster.overdue:  # the election could fail
            return False
        return is_late or (roster.voters.is_steady and all_know and is_calm)

    def _stop(self, cause: str) -> None:
        if not self._context.state.ending:
            if self._training:
                self._training.observer.before_a_stop()
            self._context.record(ev.stopped(cause))

    async def _release(self) -> None:
        """Shut the agents down, which ends their jobs. Cancel the jobs that would stay."""
        context = self._context
        self._heartbeats.configure(None)  # so that a successor would know that the run has ended
        await self._disk.finish()
        await future.in_thread(context.notifier.finish)
        shut_down: Counter[str] = Counter()

        async def dismiss(member: Member) -> None:
            with tolerate(log, f"shut {member.host.name} down", Exception):
                await member.host.call(protocol.Shutdown(context.epoch), _SHUTDOWN_SECONDS)
                shut_down[member.view.job] += 1

        await asyncio.gather(*map(dismiss, list(self._heartbeats.members.values())))
        jobs = context.state.jobs.values()
        staying = [job.id for job in jobs if job.phase != "ended" and shut_down[job.id] < job.size]
        own_last = sorted(staying, key=lambda job: job == context.job)
        await self._scheduler.cancel(own_last)

    # Requests from clients

    def _handlers(self) -> wire.Handlers:
        context, training = self._context, self._training
        return {
            **self._checkpoints.handlers(),
            protocol.StopRun: lambda r: self._stop(r.cause),
            protocol.CheckNow: lambda r: self._checks.requested(full=r.full),
            protocol.SignalWorkers: lambda r: self.signal_workers(r.number),
            protocol.Exclude: self._exclude,
            protocol.Inject: lambda r: inject.inject(context, self._heartbeats, r),
            protocol.Steps: lambda _: self._read(with_ranks=False).progress.steps,
            Update: lambda r: updates.request(context, r),
            Read: lambda r: self._read(with_ranks=r.with_ranks),
            **({protocol.Why: lambda _: training.observer.why()} if training else {}),
        }

    def _read(self, *, with_ranks: bool) -> Readings:
        if self._training is None:
            return Readings(ev.Progress({}, time=time.time()), [])
        progress = self._training.observer.progress
        return Readings(progress.now(), progress.paces() if with_ranks else [])

    def _exclude(self, request: protocol.Exclude) -> None:
        host = self._context.state.hosts.get(request.host)
        if host and host.usable:
            self._context.record(ev.HostExcluded(host.name, "replaced on request"))


def _read_handover(where: HostArgs) -> Handover:
    if given := sys.stdin.buffer.read():
        return msgspec.msgpack.decode(given, type=Handover)
    folder = RunFolder(where.run_dir)  # the agents of release 0.1.0 give none
    return Handover(folder.plan(), folder.key.read_bytes(), voters=[], backup=[])


async def _supervise(where: HostArgs, arguments: SupervisorArgs) -> None:
    handover = _read_handover(where)
    async with asyncio.TaskGroup() as tasks:
        context = Context(where, handover.plan, arguments.epoch, tasks)
        wire.tls.preload(context.folder.key, handover.key)
        context.quit(await Supervisor(context).run(arguments, handover))


def main() -> None:
    where, arguments = HostArgs.from_environment(), entry.parse(SupervisorArgs, sys.argv[1:])
    # SLURM signals every process of a job that it ends. We learn of that from the agents.
    signal.signal(signal.SIGTERM, lambda *_: None)
    system.ignore_user_signals()
    wire.tls.use_small_buffers()
    system.avoid_vfork()
    process_log.start()
    log.info("supervisor %d starts on %s as process %d", arguments.epoch, where.host, os.getpid())
    try:
        asyncio.run(_supervise(where, arguments))
    except Exception:
        log.exception("the supervisor has crashed")
        sys.exit(1)
