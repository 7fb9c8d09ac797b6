"""Running one command for `meshctl exec`."""

import asyncio
import signal
from typing import Any

from meshctl import system, wire
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.remote import protocol

_KEPT_BYTES = 1 << 20  # of each stream
_TIMED_OUT = 124  # as timeout(1) reports it


async def execute(children: Children, request: protocol.Execute) -> protocol.CommandResult:
    """The command is killed at its timeout, or when its caller hangs up."""
    with OutputPipe(None, _KEPT_BYTES) as out, OutputPipe(None, _KEPT_BYTES) as err:
        pid, ended = children.start(
            request.argv, cwd=request.cwd, env=request.env, stdout=out.fd, stderr=err.fd
        )
    waits: list[asyncio.Future[Any]] = [ended, wire.Connection.caller().closed]
    await asyncio.wait(waits, timeout=request.timeout, return_when=asyncio.FIRST_COMPLETED)
    timed_out = not ended.done()
    if timed_out:
        system.signal_group(pid, signal.SIGKILL)
    await asyncio.gather(out.drain(), err.drain())
    code = _TIMED_OUT if timed_out else system.shell_status(ended.result())
    return protocol.CommandResult(code, out.with_note(), err.with_note())
