"""Running one command for `meshctl exec`."""

import asyncio
import signal
import time
from typing import Any

from meshctl import system, wire
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.remote import protocol

_KEPT_BYTES = 1 << 20  # of each stream
_STUCK = b"it did not start in time; is the disk with its folder or its program stalled?\n"


async def execute(children: Children, request: protocol.Execute) -> protocol.CommandResult:
    """The command is killed at its timeout, or when its caller hangs up."""
    hung_up = wire.Connection.caller().closed
    deadline = time.monotonic() + request.timeout

    async def wait_for(work: asyncio.Future[Any]) -> None:
        left = deadline - time.monotonic()
        await asyncio.wait([work, hung_up], timeout=left, return_when=asyncio.FIRST_COMPLETED)

    with OutputPipe(None, _KEPT_BYTES) as out, OutputPipe(None, _KEPT_BYTES) as err:
        starting = asyncio.ensure_future(
            children.start(
                request.argv, cwd=request.cwd, env=request.env, stdout=out.fd, stderr=err.fd
            )
        )
        await wait_for(starting)
        if starting.cancel():
            return protocol.CommandResult(protocol.TIMED_OUT, b"", _STUCK)
    pid, ended = starting.result()
    await wait_for(ended)
    timed_out = not ended.done()
    if timed_out:
        system.signal_group(pid, signal.SIGKILL)
    await asyncio.gather(out.drain(), err.drain())
    code = protocol.TIMED_OUT if timed_out else system.shell_status(ended.result())
    return protocol.CommandResult(code, out.with_note(), err.with_note())
