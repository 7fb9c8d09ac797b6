"""A vault's life: it answers its agent, its host's workers and the other vaults."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import struct
import threading

import msgspec

from meshctl import process_log, system, wire
from meshctl.checkpoints.folder import WRITE_SECONDS
from meshctl.checkpoints.line import VaultLine
from meshctl.errors import MeshError
from meshctl.process_log import tolerate
from meshctl.remote import protocol, vaults
from meshctl.vault.circle import Circle, VaultSetting
from meshctl.vault.copies import Copies
from meshctl.vault.desk import Ask, Desk, Rooms
from meshctl.vault.disk import AsUsers, Scribe, Writer
from meshctl.vault.shelves import Shelves

log = logging.getLogger(__name__)


class Vault:
    def __init__(
        self, setting: VaultSetting, port: int, as_users: AsUsers, tasks: asyncio.TaskGroup
    ) -> None:
        shelves, circle = Shelves(setting.host), Circle(setting)
        copies = Copies(shelves, circle)
        writer = Writer(circle, copies, Scribe(as_users))
        self._rooms = Rooms(port, shelves, circle, copies, writer, set(), {}, {}, tasks)

    def handlers(self) -> wire.Handlers:
        rooms = self._rooms
        return {
            vaults.TakeStock: lambda _: self._stock(),
            vaults.KeepCopy: rooms.copies.keep,
            vaults.Lend: rooms.copies.lend,
            vaults.Supersede: lambda r: rooms.shelves.supersede(r.version),
            vaults.WriteVersion: lambda r: rooms.writer.write(r.version),
            vaults.WriteParts: rooms.writer.write_parts,
            vaults.Publish: rooms.writer.publish,
            vaults.Flush: lambda r: rooms.writer.flush(r.sessions),
            protocol.Evacuate: lambda _: self._evacuate(),
        }

    def _stock(self) -> vaults.Stock:
        slots = list(self._rooms.shelves)
        return vaults.Stock(
            [slot.part for slot in slots if slot.part and not slot.is_copy],
            [slot.part for slot in slots if slot.part and slot.is_copy],
            [desk.whose.session for desk in self._rooms.desks],
        )

    async def _evacuate(self) -> None:
        """All hosts of a replica ask one leader, and so stay until it has their parts."""
        rooms = self._rooms
        for session, leader in set(rooms.leaders.values()):
            try:
                await rooms.circle.call(leader, vaults.Flush([session]), WRITE_SECONDS)
            except MeshError as error:
                log.warning("writing the newest checkpoint without its leader: %s", error)
                await rooms.writer.flush([session])

    def admit(self, door: socket.socket) -> None:
        """Accept only our own user, since any local one can connect to an abstract socket."""
        with tolerate(log, "admit a worker", OSError):
            worker, _ = door.accept()
            credentials = struct.Struct("3i")
            _, uid, _ = credentials.unpack(
                worker.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
            )
            if uid != os.geteuid():
                worker.close()
                return
            arguments = VaultLine(worker), asyncio.get_running_loop()
            threading.Thread(target=self._attend, args=arguments, daemon=True).start()

    def _attend(self, worker: VaultLine, loop: asyncio.AbstractEventLoop) -> None:
        desk = Desk(self._rooms)
        try:
            with contextlib.closing(worker), contextlib.suppress(OSError):
                while True:
                    ask = msgspec.convert(worker.receive()[0], Ask)
                    answering = asyncio.run_coroutine_threadsafe(desk.answer(ask), loop)
                    try:
                        answer, fds = answering.result()
                    except MeshError as error:
                        worker.send({"error": str(error)})
                        continue
                    with contextlib.ExitStack() as given:
                        for fd in fds:
                            given.callback(os.close, fd)
                        worker.send({"answer": msgspec.to_builtins(answer)}, fds)
        finally:
            loop.call_soon_threadsafe(desk.leave)


def serve(
    setting: VaultSetting, door: socket.socket, listener: socket.socket, as_users: AsUsers
) -> None:
    """Until it is killed. Workers come by `door`, and all others by `listener`."""

    async def run() -> None:
        async with asyncio.TaskGroup() as tasks:
            vault = Vault(setting, listener.getsockname()[1], as_users, tasks)
            asyncio.get_running_loop().add_reader(door, vault.admit, door)
            await (await wire.serve(listener, setting.key, vault.handlers()))

    system.die_with_parent()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the scheduler's, after which files are written
    process_log.start()
    log.info("the vault starts on %s as process %d", setting.host, os.getpid())
    try:
        asyncio.run(run())
    finally:
        process_log.flush()
