"""The agent's end of the fork server, and of its templates."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from meshctl import entry, process_log, system
from meshctl.agent import image
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.remote.protocol import Warm
from meshctl.worker import MAX_FORK_REQUEST, fork_protocol
from meshctl.worker.preload import Record

_FORK_SECONDS = 120  # a request may find the server busy with its later imports
IMPORT_SECONDS = 300  # for one of a template's imports
_PADDING_BYTES = 4096  # a page, which is the most that Linux shows of a rewritten command line

log = logging.getLogger(__name__)


class Forker:
    """A process that forks workers. `ready` gives a true value once it does, else a false one."""

    ready: asyncio.Future[Any]

    def __init__(self) -> None:
        self._socket, self._far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._one_request = asyncio.Lock()  # a reply does not say which request it answers
        self._pid = 0
        self._exit: asyncio.Future[int] | None = None
        self._closed = False

    def has_ended(self) -> bool:
        return self._closed or (self._exit.done() if self._exit else self.ready.done())

    def is_ready(self) -> bool:
        return not self.has_ended() and self.ready.done() and bool(self.ready.result())

    async def _receive(self) -> bytes:
        """The next message, which is empty if the server is gone."""
        with process_log.tolerate(log, "hear from the fork server", OSError):
            return await asyncio.get_running_loop().sock_recv(self._socket, fork_protocol.MAX_REPLY)
        return b""

    async def fork(
        self, args: list[str], cwd: str, env: Mapping[str, str], fds: Sequence[int], **more: object
    ) -> int | None:
        """A new worker's pid, or None if it has to start cold. If cancelled, no worker runs."""
        if not self.is_ready():
            log.info("a worker starts cold, as the fork server is not ready")
            return None
        message = json.dumps({"args": args, "cwd": cwd, "env": env, **more}).encode()
        if len(message) > MAX_FORK_REQUEST:
            log.warning("a worker starts cold, as its arguments and variables are too long")
            return None
        async with self._one_request:
            if self._closed:  # by the request before
                return None
            with process_log.tolerate(log, "fork a worker", OSError):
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


class ForkServer(Forker):
    """Starts a fork server, whose output goes to `output_file`. `ready` raises if it cannot."""

    def __init__(self, children: Children, request: Warm, output_file: Path) -> None:
        super().__init__()
        self.request, self.output_file = request, output_file
        self.ready = asyncio.ensure_future(self._start(children))

    async def _start(self, children: Children) -> bytes:
        request, server_end = self.request, self._far_end
        arguments = fork_protocol.ForkServerArgs(
            socket_fd=server_end.fileno(),
            modules=",".join(request.modules),
            later_modules=",".join(request.later),
            padding="_" * _PADDING_BYTES,
        )
        argv = entry.command("meshctl.worker.forkserver", arguments, request.python)
        argv, env = image.as_users(argv, request.cwd, request.env)
        with server_end, OutputPipe(self.output_file) as output:
            self._pid, self._exit = await children.start(
                argv,
                cwd=request.cwd,
                env=env,
                stdout=output.fd,
                stderr=output.fd,
                pass_fds=[server_end.fileno()],
            )
        return await self._receive()


class TemplateHandle(Forker):
    """Has `server` fork a template, with a worker's folder and variables.

    If it does not get ready, `imported` counts the record's imports that were safe.
    """

    def __init__(
        self,
        children: Children,
        server: ForkServer,
        record: Record,
        cwd: str,
        env: Mapping[str, str],
        unknown: list[str],
    ) -> None:
        super().__init__()
        self.imported = 0
        self.reads: list[str] = []
        self.ready = asyncio.ensure_future(self._start(children, server, record, cwd, env, unknown))

    async def _start(
        self,
        children: Children,
        server: ForkServer,
        record: Record,
        cwd: str,
        env: Mapping[str, str],
        unknown: list[str],
    ) -> bool:
        with self._far_end, OutputPipe(server.output_file) as output:
            fds = [output.fd, self._far_end.fileno()]
            pid = await server.fork(record["args"], cwd, env, fds, record=record, unknown=unknown)
        if not pid:
            return False
        self._pid, self._exit = pid, children.exit_of(pid)
        if self._closed:
            system.signal_group(pid, signal.SIGKILL)
        self._exit.add_done_callback(lambda _: self.close())
        reply = b""
        with contextlib.suppress(TimeoutError):
            while (reply := await self._receive_soon()) == fork_protocol.IMPORTED:
                self.imported += 1
        if not reply.startswith(fork_protocol.READY):
            self.close()
            return False
        self.reads = json.loads(reply.removeprefix(fork_protocol.READY))
        return True

    async def _receive_soon(self) -> bytes:
        async with asyncio.timeout(IMPORT_SECONDS):
            return await self._receive()
