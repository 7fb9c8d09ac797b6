"""The agent's care of its GPUs. Only forks call NVML, as a sick driver can block for ever."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Iterable
from pathlib import Path

from msgspec.structs import replace

from meshctl import files, future, system, text, wire, worker
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.errors import MeshError
from meshctl.health import gpu_rules, nvml
from meshctl.health.alarms import Alarm
from meshctl.health.gpu_readings import AwaitXid, GpuReading, Holder, HostGpus, ReadGpus
from meshctl.health.gpu_watch import SETTLE_SECONDS, GpuWatch
from meshctl.rdma.host import gpus

log = logging.getLogger(__name__)

_READ_SECONDS = 10  # between two readings
_SILENCE_SECONDS = 60  # without persistence mode, starting NVML takes seconds for each GPU
_RETRY_SECONDS = 60
_FREE_SECONDS = 50
_FREE_POLL_SECONDS = 0.1
_FREE_ANSWER_SECONDS = 5  # a restart does not wait longer for a driver
_THROTTLE_READINGS, _THROTTLE_PAUSE_SECONDS = 4, 0.5  # in a check, which has no minutes to watch
_SIGKILL_BIT = 1 << (signal.SIGKILL - 1)  # in the masks of /proc/PID/status


class Gpus:
    def __init__(self, children: Children, log: Path, on_alarm: Callable[[Alarm], None]) -> None:
        self._children, self._log, self._on_alarm = children, log, on_alarm
        self._watch = GpuWatch()
        self._fork: wire.Connection | None = None  # the watch's, while its driver answers
        self._read_soon = asyncio.Event()
        self._driver_warnings: set[str] = set()
        self._ours: set[int] = set()  # holders of GPU memory that were seen below this agent

    def handlers(self) -> wire.Handlers:
        return {ReadGpus: self._read_afresh}

    async def watch(self) -> None:
        """Returns after a failure, to be called again."""
        if gpus.granted():
            try:
                async with self._forked(subscribe=True) as fork:
                    host = await self._read(fork)
                    if host.driver == "working":
                        await future.together([self._follow_xids(fork), self._keep_reading(fork)])
                is_worth_retrying, trouble = host.driver == "broken", host.reason
            except MeshError as error:
                is_worth_retrying, trouble = True, str(error)
            finally:
                self._fork = None
            if is_worth_retrying:
                self._warn_of_driver(f"the GPUs are not watched: {trouble}")
                await asyncio.sleep(_RETRY_SECONDS)
                return
            log.info("the GPUs are not watched: %s", trouble)
        await asyncio.Event().wait()

    async def wait_until_free(self) -> str | None:
        """Wait until our workers that have ended, or been killed, hold no GPU memory.

        Returns what to tell the user if they still do after 50 s.
        """
        deadline = time.monotonic() + _FREE_SECONDS
        while self._fork:
            try:
                host = await self._fork.call(ReadGpus(), _FREE_ANSWER_SECONDS)
            except MeshError as error:
                log.warning("could not see whether the GPUs are free: %s", error)
                break
            self._take(host)
            held = [
                _describe(holder, gpu.name)
                for gpu in host.gpus
                for holder in gpu.holders or ()
                if holder.pid in self._ours and _is_ending(holder.pid)
            ]
            if not held:
                break
            if time.monotonic() >= deadline:
                waited = text.duration(_FREE_SECONDS)
                return f"after {waited}, an earlier worker's {', and '.join(held)}"
            await asyncio.sleep(_FREE_POLL_SECONDS)
        return None

    @contextlib.asynccontextmanager
    async def _forked(self, *, subscribe: bool) -> AsyncIterator[wire.Connection]:
        ours, theirs = socket.socketpair()
        with theirs, OutputPipe(self._log) as output:

            def serve() -> None:
                worker.set_up_fork(output.fd, ".", {})
                system.ignore_user_signals()  # SLURM sends them to every process of the step
                nvml.serve(theirs.fileno(), subscribe=subscribe)

            pid, ended = self._children.fork("meshctl-nvml", serve, [theirs.fileno(), output.fd])
        try:
            with contextlib.closing(await wire.over(ours, "the process that calls NVML")) as fork:
                yield fork
        finally:
            if not ended.done():
                system.signal_group(pid, signal.SIGKILL)

    async def _follow_xids(self, fork: wire.Connection) -> None:
        while True:
            xid = await fork.send(AwaitXid())
            alarms = self._watch.on_xid(xid, time.monotonic())
            gpus.note_contained(self._watch.contained)
            self._raise(alarms)
            self._read_soon.set()

    async def _keep_reading(self, fork: wire.Connection) -> None:
        while True:
            await asyncio.sleep(SETTLE_SECONDS)
            if not self._watch.is_in_doubt and not self._read_soon.is_set():
                await future.pause(_READ_SECONDS, unless=self._read_soon)
            self._read_soon.clear()
            await self._read(fork)

    async def _read(self, fork: wire.Connection) -> HostGpus:
        """It waits as long as the driver does. Another fork would only get stuck beside it."""
        answer = fork.send(ReadGpus())
        try:
            while not (await asyncio.wait([answer], timeout=_SILENCE_SECONDS))[0]:
                self._fork = None
                self._raise(self._watch.on_silence())
                self._warn_of_driver(_silence(_SILENCE_SECONDS))
        finally:
            answer.cancel()
        self._fork = fork
        self._take(answer.result())
        return answer.result()

    def _take(self, host: HostGpus) -> None:
        pids = {holder.pid for gpu in host.gpus for holder in gpu.holders or ()}
        self._ours = set(filter(self._owns, pids))
        self._raise(self._watch.on_readings(host.gpus, time.monotonic()))
        if self._watch.is_in_doubt:
            self._read_soon.set()

    def _raise(self, alarms: Iterable[Alarm]) -> None:
        for alarm in alarms:
            log.warning("%s (%s)", alarm.message, alarm.response)
            self._on_alarm(alarm)

    def _warn_of_driver(self, message: str) -> None:
        """Only a warning, as training does not need NVML and may be fine."""
        if message not in self._driver_warnings:
            self._driver_warnings.add(message)
            self._raise([Alarm("gpu-driver", "warn", message)])

    async def _read_afresh(self, request: ReadGpus) -> HostGpus:
        """For a check. A new worker would have to start the driver's library anew too."""
        if not gpus.granted():
            return HostGpus("unneeded", hidden=await future.in_thread(gpus.on_pci))
        try:
            async with self._forked(subscribe=False) as fork:
                host = await fork.call(request, request.seconds)
                throttled = await _stays_throttled(fork, request, host)
        except wire.SilenceError:
            return HostGpus("silent", _silence(request.seconds))
        except MeshError as error:
            return HostGpus("unusable", str(error))
        return replace(
            host,
            gpus=tuple(map(self._with_what_we_know, host.gpus)),
            throttled=tuple(sorted(throttled | self._watch.throttled())),
        )

    def _with_what_we_know(self, gpu: GpuReading) -> GpuReading:
        holders = gpu.holders and tuple(replace(h, is_ours=self._owns(h.pid)) for h in gpu.holders)
        return replace(gpu, holders=holders, contained=gpu.uuid in self._watch.contained)

    def _owns(self, pid: int) -> bool:
        """The agent adopts orphans, so all that a worker starts stays below it."""
        parent = system.parent_of(pid)
        if not parent:  # it has gone, or is of another PID namespace
            return pid in self._ours
        while parent and parent != os.getpid():
            parent = system.parent_of(parent)
        return bool(parent)


async def _stays_throttled(fork: wire.Connection, request: ReadGpus, host: HostGpus) -> set[int]:
    throttled = {gpu.index for gpu in host.gpus if gpu_rules.is_throttled(gpu)}
    for _ in range(_THROTTLE_READINGS):
        if throttled:
            await asyncio.sleep(_THROTTLE_PAUSE_SECONDS)
            host = await fork.call(request, request.seconds)
            throttled &= {gpu.index for gpu in host.gpus if gpu_rules.is_throttled(gpu)}
    return throttled


def _silence(seconds: float) -> str:
    return f"NVIDIA's driver has not answered for {text.duration(seconds)}"


def _describe(holder: Holder, gpu: str) -> str:
    amount = text.size(holder.memory) if holder.memory else "memory"
    return f"process {holder.pid} still holds {amount} on {gpu}"


def _is_ending(pid: int) -> bool:
    """Whether it is dead or dying. Waiting will not free an actor's or a new worker's memory."""
    status = files.read_text(Path(f"/proc/{pid}/status")) or ""
    pending_signals = int((status.partition("\nShdPnd:")[2] or "0").split()[0], 16)
    is_being_killed = bool(pending_signals & _SIGKILL_BIT)
    return is_being_killed or not system.is_alive(pid)
