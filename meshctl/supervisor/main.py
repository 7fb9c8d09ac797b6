"""The supervisor: one loop that observes, lets the policy decide, and sets the decisions going.

An agent starts it: python -m meshctl.supervisor.main EPOCH SILENT_HOST SILENCE
"""

import asyncio
import asyncio.sslproto
import contextlib
import os
import signal
import sys
import time
from collections import Counter

import msgspec

from meshctl import files, variables, wire
from meshctl.client import lease
from meshctl.client.tracker import stopped
from meshctl.remote import protocol
from meshctl.store import events as ev
from meshctl.store import runfolder
from meshctl.store.state import TAKEN_BACK
from meshctl.supervisor import inject, policy
from meshctl.supervisor.checks import Checks
from meshctl.supervisor.context import Ledger
from meshctl.supervisor.discovery import Adoption
from meshctl.supervisor.heartbeats import Link, Roster
from meshctl.supervisor.scheduler import Jobs
from meshctl.supervisor.workload.training import Training

_TICK_SECONDS = 0.25
_SUBMISSION_SECONDS = 300  # for the submitter to journal all its jobs


class Supervisor:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._jobs = Jobs(ledger)
        self._roster = Roster(ledger, self._greet, self._jobs.hurry)
        self._checks = Checks(ledger, self._roster)
        self._training = Training(ledger, self._roster) if ledger.state.replicas else None
        self._pulses = 0
        self._resigned = False

    async def run(self, silent_host: str, silence: float) -> None:
        ledger, state = self._ledger, self._ledger.state
        ledger.run(self._pulse())
        ledger.catch_up()
        deadline = time.monotonic() + _SUBMISSION_SECONDS
        while (
            state.submitting
            and not (state.supervisor or state.ended)
            and time.monotonic() < deadline
        ):
            await asyncio.sleep(0.02)
            ledger.catch_up()
        listener = wire.listening_socket(loopback=ledger.config.allocator == "local")
        await wire.serve(listener, ledger.folder.key, self._handlers())
        if not state.ended:
            ledger.record(
                ev.SupervisorStarted(
                    ledger.epoch, ledger.host, os.getpid(), listener.getsockname()[1]
                )
            )
        self._roster.resume(silent_host, silence)
        await self._jobs.refresh()
        adoption = Adoption(ledger, self._roster, self._jobs.hurry)
        for duty in (self._jobs.watch(), adoption.watch(), self._guard_lease()):
            ledger.run(duty)
        while not state.ended:
            began = time.monotonic()
            self._step()
            if self._is_leaving():
                self._resigned = True
                self._write_pulse()
                await self._jobs.cancel_released()
                return None
            # A step's cost grows with the run, so in a large one it takes in more news at a time.
            await asyncio.sleep(cost := 3 * (time.monotonic() - began))
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(ledger.changed.wait(), _TICK_SECONDS + 10 * cost)
        return await self._release()

    def _step(self) -> None:
        ledger = self._ledger
        self._roster.sweep()
        if self._training:
            self._training.observer.observe()
        while decisions := policy.decide(ledger.state, time.time()):
            for decision in decisions:
                ledger.record(decision)
                self._carry_out(decision)
            self._roster.sweep()
        ledger.flush()
        ledger.changed.clear()

    def _carry_out(self, decision: ev.Event) -> None:
        run, training = self._ledger.run, self._training
        match decision:
            case ev.CheckStarted():
                run(self._checks.decided(decision))
            case ev.HostsWanted():
                run(self._jobs.grow())
            case ev.Renewing():
                run(self._jobs.renew())
            case ev.JobReleased():
                run(self._jobs.cancel([decision.job]))
            case ev.Preparing() if training:
                run(training.launcher.prepare())
            case ev.LighthouseStarting() if training:
                run(training.start_lighthouse(decision.host))
            case ev.ReplicaStarting() if training:
                training.start(decision.replica)
            case ev.ReplicaStopping() if training:
                run(training.stop(decision.replica, decision.grace))

    def _greet(self, link: Link) -> None:
        if self._training:
            self._training.launcher.greet(link)

    def _is_leaving(self) -> bool:
        """Whether our host is going, and we have asked for the hosts that a successor will need."""
        state = self._ledger.state
        job, host = state.jobs.get(os.environ[variables.JOB]), state.hosts.get(self._ledger.host)
        going = job and (
            not job.live or (host and host.job == job.id and host.reason == TAKEN_BACK)
        )
        others = any(other.live for other in state.jobs.values())
        return bool(going and others and not state.submitting and not state.ending)

    async def _pulse(self) -> None:
        ledger = self._ledger
        while True:
            ledger.clock()
            ledger.quit_if_replaced()
            if ledger.folder.ended.exists() and not ledger.state.ended:
                os._exit(0)  # the run was ended from outside, and the journal is no longer ours
            self._write_pulse()
            await asyncio.sleep(min(1, ledger.config.recovery.host_timeout / 10))

    def _write_pulse(self) -> None:
        ledger = self._ledger
        self._pulses += 1
        lost = [
            host.name
            for host in ledger.state.hosts.values()
            if host.health == "lost" and host.name not in self._roster.links
        ]
        pulse = protocol.Pulse(
            ledger.host, self._pulses, self._roster.witnesses(), lost, self._resigned
        )
        with contextlib.suppress(OSError):
            files.replace(ledger.folder.epochs / str(ledger.epoch), msgspec.json.encode(pulse))

    async def _guard_lease(self) -> None:
        ledger, seen, seen_at = self._ledger, None, 0.0
        while ledger.folder.lease.exists():
            if (stamp := files.read_text(ledger.folder.lease)) != seen:
                seen, seen_at = stamp, ledger.clock()
            elif ledger.clock() - seen_at > lease.EXPIRY_SECONDS:
                return self._stop("the process that owned the run is gone")
            await asyncio.sleep(2)
        return None

    def _stop(self, cause: str) -> None:
        if not self._ledger.state.ending:
            if self._training:
                self._training.observer.record_progress()
            self._ledger.record(stopped(cause))

    async def _release(self) -> None:
        """Send the agents home, which ends their jobs. Cancel those that would stay."""
        ledger, state, links = self._ledger, self._ledger.state, self._roster.links
        ledger.flush()
        with contextlib.suppress(OSError):
            ledger.folder.ended.touch()
        names = list(links)
        farewells = (links[name].host.call(protocol.Shutdown(ledger.epoch), 5) for name in names)
        answers = await asyncio.gather(*farewells, return_exceptions=True)
        went = {name for name, answer in zip(names, answers, strict=True) if answer is None}
        sent_home = Counter(host.job for host in state.hosts.values() if host.name in went)
        staying = [
            j.id for j in state.jobs.values() if j.phase != "ended" and sent_home[j.id] < j.size
        ]
        await self._jobs.cancel(sorted(staying, key=os.environ[variables.JOB].__eq__))

    def _handlers(self) -> wire.Handlers:
        training = self._training
        has_shim = bool(training and training.launcher.has_shim)
        return {
            protocol.StopRun: lambda r: self._stop(r.cause),
            protocol.CheckNow: lambda r: self._checks.requested(full=r.full),
            protocol.Exclude: self._exclude,
            protocol.Inject: lambda r: inject.inject(self._ledger, self._roster, r, has_shim),
            protocol.Steps: lambda _: training.observer.steps() if training else {},
        }

    def _exclude(self, request: protocol.Exclude) -> None:
        if (host := self._ledger.state.hosts.get(request.host)) and host.usable:
            self._ledger.record(ev.HostExcluded(host.name, "replaced on request"))


async def _supervise(epoch: int, silent_host: str, silence: float) -> None:
    async with asyncio.TaskGroup() as tasks:
        ledger = Ledger(runfolder.current(), epoch, tasks)
        await Supervisor(ledger).run(silent_host, silence)
        os._exit(0)  # our tasks run for ever, and a thread may be waiting for SLURM


if __name__ == "__main__":
    # SLURM signals every process of a job that it ends. We learn of that from the agents.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # asyncio's default is 256 KiB for each of what may be thousands of connections.
    asyncio.sslproto.SSLProtocol.max_size = 16 << 10
    asyncio.run(_supervise(int(sys.argv[1]), sys.argv[2], float(sys.argv[3])))
