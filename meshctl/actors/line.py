"""The connection to one actor process, and the watch on its life. For the background loop only.

A busy process reads nothing, so its socket says nothing of whether it lives. Its agent does.
"""

import asyncio
import functools
import time
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from meshctl import system, wire
from meshctl.actors import messages
from meshctl.errors import MeshError, SupervisionError
from meshctl.remote import protocol
from meshctl.remote.host import Proc

_DIAL_SECONDS, _DIALS = 120, 5  # a process that holds the GIL shakes no hands
_AGENT_DIALS = 3
_PAUSE_SECONDS = 0.2
_EXPLANATION_SECONDS = 3  # for the agent's word, once the connection has gone
_LAST_REPLIES_SECONDS = 0.5  # for what the process sent before its end
# Silence is counted in ticks, not timed, so that a pause of this process is not blamed on the host.
_TICKS_PER_TIMEOUT = 5
_LAST_WORDS_CHARACTERS = 1000


class Call(NamedTuple):
    request: wire.Request[Any]
    answer: Callable[[Any], None]  # is given the reply or a MeshError, once
    encoded: bytes = b""


class End(NamedTuple):
    what: Literal["process", "host", "connection"]  # only the first is certain to last
    words: str


class Line:
    def __init__(self, proc: Proc, on_end: Callable[["Line"], None]) -> None:
        self.proc, self._on_end = proc, on_end
        self.end: End | None = None
        self._connection: wire.Connection | None = None
        self._unanswered = 0
        self._orphans: list[Callable[[Any], None]] = []  # answers held until the end is known
        self._is_decided = asyncio.Event()  # it has opened, or ended
        self._keeping = asyncio.ensure_future(self._keep())

    @property
    def is_open(self) -> bool:
        return bool(self._connection and not self._connection.closed.done() and not self.end)

    @property
    def is_broken(self) -> bool:
        """It has ended, or is about to."""
        return bool(self.end or (self._connection and self._connection.closed.done()))

    async def settle(self) -> None:
        """Until it is open, or has ended."""
        await self._is_decided.wait()
        if not self.is_open and not self.end:
            await asyncio.wait([self._keeping])

    def send(self, call: Call) -> None:
        """Only once it has settled."""
        if self.end:
            call.answer(SupervisionError(self.end.words))
            return
        assert self._connection
        try:
            reply = self._connection.send(call.request, call.encoded)
        except MeshError as error:
            self._tell(call.answer, error)
        else:
            self._unanswered += 1
            reply.add_done_callback(functools.partial(self._answered, call.answer))

    def cut(self, why: str) -> None:
        """For a process that we are about to end."""
        self._keeping.cancel()
        self._finish(End("process", f"{self._who} {why}"))

    def _answered(self, answer: Callable[[Any], None], reply: asyncio.Future[Any]) -> None:
        self._unanswered -= 1
        self._tell(answer, reply.exception() or reply.result())

    def _tell(self, answer: Callable[[Any], None], outcome: object) -> None:
        if not isinstance(outcome, wire.UnreachableError):
            answer(outcome)
        elif self.end:
            answer(SupervisionError(self.end.words))
        else:
            self._orphans.append(answer)

    @property
    def _who(self) -> str:
        return f"process {self.proc.pid} on {self.proc.host.name}"

    async def _keep(self) -> None:
        talking, watching = asyncio.create_task(self._talk()), asyncio.create_task(self._watch())
        try:
            await asyncio.wait([talking, watching], return_when=asyncio.FIRST_COMPLETED)
            if not watching.done():
                await asyncio.wait([watching], timeout=_EXPLANATION_SECONDS)
            elif self.is_open and watching.result().what == "process":
                await asyncio.wait([talking], timeout=_LAST_REPLIES_SECONDS)
            if watching.done():
                self._finish(watching.result())
            else:
                self._finish(End("connection", f"{self._who} is out of reach: {talking.result()}"))
        finally:
            talking.cancel()
            watching.cancel()

    def _finish(self, end: End) -> None:
        if self.end:
            return
        self.end = end
        self._is_decided.set()
        if self._connection:
            self._connection.close()
        self._on_end(self)
        orphans, self._orphans = self._orphans, []
        for answer in orphans:
            answer(SupervisionError(end.words))

    async def _talk(self) -> str:
        """Until there is no connection any more. Returns why."""
        host = self.proc.host
        address = wire.Address(host.address.ip, self.proc.port)
        why = ""
        for _ in range(_DIALS):
            connection = None
            try:
                connection = await wire.connect(address, host.folder.key, "it", _DIAL_SECONDS)
                await connection.send(messages.Greet(self.proc.pid))
                self._connection = connection
                self._is_decided.set()
                return await asyncio.shield(connection.closed)
            except MeshError as error:
                why = str(error)
                if not _is_transient(error):
                    break
            finally:
                if connection:
                    connection.close()
            await asyncio.sleep(_PAUSE_SECONDS)
        return why

    async def _watch(self) -> End:
        try:
            state = await self._await_exit(await self._reach_agent())
        except wire.SilenceError:
            return End("host", f"{self._who} is gone: its host has stopped answering")
        except wire.UnreachableError as error:
            return End("host", f"{self._who} is gone: {error}")
        except MeshError as error:
            return End("process", f"{self._who} is gone: {error}")
        how, last_words = system.describe_exit(state.exit_code or 0), state.tail.strip()
        return End("process", f"{self._who} {how}\n{last_words[-_LAST_WORDS_CHARACTERS:]}".strip())

    async def _reach_agent(self) -> wire.Connection:
        host = self.proc.host
        for _ in range(_AGENT_DIALS - 1):
            due = time.monotonic() + host.timeout
            try:
                return await host.connection()
            except wire.UnreachableError as error:
                we_were_busy = time.monotonic() > due + _PAUSE_SECONDS
                is_silent = isinstance(error, wire.SilenceError) and not we_were_busy
                if is_silent or not _is_transient(error):
                    raise
        return await host.connection()

    async def _await_exit(self, agent: wire.Connection) -> protocol.ProcState:
        """While a call waits, also ping the agent. Raises SilenceError if that goes unanswered."""
        ending = agent.send(protocol.Wait(self.proc.key))
        tick = self.proc.host.timeout / _TICKS_PER_TIMEOUT
        ping: asyncio.Future[Any] | None = None
        missed = 0
        try:
            while True:
                await asyncio.wait([ending], timeout=tick)
                if ending.done():
                    return ending.result()
                if ping and not ping.done():
                    missed += 1
                    if missed == _TICKS_PER_TIMEOUT:
                        raise wire.SilenceError
                elif self._unanswered or not self.is_open:
                    ping, missed = agent.send(protocol.Hello()), 0
        finally:
            ending.cancel()
            if ping:
                ping.cancel()


def _is_transient(error: MeshError) -> bool:
    return isinstance(error, wire.UnreachableError) and not isinstance(error, wire.RefusedError)


def ask(send: Callable[[Call], None], request: wire.Request[wire.Reply]) -> asyncio.Future[Any]:
    reply = asyncio.get_running_loop().create_future()

    def answer(outcome: object) -> None:
        if reply.done():
            return
        if isinstance(outcome, MeshError):
            reply.set_exception(outcome)
        else:
            reply.set_result(outcome)

    send(Call(request, answer))
    return reply
