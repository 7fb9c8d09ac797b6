"""The child process that makes a host's verbs and NVML calls, where they can block no agent."""

import asyncio
import os
import socket
from collections.abc import Callable

from msgspec import Struct

from meshctl import variables, wire
from meshctl.rdma import verbs
from meshctl.rdma.host import survey
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing.probe import End, Measurement, ProbeError, Target
from meshctl.rdma.verbs import causes
from meshctl.rdma.verbs.channel import Local
from meshctl.wire import Request


class Step(Struct, frozen=True):
    """How one step of a probe went."""

    code: str | None = None
    detail: str = ""
    own_fault: bool = False
    target: Target | None = None
    measurement: Measurement = Measurement()


class TakeSurvey(Request[Survey], frozen=True):
    devices: str | None
    env: dict[str, str]
    rdma: bool


class OpenEnd(Request[Step], frozen=True):
    key: str
    local: Local
    datagrams: bool


class ConnectEnd(Request[Step], frozen=True):
    key: str
    peer: Target
    passive: bool


class RunProbe(Request[Step], frozen=True):
    key: str


class CloseEnd(Request[dict[str, int]], frozen=True):
    key: str


REQUESTS = (TakeSurvey, OpenEnd, ConnectEnd, RunProbe, CloseEnd)


def take_survey(request: TakeSurvey) -> Survey:
    return survey.this_host(request.devices, request.env, rdma=request.rdma)


def _step(action: Callable[[], Step | None]) -> Step:
    try:
        return action() or Step()
    except verbs.VerbsError as error:
        code, own_fault = causes.classify(error)
        return Step(code, str(error), own_fault)
    except (ProbeError, causes.CompletionError) as error:
        return Step(error.code, str(error))


class Prober:
    def __init__(self) -> None:
        self._devices: dict[str, verbs.Device] = {}
        self._ends: dict[str, End] = {}

    def handlers(self) -> wire.Handlers:
        ends = self._ends
        return {
            TakeSurvey: take_survey,
            OpenEnd: lambda r: _step(lambda: self._open(r)),
            ConnectEnd: lambda r: _step(lambda: ends[r.key].connect(r.peer, passive=r.passive)),
            RunProbe: lambda r: _step(lambda: Step(measurement=ends[r.key].run())),
            CloseEnd: lambda r: ends.pop(r.key).close() if r.key in ends else {},
        }

    def _open(self, request: OpenEnd) -> Step:
        if (binding := verbs.binding()) is None:
            return Step("no-verbs", "libibverbs is missing or lists no device", own_fault=True)
        name = request.local.device
        if name not in self._devices:
            self._devices[name] = binding.open(name)
        datagrams = request.datagrams or os.environ.get(variables.PROBE) == "ud"
        self._ends[request.key] = end = End(self._devices[name], request.local, datagrams=datagrams)
        return Step(target=end.target)


def serve(fd: int) -> None:
    """Answer the agent over one end of a socket pair, until it hangs up."""

    async def answer() -> None:
        connection = await wire.over(socket.socket(fileno=fd), "the agent", Prober().handlers())
        await connection.closed

    asyncio.run(answer())
