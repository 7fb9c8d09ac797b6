"""Finding the host on which a dead process can start again."""

import asyncio
import time

from meshctl import future, text
from meshctl.errors import AllocationError
from meshctl.remote.host import RemoteHost
from meshctl.store.journal import JournalReader
from meshctl.store.runfolder import RunFolder
from meshctl.store.state import State

_POLL_SECONDS = 0.2
_PROBE_SECONDS = 2
_WAIT_SECONDS = 900  # for the supervisor to give a host up, and to check its spare


class Spares:
    """The supervisor swaps hosts, and its journal says which for which."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._journal = folder, JournalReader(folder.journal)
        self._state: State | None = None
        self._reading: asyncio.Task[State] | None = None
        self._hosts: dict[tuple[str, int], RemoteHost] = {}

    async def successor(self, host: RemoteHost) -> RemoteHost:
        """The host itself if it is well, or else the checked spare that has its place."""
        self._hosts.setdefault((host.name, host.address.port), host)
        deadline = time.monotonic() + _WAIT_SECONDS
        while time.monotonic() < deadline:
            state = await self._catch_up()
            found = self._in_place_of(host, state) if state else host
            if found and await found.answers(_PROBE_SECONDS):
                return found
            await asyncio.sleep(_POLL_SECONDS)
        waited = text.duration(_WAIT_SECONDS)
        raise AllocationError(f"{host.name} does not answer, and was not replaced in {waited}")

    async def given_up(self) -> set[str]:
        """The hosts that are excluded, though they may still run processes."""
        state = await self._catch_up()
        hosts = state.hosts.values() if state else ()
        return {host.name for host in hosts if host.health == "excluded"}

    def _in_place_of(self, host: RemoteHost, state: State) -> RemoteHost | None:
        if state.ending or state.ended:
            raise AllocationError("the job has ended")
        record = state.hosts.get(state.successor(host.name))
        if record and record.health == "good" and record.agent:
            found = RemoteHost.of(record, self._folder, host.timeout)
            return self._hosts.setdefault((found.name, found.address.port), found)
        if not state.may_mend:
            raise AllocationError(f"there is no spare to replace {host.name}; ask for more spares")
        return None

    async def _catch_up(self) -> State | None:
        """None while the shared disk stalls, which need not keep a process from its own host."""
        if not self._reading or self._reading.done():
            self._reading = asyncio.create_task(self._read())
        reading = self._reading
        await asyncio.wait([reading], timeout=_PROBE_SECONDS)
        return reading.result() if reading.done() and not reading.exception() else None

    async def _read(self) -> State:
        self._state = self._state or State(await future.in_thread(self._folder.plan))
        for event in await future.in_thread(self._journal.read):
            self._state.apply(event)
        return self._state
