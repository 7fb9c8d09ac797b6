"""The agent's end of the fork server."""

import asyncio
import json
import logging
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshctl import entry, process_log, system
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.remote.protocol import Warm
from meshctl.worker import MAX_FORK_REQUEST, fork_protocol

_FORK_SECONDS = 120  # a request may find the server busy with its later imports

log = logging.getLogger(__name__)


class ForkServer:
    """Starts a fork server, whose output goes to `output_file`.

    `ready` gives a true value once it has preloaded its modules, and a false one if it dies first.
    """

    def __init__(self, children: Children, request: Warm, output_file: Path) -> None:
        self._socket, server_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._one_request = asyncio.Lock()  # a reply does not say which request it answers
        arguments = fork_protocol.ForkServerArgs(
            socket_fd=server_end.fileno(),
            modules=",".join(request.modules),
            later_modules=",".join(request.later),
        )
        output = OutputPipe(output_file)
        try:
            self._pid, self.exit = children.start(
                entry.command("meshctl.worker.forkserver", arguments),
                cwd=request.cwd,
                env=request.env,
                stdout=output.fd,
                stderr=output.fd,
                pass_fds=[server_end.fileno()],
            )
        except BaseException:
            self._socket.close()
            raise
        finally:
            server_end.close()
            output.begin()
        self.ready = asyncio.ensure_future(self._receive())

    async def _receive(self) -> bytes:
        """The next message, which is empty if the server is gone."""
        with process_log.tolerate(log, "hear from the fork server", OSError):
            return await asyncio.get_running_loop().sock_recv(self._socket, fork_protocol.MAX_REPLY)
        return b""

    async def fork(
        self, args: list[str], cwd: str, env: Mapping[str, str], fds: Sequence[int]
    ) -> int | None:
        """A new worker's pid, or None if it has to start cold."""
        if not (self.ready.done() and self.ready.result()):
            log.info("a worker starts cold, as the fork server is not ready")
            return None
        message = json.dumps({"args": args, "cwd": cwd, "env": env}).encode()
        if len(message) > MAX_FORK_REQUEST:
            log.warning("a worker starts cold, as its arguments and variables are too long")
            return None
        async with self._one_request:
            with process_log.tolerate(log, "fork a worker, so it starts cold", OSError):
                socket.send_fds(self._socket, [message], fds)
                reply = await asyncio.wait_for(self._receive(), _FORK_SECONDS)
                if not reply.isdigit():
                    raise ConnectionError("the fork server has ended")
                return int(reply)
            self.close()
            return None

    def close(self) -> None:
        if not self.exit.done():
            system.signal_group(self._pid, signal.SIGKILL)
        self.ready.add_done_callback(lambda _: self._socket.close())
