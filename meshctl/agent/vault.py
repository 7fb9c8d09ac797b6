"""Starting this host's vault when it is first asked for, and seeing it off."""

import asyncio
import logging
import secrets
import signal
import socket

from meshctl import system, wire, worker
from meshctl.agent import image
from meshctl.agent.children import Children
from meshctl.agent.output import OutputPipe
from meshctl.config.spec import Plan
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol
from meshctl.store.runfolder import RunFolder

log = logging.getLogger(__name__)

_REST_SECONDS = 1  # after a vault has ended, before a worker's knock starts another


class VaultKeeper:
    def __init__(self, children: Children, folder: RunFolder, plan: Plan, host: str) -> None:
        self._children, self._folder, self._plan, self._host = children, folder, plan, host
        self.name = f"meshctl-vault-{secrets.token_hex(8)}"
        self._door = socket.socket(socket.AF_UNIX)
        self._door.bind(f"\0{self.name}")
        self._door.listen()
        self._agent_port = self._pid = 0
        self._port: int | None = None

    def open(self, agent_port: int) -> None:
        self._agent_port = agent_port
        self._await_a_knock()

    def find(self, request: protocol.FindVault) -> int | None:
        if request.start and not self._port:
            self._start()
        return self._port

    def _await_a_knock(self) -> None:
        if not self._port:
            asyncio.get_running_loop().add_reader(self._door, self._start)

    def _start(self) -> None:
        loop, folder, host = asyncio.get_running_loop(), self._folder, self._host
        loop.remove_reader(self._door)
        loop.call_later(_REST_SECONDS, self._await_a_knock)  # in case this start fails
        listener = wire.listening_socket(loopback=self._plan.on_one_machine)
        with listener, OutputPipe(folder.log("vault", host)) as output:

            def serve() -> None:
                worker.set_up_fork(output.fd, "/", {})
                system.ignore_user_signals()
                from meshctl.vault import circle, server

                timeout = self._plan.config.recovery.host_timeout
                setting = circle.VaultSetting(host, self._agent_port, folder.key, timeout)
                server.serve(setting, self._door, listener, image.as_users)

            keep = [output.fd, listener.fileno(), self._door.fileno()]
            self._pid, ended = self._children.fork("meshctl-vault", serve, keep)
            self._port = listener.getsockname()[1]
        ended.add_done_callback(self._ended)

    def _ended(self, ended: asyncio.Future[int]) -> None:
        log.warning("the vault %s", system.describe_exit(ended.result()))
        self._port = None
        asyncio.get_running_loop().call_later(_REST_SECONDS, self._await_a_knock)

    async def close(self, seconds: float) -> None:
        """Give the vault that long to write its unwritten checkpoints, and then kill it."""
        if self._port and seconds > 0:
            with tolerate(log, "have the checkpoints written", MeshError):
                address = wire.Address("127.0.0.1", self._port)
                vault = await wire.connect(address, self._folder.key, "the vault", seconds)
                await vault.call(protocol.Evacuate(), seconds)
        if self._port:
            system.signal_group(self._pid, signal.SIGKILL)
