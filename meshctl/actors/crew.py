"""The processes of one `spawn_procs`, as their owner starts, mends and stops them.

Its coroutines and callbacks are for the background loop.
"""

import asyncio
import contextlib
import logging
import os
import secrets
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from meshctl import future
from meshctl.actors import messages, places, remote_output
from meshctl.actors.history import History, TorchGroup
from meshctl.actors.line import Line, ask
from meshctl.actors.shape import Point
from meshctl.actors.slot import Slot
from meshctl.actors.spares import Spares
from meshctl.errors import AllocationError, MeshError, SupervisionError
from meshctl.future import together
from meshctl.process_log import tolerate
from meshctl.remote.host import Proc, RemoteHost, start_procs, stop_procs
from meshctl.remote.protocol import ProcSpec

log = logging.getLogger(__name__)

STOP_SECONDS = 5
_ROLL_CALL_SECONDS = 1
_RECORD_SECONDS = 10
_ATTEMPTS = 3  # of one mending, as a host can die while it is under way
_ACTOR_MODULE = "meshctl.actors.server"
# Imports this copy of meshctl, even where the agent's PYTHONPATH leads to an earlier release's.
_COLD_START = (
    f"import sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); import meshctl; "
    f"del sys.path[0]; from {_ACTOR_MODULE} import main; main()"
)

_crews: dict[str, "Crew"] = {}
_spares: dict[Path, Spares] = {}
os.register_at_fork(after_in_child=_crews.clear)
os.register_at_fork(after_in_child=_spares.clear)


def of(slot: Slot) -> "Crew | None":
    """None in a process that was only sent the mesh, and once all of it has been stopped."""
    return _crews.get(slot.mesh)


async def disband(run_dir: Path) -> None:
    """The run is about to end, so the deaths to come are not to be mended."""
    for crew in [crew for crew in _crews.values() if crew.folder.path == run_dir]:
        crew.dismiss(crew.slots)
    _spares.pop(run_dir, None)


async def stop(procs: Sequence[Proc], grace: float) -> None:
    await stop_procs(procs, grace)
    await _print_last_output(procs)


async def _print_last_output(procs: Sequence[Proc]) -> None:
    for proc in procs:
        await asyncio.to_thread(remote_output.finish, proc.host.folder.path, proc.key)


