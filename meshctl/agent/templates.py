"""Keeping templates for this host's next workers: processes that have imported their libraries.

One serves every worker that agrees with it on the variables that its imports read. So a library
that reads the rank gets a template for each rank, and any other has one for the host.
"""

import asyncio
import logging
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from meshctl import future, variables
from meshctl.agent.children import Children
from meshctl.agent.tasks import in_background
from meshctl.agent.warm import ForkServer, TemplateHandle
from meshctl.health import memory
from meshctl.process_log import tolerate
from meshctl.remote.protocol import ProcSpec
from meshctl.store import atomic
from meshctl.store.runfolder import RunFolder
from meshctl.worker.preload import Import, Record, matching, origins

log = logging.getLogger(__name__)

_VERSION = 1
_SPARES_POLL_SECONDS = 10
_MAX_REASON = 300
_SPARE_BYTES_TO_BUILD = 2 << 30  # a template of transformers takes about a fifth of that
_SPARE_BYTES_TO_KEEP = 1 << 30
_MEMORY_POLL_SECONDS = 2
_NEW_AT_EACH_START = [
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    variables.REPORT,
    variables.PLACE,
]
_ALWAYS_READ = ["PYTHON*", variables.SNAPSHOT]


class Expected(msgspec.Struct, frozen=True):
    """How a worker is expected to be started."""

    cwd: str
    env: dict[str, str]
    unknown: list[str]  # variables whose values cannot be foreseen


class SharedRecord(msgspec.Struct, frozen=True):
    """The run's `imports.json`, by which hosts that have had no worker get warm."""

    version: int
    record: Record
    slot: Expected


@dataclass
class _Built:
    slot: Expected
    handle: TemplateHandle | None = None  # None if nothing was safe to preload
    reads: list[str] = field(default_factory=list)

    def fits(self, cwd: str, env: Mapping[str, str]) -> bool:
        ours = self.slot.env
        differing = {name for name in {*env, *ours} if env.get(name) != ours.get(name)}
        return cwd == self.slot.cwd and not matching(differing, [*self.reads, *_ALWAYS_READ])


def is_same_command(one: Sequence[str], other: Sequence[str]) -> bool:
    """Numbers in the script's arguments are ignored, as placeholders fill them for each rank."""

    def pattern(args: Sequence[str]) -> list[str]:
        script_end = 2 if args[0] in ("-m", "-c") else 1
        return [*args[:script_end], *(re.sub(r"\d+", "0", word) for word in args[script_end:])]

    return bool(one and other) and pattern(one) == pattern(other)


def common_part(one: Record, other: Record) -> Record:
    """What holds for both of two ranks."""
    imports = []
    for ours, theirs in zip(one["imports"], other["imports"], strict=False):
        if (ours["module"], ours["folders"]) != (theirs["module"], theirs["folders"]):
            break
        changed = sorted({*ours["changed"], *theirs["changed"]})
        imports.append(Import(module=ours["module"], changed=changed, folders=ours["folders"]))
    sets = sorted({*one["sets"], *other["sets"]})
    return Record(args=one["args"], imports=imports, files=other["files"] | one["files"], sets=sets)


