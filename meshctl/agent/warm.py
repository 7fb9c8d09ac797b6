"""The agent's end of the fork server."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshctl import entry, process_log, system
from meshctl.agent import image
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.remote.protocol import Warm
from meshctl.worker import MAX_FORK_REQUEST, fork_protocol

_FORK_SECONDS = 120  # a request may find the server busy with its later imports
_PADDING_BYTES = 4096  # a page, which is the most that Linux shows of a rewritten command line

log = logging.getLogger(__name__)


class ForkServer:
    """Starts a fork server, whose output goes to `output_file`.

    `ready` gives a true value once it has preloaded its modules, and a false one if it dies first.
    It raises if the server cannot be started.
    """

    def __init__(self, children: Children, request: Warm, output_file: Path) -> None:
        self._socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._one_request = asyncio.Lock()  # a reply does not say which request it answers
        self._pid = 0
        self._exit: asyncio.Future[int] | None = None
        self._closed = False
        self.ready = asyncio.ensure_future(self._start(children, request, output_file, server_end))

    def has_ended(self) -> bool:
        return self._closed or (self._exit.done() if self._exit else self.ready.done())

    async def _start(
        self, children: Children, request: Warm, output_file: Path, server_end: socket.socket
    ) -> bytes:
        arguments = fork_protocol.ForkServerArgs(
            socket_fd=server_end.fileno(),
            modules=",".join(request.modules),
            later_modules=",".join(request.later),
            padding="_" * _PADDING_BYTES,
        )
        argv = entry.command("meshctl.worker.forkserver", arguments, request.python)
        argv, env = image.as_users(argv, request.cwd, request.env)
        with server_end, OutputPipe(output_file) as output:
            self._pid, self._exit = await children.start(
                argv,
                cwd=request.cwd,
                env=env,
                stdout=output.fd,
                stderr=output.fd,
                pass_fds=[server_end.fileno()],
            )
        return await self._receive()

    async def _receive(self) -> bytes:
        """The next message, which is empty if the server is gone."""
        with process_log.tolerate(log, "hear from the fork server", OSError):
            return await asyncio.get_running_loop().sock_recv(self._socket, fork_protocol.MAX_REPLY)
        return b""

    async def fork(
        self, args: list[str], cwd: str, env: Mapping[str, str], fds: Sequence[int]
    ) -> int | None:
        """A new worker's pid, or None if it has to start cold. If cancelled, no worker runs."""
        if self.has_ended() or not (self.ready.done() and self.ready.result()):
            log.info("a worker starts cold, as the fork server is not ready")
            return None
        message = json.dumps({"args": args, "cwd": cwd, "env": env}).encode()
        if len(message) > MAX_FORK_REQUEST:
            log.warning("a worker starts cold, as its arguments and variables are too long")
            return None
        async with self._one_request:
            with process_log.tolerate(log, "fork a worker, so it starts cold", OSError):
                socket.send_fds(self._socket, [message], fds)
                try:
                    async with asyncio.timeout(_FORK_SECONDS):
                        reply = await self._receive()
                except asyncio.CancelledError:
                    self.close()  # a request cannot be taken back
                    raise
                if not reply.isdigit():
                    raise ConnectionError("the fork server has ended")
                return int(reply)
            self.close()
            return None

    def close(self) -> None:
        if self._closed:
            return
        self._closed = True
        if self._exit and not self._exit.done():
            system.signal_group(self._pid, signal.SIGKILL)
        # A worker that has been forked ends when it cannot send its pid. One may just have sent it.
        self._socket.shutdown(socket.SHUT_RDWR)
        with contextlib.suppress(OSError):
            if (late := self._socket.recv(fork_protocol.MAX_REPLY)).isdigit():
                os.kill(int(late), signal.SIGKILL)
        self.ready.add_done_callback(lambda _: self._socket.close())