class Crew:
    def __init__(
        self, name: str, sizes: Mapping[str, int], env: Mapping[str, str], max_restarts: int
    ) -> None:
        self._name, self._sizes, self._max_restarts = name, sizes, max_restarts
        self._id, self._cwd = secrets.token_hex(4), str(Path.cwd())
        self._env = {key: str(value) for key, value in env.items()}
        self._starts: Counter[Slot] = Counter()  # each slot's, not counting its first
        self._restarts: Counter[Slot] = Counter()  # those that count against max_restarts
        self._stopped: set[Slot] = set()
        self._recording = asyncio.Lock()
        self.spoiled: set[Slot] = set()  # by a spawn that failed

    async def start(self, hosts: Sequence[RemoteHost], count: int) -> list[Slot]:
        self.folder = hosts[0].folder
        procs = await start_procs(hosts, [count] * len(hosts), lambda rank: self._spec(str(rank)))
        mends = bool(self._max_restarts)
        self.slots = [Slot(self._id, rank, proc, mends) for rank, proc in enumerate(procs)]
        self.history = History(self.slots)
        for slot in self.slots:
            slot.on_death = self._mend_unasked
            self._print_output(slot, slot.proc)
        _crews[self._id] = self
        return self.slots

    @property
    def _spares(self) -> Spares:
        return _spares.setdefault(self.folder.path, Spares(self.folder))

    def _spec(self, which: str) -> ProcSpec:
        key = f"{self._id}.{which}."
        return ProcSpec(
            key,
            [sys.executable, "-Pc", _COLD_START],
            self.folder.actor_log(key).name,
            self._cwd,
            {"PYTHONUNBUFFERED": "1", **self._env},
            listener=key,
            # Some variables act only when Python starts, so a fork would not heed them.
            fork_module=None if self._env else _ACTOR_MODULE,
            tied=True,
        )

    def _label(self, slot: Slot) -> str:
        point = Point(slot.rank, self._sizes)
        return " ".join([self._name, *(f"{dimension}={at}" for dimension, at in point.items())])

    def _print_output(self, slot: Slot, proc: Proc) -> None:
        output = self.folder.actor_log(proc.key)
        remote_output.watch(self.folder.path, proc.key, output, self._label(slot))

    def dismiss(self, slots: Sequence[Slot]) -> list[asyncio.Task[None]]:
        """Mend them no more. Returns the mendings that this has called off."""
        self._stopped.update(slots)
        if len(self._stopped) == len(self.slots):
            _crews.pop(self._id, None)
            self.history = History(self.slots)  # or a handle would keep all arguments alive
        return [task for task in {slot.mending for slot in slots} if task and task.cancel()]

    # Deciding what to mend

    async def mend(self, slots: Sequence[Slot]) -> list[int]:
        """Returns the ranks that were started again."""
        before = {slot: slot.proc for slot in self.slots}
        under_way = {slot.mending for slot in slots if slot.mending}
        wanted = [slot for slot in slots if not slot.mending and slot not in self._stopped]
        are_alive = await together(_is_alive(slot) for slot in wanted)
        dead = {slot for slot, lives in zip(wanted, are_alive, strict=True) if not lives}
        given_up = await self._spares.given_up()
        due = [s for s in wanted if s.proc.host.name in given_up or (s in dead and s.is_down)]
        await _finish(under_way | set(map(self._begin, due)))
        return [slot.rank for slot in self.slots if slot.proc is not before[slot]]

    async def refresh(self, slots: Sequence[Slot]) -> None:
        """Undo what failed constructors did to processes that hold no actor.

        They may have killed one, or left a torch group half formed.
        """
        history, spoiled = self.history, self.spoiled.intersection(slots) - self._stopped
        harmed = [slot for slot in spoiled if slot.is_down or history.has(slot, TorchGroup)]
        concerned = list({each for slot in harmed for each in history.bound_to(slot)})
        in_use = dict(zip(concerned, await together(map(self._is_in_use, concerned)), strict=True))
        mendings = {
            self._begin(slot) for slot in harmed if not any(map(in_use.get, history.bound_to(slot)))
        }
        self.spoiled.difference_update(slots)
        await _finish(mendings)

    async def _is_in_use(self, slot: Slot) -> bool:
        """Whether it holds an actor: ours, or one that another process has spawned on it."""
        if self.history.has(slot, messages.CreateActor):
            return True
        try:
            return await asyncio.wait_for(slot.ask(messages.CountActors()), STOP_SECONDS) > 0
        except TimeoutError:  # one that is busy is left alone
            return True
        except SupervisionError:
            return False

    def _mend_unasked(self, slot: Slot) -> None:
        bound = self.history.bound_to(slot)
        is_set_up = self.history.has(slot, messages.Bootstrap)
        if slot.mending or not self._max_restarts or not is_set_up or self._stopped & set(bound):
            return
        assert slot.line
        assert slot.line.end
        if self._restarts[slot] >= self._max_restarts:
            slot.not_mended = slot.not_mended or f"It has used its {self._max_restarts} restarts."
            return
        self._restarts.update(bound)
        count = f"{self._restarts[slot]} of {self._max_restarts}"
        cause = slot.line.end.words.partition("\n")[0]
        remote_output.say(self._label(slot), f"{cause}; starting it again ({count})")

        def try_again(mending: asyncio.Task[None]) -> None:
            error = None if mending.cancelled() else mending.exception()
            if error:
                remote_output.say(self._label(slot), slot.not_mended.partition("\n")[0])
            if error and not isinstance(error, AllocationError):
                self._mend_unasked(slot)

        self._begin(slot).add_done_callback(try_again)

    # Mending

    def _begin(self, slot: Slot) -> asyncio.Task[None]:
        """From now until it is done, calls to all that it concerns are held."""
        if slot.mending:
            return slot.mending
        bound = self.history.bound_to(slot)
        mending = asyncio.create_task(self._replace(bound))

        def release(_: object) -> None:
            error = None if mending.cancelled() else mending.exception()
            for each in bound:
                each.mending = None
                each.not_mended = f"It could not be started again: {error}" if error else ""
            for each in bound:
                if not error and each.line and each.line.end:  # it has died already
                    self._mend_unasked(each)

        mending.add_done_callback(release)
        for each in bound:
            each.mending = mending
        return mending

    async def _replace(self, slots: Sequence[Slot]) -> None:
        if self._stopped.intersection(slots):
            raise SupervisionError("some of its torch group have been stopped")
        spares, olds = self._spares, list({slot.proc.host for slot in slots})
        for attempts_left in reversed(range(_ATTEMPTS)):
            hosts = dict(zip(olds, await together(map(spares.successor, olds)), strict=True))
            try:
                await self._retire(slots, hosts)
                return await self._start_again(slots, hosts)
            except MeshError:
                answers = await together(host.answers(host.timeout) for host in hosts.values())
                if all(answers) or not attempts_left:
                    raise
        return None

    async def _retire(self, slots: Sequence[Slot], hosts: Mapping[RemoteHost, RemoteHost]) -> None:
        procs, given_up = [slot.proc for slot in slots], await self._spares.given_up()
        for slot in slots:
            is_moved = slot.proc.host.name in given_up
            where = "on a spare" if is_moved else "with the rest of its torch group"
            if slot.line:
                slot.line.cut(f"was stopped, to start again {where}")
        running = [p for p in procs if hosts[p.host] is p.host or p.host.name in given_up]
        await stop_procs(running, STOP_SECONDS)
        await _print_last_output(procs)

    async def _start_again(
        self, slots: Sequence[Slot], hosts: Mapping[RemoteHost, RemoteHost]
    ) -> None:
        self._starts.update(slots)
        specs = {slot: self._spec(f"{slot.rank}-{self._starts[slot]}") for slot in slots}
        procs = {s: Proc(hosts[s.proc.host], specs[s].key, s.proc.local_rank) for s in slots}
        lines: dict[Slot, Line] = {}
        try:
            await together(procs[slot].start(specs[slot]) for slot in slots)
            for slot, proc in procs.items():
                self._print_output(slot, proc)
                lines[slot] = slot.line_to(proc)
            await self._introduce(lines)
            await self.history.replay(lines)
        except BaseException:
            await stop(list(procs.values()), 0)
            raise
        for slot, line in lines.items():
            slot.proc, slot.line = line.proc, line
        self.spoiled.difference_update(slots)
        await self._record_places()
        for slot in slots:
            remote_output.say(self._label(slot), f"started again on {slot.proc.host.name}")

    async def _introduce(self, lines: Mapping[Slot, Line]) -> None:
        """A constructor may call an earlier actor of its mesh, before the places are recorded."""
        ranks = {slot.rank: places.Whereabouts.of(line.proc) for slot, line in lines.items()}

        async def tell(line: Line) -> None:
            await line.settle()
            with contextlib.suppress(SupervisionError):  # the replay tells of that, with its rank
                await ask(line.send, messages.ExpectPlaces(self._id, ranks))

        await together(map(tell, lines.values()))

    async def _record_places(self) -> None:
        with tolerate(log, f"record where {self._name}'s processes are", OSError):
            async with asyncio.timeout(_RECORD_SECONDS), self._recording:
                moved = {slot.rank: places.Whereabouts.of(slot.proc) for slot in self._starts}
                await future.in_thread(places.write, self.folder, self._id, moved)


async def _is_alive(slot: Slot) -> bool:
    """One that is too busy to answer lives, if its host answers for it."""
    host, greeting = slot.proc.host, ask(slot.send, messages.Greet(slot.proc.pid))
    await asyncio.wait([greeting], timeout=_ROLL_CALL_SECONDS)
    if not greeting.done() and (slot.is_down or not await host.answers(host.timeout)):
        await asyncio.wait([greeting], timeout=host.timeout)
    with contextlib.suppress(SupervisionError):
        is_unanswered = greeting.cancel()
        return is_unanswered or greeting.result() is None
    return False


async def _finish(mendings: set[asyncio.Task[None]]) -> None:
    """Wait for all, and raise the error of one that failed."""
    if mendings:
        await asyncio.wait(mendings)
    for mending in mendings:
        if mending.cancelled():
            raise SupervisionError("the processes have been stopped")
        mending.result()
