"""The agent's part in a check: it passes verbs requests to a child, and probes TCP itself."""

import asyncio
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from meshctl import system, wire, worker
from meshctl.agent import image
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.config.spec import Config
from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.host import survey
from meshctl.rdma.probing import prober
from meshctl.rdma.probing.probe import Measurement
from meshctl.rdma.probing.prober import Step
from meshctl.remote import protocol
from meshctl.wire import tls

_TCP_BYTES = 128 << 10
_TCP_SIZES = (64, 64, _TCP_BYTES)  # the small ones time the latency, and the last the bandwidth


class _Prober(NamedTuple):
    pid: int
    exit: asyncio.Future[int]
    connection: asyncio.Future[wire.Connection]


class Probes:
    def __init__(self, children: Children, key: Path, log: Path, config: Config) -> None:
        self._children, self._key, self._log = children, key, log
        self._timeout, self._mode = config.recovery.host_timeout, config.rdma.mode
        self._child: _Prober | None = None

    def handlers(self) -> wire.Handlers:
        return {
            **dict.fromkeys(prober.REQUESTS, self._forward),
            prober.TakeSurvey: self._survey,
            protocol.DismissProber: lambda _: self.dismiss(),
            protocol.Echo: lambda request: request.data,
            protocol.ProbeTcp: self._probe_tcp,
        }

    def dismiss(self) -> None:
        if self._child and not self._child.exit.done():
            system.signal_group(self._child.pid, signal.SIGKILL)
        self._child = None

    async def _survey(self, request: prober.TakeSurvey) -> survey.Survey:
        if not image.is_in_use():
            return await self._survey_the_host(request)
        inside = await image.describe(self._children)
        found = await self._survey_the_host(replace(request, env=inside.settings(request.env)))
        return inside.judge(found, required=self._mode == "require")

    async def _survey_the_host(self, request: prober.TakeSurvey) -> survey.Survey:
        self.dismiss()  # one may be left from a check that was cut short
        if not survey.has_drivers():
            # It reads NCCL's settings, which may be in a home folder on the shared disk.
            return await asyncio.to_thread(prober.take_survey, request)
        found: survey.Survey = await self._forward(request)
        return found

    async def _forward(self, request: wire.Request[Any]) -> Any:
        self._child = self._child or self._fork_prober()
        connection = await self._child.connection
        return await connection.send(request)

    def _fork_prober(self) -> _Prober:
        ours, theirs = socket.socketpair()
        with theirs, OutputPipe(self._log) as output:

            def serve() -> None:
                worker.set_up_fork(output.fd, ".", {})
                prober.serve(theirs.fileno())

            keep = [theirs.fileno(), output.fd]
            pid, ended = self._children.fork("meshctl-prober", serve, keep)
        return _Prober(pid, ended, asyncio.ensure_future(wire.over(ours, "its verbs prober")))

    async def _probe_tcp(self, request: protocol.ProbeTcp) -> Step:
        await asyncio.to_thread(tls.context, self._key, server=False)  # which reads the key, once
        try:
            peer = await wire.connect(request.address, self._key, request.peer, self._timeout)
        except SupervisionError as error:
            return Step("unreachable", str(error))
        seconds = []
        try:
            for size in _TCP_SIZES:
                data, start = os.urandom(size), time.perf_counter()
                if await peer.call(protocol.Echo(data), self._timeout) != data:
                    return Step("corrupt-data", f"{size} B came back changed")
                seconds.append(time.perf_counter() - start)
        except MeshError as error:
            return Step("mtu-black-hole" if seconds else "unreachable", str(error))
        finally:
            peer.close()
        bits_there_and_back = 2 * 8 * _TCP_BYTES
        gbps = bits_there_and_back / seconds[-1] / 1e9
        return Step(measurement=Measurement(float(f"{gbps:.3g}"), round(min(seconds) * 1e6, 1)))
