"""The agent's part in a check: it passes verbs requests to a child, and probes TCP itself."""

import asyncio
import os
import signal
import socket
import time
from pathlib import Path
from typing import Any

from meshctl import system, wire
from meshctl.agent.children import Children
from meshctl.errors import MeshError, SupervisionError
from meshctl.rdma.host import survey
from meshctl.rdma.probing import prober
from meshctl.rdma.probing.probe import Measurement
from meshctl.rdma.probing.prober import Step
from meshctl.remote import protocol

_TCP_BYTES = 128 << 10


class Probes:
    def __init__(self, children: Children, key: Path, timeout: float) -> None:
        self._children, self._key, self._timeout = children, key, timeout
        self._child: tuple[int, asyncio.Future[int], asyncio.Future[wire.Connection]] | None = None

    def handlers(self) -> wire.Handlers:
        return {
            **dict.fromkeys(prober.REQUESTS, self._forward),
            prober.TakeSurvey: self._survey,
            protocol.DismissProber: lambda _: self.dismiss(),
            protocol.Echo: lambda request: request.data,
            protocol.ProbeTcp: self._probe_tcp,
        }

    def dismiss(self) -> None:
        if self._child and not self._child[1].done():
            system.signal_group(self._child[0], signal.SIGKILL)
        self._child = None

    async def _survey(self, request: prober.TakeSurvey) -> survey.Survey:
        self.dismiss()  # one may be left from a check that was cut short
        if not survey.has_drivers():
            return prober.take_survey(request)
        found: survey.Survey = await self._forward(request)
        return found

    async def _forward(self, request: wire.Request[Any]) -> Any:
        if self._child is None:
            ours, theirs = socket.socketpair()
            with theirs:
                fd = theirs.fileno()
                pid, ended = self._children.fork("meshctl-prober", lambda: prober.serve(fd), [fd])
            self._child = pid, ended, asyncio.ensure_future(wire.over(ours, "its verbs prober"))
        return await (await self._child[2]).send(request)

    async def _probe_tcp(self, request: protocol.ProbeTcp) -> Step:
        try:
            peer = await wire.connect(request.address, self._key, request.peer, self._timeout)
        except SupervisionError as error:
            return Step("unreachable", str(error))
        seconds = []
        try:
            for size in (64, 64, _TCP_BYTES):
                data, start = os.urandom(size), time.perf_counter()
                if await peer.call(protocol.Echo(data), self._timeout) != data:
                    return Step("corrupt-data", f"{size} B came back changed")
                seconds.append(time.perf_counter() - start)
        except MeshError as error:
            return Step("mtu-black-hole" if seconds else "unreachable", str(error))
        finally:
            peer.close()
        gbps = 2 * _TCP_BYTES * 8 / seconds[-1] / 1e9
        return Step(measurement=Measurement(float(f"{gbps:.3g}"), round(min(seconds) * 1e6, 1)))