class Templates:
    def __init__(
        self, children: Children, folder: RunFolder, server: Callable[[], ForkServer | None]
    ) -> None:
        self._children, self._server = children, server
        self._shared_file = folder.imports
        self._record: Record | None = None
        self._recorded_in: list[str | None] = []  # which start of which replica
        self._slots: dict[str, Expected] = {}  # by local rank
        self._built: list[_Built] = []
        self._building: asyncio.Future[None] | None = None
        self._following: asyncio.Future[None] | None = None
        self._watching: asyncio.Future[None] | None = None
        self._has_had_workers = False

    async def fork(
        self,
        server: ForkServer,
        args: list[str],
        cwd: str,
        env: Mapping[str, str],
        fds: Sequence[int],
    ) -> int | None:
        """A new worker's pid: from a template that is ready for it, or else from `server`."""
        if variables.WARM not in env:
            return await server.fork(args, cwd, env, fds)
        self._has_had_workers = True
        self._stop_building()  # the start needs the CPU; building resumes on its workers' reports
        if (record := self._record) and is_same_command(args, record["args"]):
            for built in [each for each in self._built if each.fits(cwd, env)]:
                if not built.handle:
                    return await server.fork(args, cwd, env, fds, recorded=record["files"])
                if built.handle.is_ready():
                    pid = await built.handle.fork(args, cwd, env, fds)
                    if pid:
                        return pid
        return await server.fork(args, cwd, env, fds)

    def hear(self, spec: ProcSpec, kind: object, values: list[Any]) -> None:
        """Take in a worker's report, if it is about imports."""
        match kind, values:
            case "imports", [record, str(ending)]:
                with tolerate(log, "read a worker's imports", msgspec.ValidationError):
                    self._hear_record(spec, msgspec.convert(record, Record))
                if ending:
                    log.info("%s: no more is preloaded, as %s", spec.key, ending[:_MAX_REASON])
            case "preloaded", []:
                self._expect(spec)
            case "imports_outdated", []:
                self.forget()

    def forget(self) -> None:
        """The next start records its imports afresh."""
        self._adopt(None)

    def follow_the_run(self) -> None:
        """Until this host has workers of its own, preload what another's have recorded."""
        self._following = self._following or in_background("warm a spare up", self._follow())

    def _hear_record(self, spec: ProcSpec, record: Record) -> None:
        self._has_had_workers = True
        start = _start_of(spec.env)
        if self._record and start == self._recorded_in:
            record = common_part(self._record, record)
        self._recorded_in = start
        self._adopt(record)
        self._expect(spec)

    def _adopt(self, record: Record | None) -> None:
        if record != self._record:
            self._record = record
            self._stop_building()
            self._drop(lambda _: True)

    def _expect(self, spec: ProcSpec) -> None:
        """Its next start will be much like this one. Those of other starts are forgotten."""
        start = _start_of(spec.env)
        self._slots = {k: slot for k, slot in self._slots.items() if _start_of(slot.env) == start}
        self._slots[spec.env.get("LOCAL_RANK", "")] = Expected(
            spec.cwd, spec.env, _NEW_AT_EACH_START
        )
        self._build_soon()

    def _drop(self, is_unwanted: Callable[[_Built], bool]) -> None:
        for built in list(filter(is_unwanted, self._built)):
            self._built.remove(built)
            if built.handle:
                built.handle.close()

    def _stop_building(self) -> None:
        if self._building:
            self._building.cancel()
            self._building = None

    def _build_soon(self) -> None:
        if not self._building or self._building.done():
            self._building = in_background("preload libraries", self._build_all())

    async def _build_all(self) -> None:
        """One at a time, beside the training."""
        server, record = self._server(), self._record
        if not (server and record and await asyncio.shield(server.ready)):
            return
        self._drop(lambda built: bool(built.handle and built.handle.has_ended()))
        while slot := next(filter(self._lacks_template, self._slots.values()), None):
            if await future.in_thread(memory.spare) < _SPARE_BYTES_TO_BUILD:
                log.info("nothing more is preloaded, as memory is short")
                return
            self._built.insert(0, await self._build(server, record, slot))
            if not self._watching or self._watching.done():
                self._watching = in_background("watch the memory", self._give_way())
        if len(self._slots) >= self._workers():  # the last rank has been heard from
            self._drop(lambda built: not any(_serves(built, s) for s in self._slots.values()))
        first = next((s for s in self._slots.values() if s.env.get("RANK") == "0"), None)
        if first and any(built.handle for built in self._built):
            await self._share(record, first, server.request.env)

    async def _give_way(self) -> None:
        """End the templates if memory runs short: the training comes before a quick restart."""
        while any(built.handle for built in self._built):
            await asyncio.sleep(_MEMORY_POLL_SECONDS)
            if await future.in_thread(memory.spare) < _SPARE_BYTES_TO_KEEP:
                self._stop_building()
                self._drop(lambda _: True)
                log.info("the templates have ended, as memory is short")

    def _workers(self) -> int:
        return max(int(slot.env.get("LOCAL_WORLD_SIZE", 1)) for slot in self._slots.values())

    def _lacks_template(self, slot: Expected) -> bool:
        return not any(_serves(built, slot) for built in self._built)

    async def _build(self, server: ForkServer, record: Record, slot: Expected) -> _Built:
        """An unsafe import spoils its process, so the next attempt stops short of it."""
        preloaded = {*sys.stdlib_module_names, *server.request.modules, *server.request.later}
        imports = record["imports"]
        while any(origins.package_of(each["module"]) not in preloaded for each in imports):
            attempt = record | {"imports": imports}
            handle = TemplateHandle(
                self._children, server, attempt, slot.cwd, slot.env, slot.unknown
            )
            try:
                if await asyncio.shield(handle.ready):
                    log.info("a template has made %d imports ahead", len(imports))
                    return _Built(slot, handle, handle.reads)
            except asyncio.CancelledError:
                handle.close()
                raise
            safe = min(handle.imported, len(imports) - 1)
            log.info("a template did not get past the import of %s", imports[safe]["module"])
            imports = imports[:safe]
        return _Built(slot)

    async def _share(self, record: Record, slot: Expected, hosts_env: Mapping[str, str]) -> None:
        """With the names of a worker's own variables, but not their values, which may be secret."""
        env = {name: value for name, value in slot.env.items() if name == variables.SNAPSHOT}
        unknown = sorted({*slot.unknown, *slot.env} - {*hosts_env, *env})
        shared = SharedRecord(_VERSION, record, Expected(slot.cwd, env, unknown))
        with tolerate(log, "tell spares what to preload", OSError):
            await future.in_thread(atomic.replace, self._shared_file, msgspec.json.encode(shared))

    async def _follow(self) -> None:
        while not self._has_had_workers:
            await asyncio.sleep(_SPARES_POLL_SECONDS)
            shared, server = await future.in_thread(self._read_shared), self._server()
            if shared and server and not self._has_had_workers:
                slot = shared.slot
                self._adopt(shared.record)
                self._slots = {
                    "spare": Expected(slot.cwd, server.request.env | slot.env, slot.unknown)
                }
                self._build_soon()

    def _read_shared(self) -> SharedRecord | None:
        try:
            shared = msgspec.json.decode(self._shared_file.read_bytes(), type=SharedRecord)
        except (OSError, msgspec.DecodeError):  # there is none yet, or it is of a later release
            return None
        return shared if shared.version == _VERSION else None


def _serves(built: _Built, slot: Expected) -> bool:
    """A spare's template, which knew less, is only a stopgap for a worker."""
    return built.slot.unknown == slot.unknown and built.fits(slot.cwd, slot.env)


def _start_of(env: Mapping[str, str]) -> list[str | None]:
    return [env.get("REPLICA_GROUP_ID"), env.get("TORCHELASTIC_RESTART_COUNT")]
