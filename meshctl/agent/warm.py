"""The agent's end of the fork server."""

import asyncio
import json
import signal
import socket
from collections.abc import Mapping, Sequence

from meshctl import entry, system
from meshctl.agent.children import Children
from meshctl.remote.protocol import Warm
from meshctl.worker import MAX_FORK_REQUEST

_FORK_SECONDS = 120  # it may be busy with its later imports


class ForkServer:
    def __init__(self, children: Children, request: Warm) -> None:
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._turn = asyncio.Lock()
        lists = ",".join(request.modules), ",".join(request.later)
        with theirs:
            self._pid, self.exit = children.start(
                entry.command("meshctl.worker.forkserver", [str(theirs.fileno()), *lists]),
                cwd=request.cwd,
                env=request.env,
                pass_fds=[theirs.fileno()],
            )
        self.ready = asyncio.ensure_future(self._receive())

    async def _receive(self) -> bytes:
        try:
            return await asyncio.get_running_loop().sock_recv(self._socket, 64)
        except OSError:
            return b""

    async def fork(
        self, args: list[str], cwd: str, env: Mapping[str, str], fds: Sequence[int]
    ) -> int | None:
        """A new worker's pid, or None if it has to start cold."""
        message = json.dumps({"args": args, "cwd": cwd, "env": env}).encode()
        if not (self.ready.done() and self.ready.result()) or len(message) > MAX_FORK_REQUEST:
            return None
        async with self._turn:
            try:
                socket.send_fds(self._socket, [message], fds)
                return int(await asyncio.wait_for(self._receive(), _FORK_SECONDS))
            except (OSError, ValueError):
                self.close()
                return None

    def close(self) -> None:
        if not self.exit.done():
            system.signal_group(self._pid, signal.SIGKILL)
        self.ready.add_done_callback(lambda _: self._socket.close())
