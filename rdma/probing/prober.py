"""The child process that makes a host's verbs and NVML calls, where they can block no agent."""

import asyncio
import logging
import os
import socket
from collections.abc import Callable
from typing import TypeVar

from msgspec import Struct

from meshctl import process_log, system, variables, wire
from meshctl.rdma import verbs
from meshctl.rdma.host import inventory, survey
from meshctl.rdma.host.survey import Survey
from meshctl.rdma.probing.probe import Measurement, ProbeEnd, ProbeError, Target
from meshctl.rdma.verbs import causes
from meshctl.rdma.verbs.channel import LocalPort
from meshctl.wire import Request

log = logging.getLogger(__name__)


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
    local: LocalPort
    datagrams: bool


class ConnectEnd(Request[Step], frozen=True):
    key: str
    peer: Target
    passive: bool


class RunProbe(Request[Step], frozen=True):
    key: str
    brief: bool = False


class CloseEnd(Request[dict[str, int]], frozen=True):
    key: str


REQUESTS = (TakeSurvey, OpenEnd, ConnectEnd, RunProbe, CloseEnd)
_StepRequest = TypeVar("_StepRequest", bound=OpenEnd | ConnectEnd | RunProbe)


def take_survey(request: TakeSurvey) -> Survey:
    found = survey.this_host(request.devices, request.env, rdma=request.rdma)
    log.info(
        "surveyed this host: ports %d, selected %s, GPUs %d, verbs binding %s, findings %s",
        len(found.ports),
        [port.name for port in found.selected],
        len(found.gpus),
        found.binding,
        [finding.code for finding in found.findings],
    )
    return found


def _as_step(action: Callable[[_StepRequest], Step]) -> Callable[[_StepRequest], Step]:
    """A handler that logs how `action` went, and answers a fabric failure with a failed Step."""

    def handle(request: _StepRequest) -> Step:
        log.debug("starting %s", request)
        try:
            step = action(request)
        except verbs.VerbsError as error:
            cause = causes.classify(error)
            step = Step(cause.code, str(error), cause.own_fault)
        except (ProbeError, causes.CompletionError) as error:
            step = Step(error.code, str(error))
        if step.code:
            log.warning("%s failed: %s (%s)", request, step.detail, step.code)
        else:
            log.debug("%s of %s gave %s", type(request).__name__, request.key, step)
        return step

    return handle


class Prober:
    def __init__(self) -> None:
        self._devices: dict[str, verbs.Device] = {}
        self._ends: dict[str, ProbeEnd] = {}
        self._allowed_cpus = os.sched_getaffinity(0)

    def handlers(self) -> wire.Handlers:
        return {
            TakeSurvey: take_survey,
            OpenEnd: _as_step(self._open),
            ConnectEnd: _as_step(self._connect),
            RunProbe: _as_step(self._run),
            CloseEnd: self._close,
        }

    def move_next_to(self, device: str) -> None:
        """Run on the adapter's NUMA node, so that memory first touched from now on lies there."""
        node = inventory.numa_node(device)
        with process_log.tolerate(log, f"move to the NUMA node of {device}", OSError):
            os.sched_setaffinity(0, self._allowed_cpus)  # the last adapter may have had another
            if node is not None:
                system.bind_to_node(0, node)

    def _open(self, request: OpenEnd) -> Step:
        binding = verbs.binding()
        if binding is None:
            return Step("no-verbs", "libibverbs is missing or lists no device", own_fault=True)
        name = request.local.device
        self.move_next_to(name)
        if name not in self._devices:
            self._devices[name] = binding.open(name)
        datagrams = request.datagrams or os.environ.get(variables.PROBE) == "ud"
        end = ProbeEnd(self._devices[name], request.local, datagrams=datagrams)
        self._ends[request.key] = end
        return Step(target=end.target)

    def _connect(self, request: ConnectEnd) -> Step:
        self._ends[request.key].connect(request.peer, passive=request.passive)
        return Step()

    def _run(self, request: RunProbe) -> Step:
        return Step(measurement=self._ends[request.key].run(brief=request.brief))

    def _close(self, request: CloseEnd) -> dict[str, int]:
        end = self._ends.pop(request.key, None)
        grown = end.close() if end else {}
        log.debug("closed %s; error counters that grew: %s", request.key, grown)
        return grown


def serve(fd: int) -> None:
    """Answer the agent over one end of a socket pair, until it hangs up."""
    process_log.start()

    async def answer() -> None:
        connection = await wire.over(socket.socket(fileno=fd), "the agent", Prober().handlers())
        await connection.closed

    try:
        asyncio.run(answer())
    finally:
        process_log.flush()  # a fork ends with os._exit
