"""The supervisor's dealings with the run folder, each in a loop that only ever holds up itself."""

import asyncio
import logging
import math
import time
from collections.abc import Callable, Collection

from msgspec.structs import replace

from meshctl import future, text
from meshctl.process_log import tolerate
from meshctl.remote.witnesses import POLL
from meshctl.store import epochs, lease, outcome
from meshctl.store import events as ev
from meshctl.store.epochs import EpochFile
from meshctl.store.journal import JournalReader
from meshctl.store.runfolder import DeletionWatch
from meshctl.supervisor.context import MAX_BACKUP_BYTES, Context
from meshctl.supervisor.heartbeats import Heartbeats

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.5
_READ_SECONDS = 0.5  # for the journal, if the voters have given us a copy
_SUBMISSION_SECONDS = 300  # for the submitter to journal all its jobs
_SUBMISSION_POLL_SECONDS = 0.02
_REWRITE_SECONDS = 1  # between two rewrites of the epoch's file, at most
_RESIGN_SECONDS = 1  # for the last one
_OWNER_SECONDS = 2  # between two looks at the owner's lease
_TELL_AFTER_SECONDS = 5  # of an outage
_LAST_FLUSH_SECONDS = 600  # for which a run that has ended keeps its hosts, to be able to say so


class _ReplacedError(Exception):
    pass


class Disk:
    """`stop` ends the run, for the cause that it is given."""

    def __init__(
        self, context: Context, heartbeats: Heartbeats, stop: Callable[[str], None]
    ) -> None:
        self._context, self._heartbeats, self._stop = context, heartbeats, stop
        self._folder = context.folder
        self._rewrites = 0
        self._resigned = False
        self._deleted = self._outcome_stored = False
        self._rewriting = asyncio.Lock()

    async def replay(self, backup: list[bytes]) -> None:
        """Rebuild the state from the journal, and from what the voters hold beyond it."""
        context, state = self._context, self._context.state
        reader = JournalReader(self._folder.journal)
        # A copy that is anywhere near the limit may have stopped there, long ago.
        is_whole = 0 < sum(map(len, backup)) < MAX_BACKUP_BYTES / 2
        stored = await self._read(reader, _READ_SECONDS if is_whole else None)
        if stored is None:
            log.warning("the journal cannot be read, so the voters' copy stands in for it")
            reader = JournalReader(self._folder.journal)
        # Only a supervisor's events are numbered so that the reader can drop those that it has had.
        unstored = [event for event in reader.parse(backup) if event.epoch or stored is None]
        for event in [*(stored or ()), *unstored]:
            context.apply(event)
        context.journal.inherit(unstored)
        deadline = time.monotonic() + _SUBMISSION_SECONDS
        while state.submitting and not (state.supervisor or state.ended):
            if time.monotonic() > deadline:
                return
            await asyncio.sleep(_SUBMISSION_POLL_SECONDS)
            for event in await self._read(reader, None) or ():
                context.apply(event)

    async def _read(self, reader: JournalReader, timeout: float | None) -> list[ev.Event] | None:
        while True:
            with tolerate(log, "read the journal", OSError):
                async with asyncio.timeout(timeout):
                    return await future.in_thread(reader.read)
            if timeout:
                return None
            await asyncio.sleep(_RETRY_SECONDS)

    async def keep_epoch(self) -> None:
        while True:
            await self._rewrite()
            await asyncio.sleep(
                min(_REWRITE_SECONDS, self._context.config.recovery.host_timeout * POLL)
            )

    async def resign(self) -> None:
        """Let the next supervisor be elected at once, if the disk allows."""
        self._resigned = True
        with tolerate(log, "resign on the disk", TimeoutError):
            async with asyncio.timeout(_RESIGN_SECONDS):
                await self._rewrite()

    async def _rewrite(self) -> None:
        context, roster = self._context, self._heartbeats.roster
        async with self._rewriting:
            self._rewrites += 1
            content = EpochFile(
                context.host,
                self._rewrites,
                self._heartbeats.voter_addresses(),
                roster.given_up(),
                self._resigned,
                fenced=sorted(roster.to_fence),
                ping=context.allocator.ping_command(),
            )
            began = time.monotonic()
            try:
                beats = await future.in_thread(self._exchange, content, list(roster.overdue))
            except _ReplacedError as error:
                context.quit(str(error))
            except OSError as error:
                log.warning("could not rewrite the epoch's file: %s", error)
            else:
                context.witnesses.disk_answered(began, time.monotonic(), beats)
                roster.fenced(content.fenced, time.monotonic())

    def _exchange(self, content: EpochFile, overdue: Collection[str]) -> dict[str, bytes]:
        last = self._check_ownership()
        # Until we have resumed, a newcomer must still find the voters here.
        content = replace(content, witnesses=content.witnesses or last.witnesses)
        epochs.rewrite(self._folder, self._context.epoch, content)
        return epochs.read_beats(self._folder, overdue)

    def _check_ownership(self) -> EpochFile:
        """A supervisor that was elected without the disk may find that another was, with it."""
        context = self._context
        if self._folder.ended.exists() and not context.state.ended:
            raise _ReplacedError("the run was ended from outside")
        epoch, file = epochs.read_newest(self._folder)
        if epoch > context.epoch or (epoch == context.epoch and file and file.host != context.host):
            raise _ReplacedError("another supervisor has taken over")
        ours = EpochFile(context.host, witnesses=file.witnesses if file else {})
        if epoch < context.epoch and not epochs.claim(self._folder, context.epoch, ours):
            return self._check_ownership()
        return ours

    async def keep_journal(self) -> None:
        context, behind_since = self._context, math.inf
        while True:
            await context.flush_wanted.wait()
            context.flush_wanted.clear()
            behind_since = min(behind_since, time.monotonic())
            try:
                await future.in_thread(self._append)
            except _ReplacedError as error:
                context.quit(str(error))
            except OSError as error:
                log.warning("could not write the journal, so its events are held back: %s", error)
                await asyncio.sleep(_RETRY_SECONDS)
                context.flush()
                continue
            context.bell.ring()
            outage, behind_since = time.monotonic() - behind_since, math.inf
            if outage > _TELL_AFTER_SECONDS and not context.state.ended:
                took = text.duration(outage)
                context.record(ev.Notice(f"the journal has caught up, after {took} without a disk"))

    def _append(self) -> None:
        self._check_ownership()
        self._context.journal.write()

    async def watch_owner(self) -> None:
        """Stop the run if its folder is deleted, or its owner stays silent."""
        context = self._context
        patience = context.config.recovery.owner_timeout or math.inf
        stamp, renewed_at, deletion = None, context.clock(), DeletionWatch(self._folder)
        while True:
            try:
                self._deleted = await future.in_thread(deletion.is_certain)
                latest = await future.in_thread(lease.read, self._folder)
            except OSError as error:
                log.warning("could not read the owner's lease: %s", error)
                latest = None
            if self._deleted:
                return self._stop("the run's folder was deleted")
            now = context.clock()
            # While the disk fails us, it may fail the owner too.
            has_disk = context.witnesses.has_disk(time.monotonic())
            lasted = time.monotonic() - context.witnesses.disk_since if has_disk else 0
            if latest is None or latest != stamp:
                stamp, renewed_at = latest, now
            elif min(now - renewed_at, lasted) > patience:
                silence = text.duration(patience)
                return self._stop(f"the process that owns the run has been silent for {silence}")
            await asyncio.sleep(_OWNER_SECONDS)

    async def finish(self) -> None:
        """See to it that the run's end is stored. Agents that we cannot reach read it there."""
        context, ended = self._context, self._context.state.ended
        assert ended
        deadline = time.monotonic() + _LAST_FLUSH_SECONDS
        while not self._deleted and time.monotonic() < deadline:
            storing = context.spawn(self._store_outcome(ended))
            await asyncio.wait([storing], timeout=deadline - time.monotonic())
            if await context.flushed(_RETRY_SECONDS) or self._outcome_stored:
                break
        with tolerate(log, "mark the run as ended", OSError):
            async with asyncio.timeout(_RETRY_SECONDS):
                await future.in_thread(self._folder.ended.touch)

    async def _store_outcome(self, ended: ev.Ended) -> None:
        if not await self._context.flushed(_RETRY_SECONDS):
            lacking = text.count(self._context.journal.unwritten, "event")
            note = f"The journal may lack its last {lacking}: the disk took no more."
            ended = replace(ended, detail=f"{note}\n{ended.detail}".strip())
        with tolerate(log, "write the run's outcome", OSError):
            await future.in_thread(outcome.write, self._folder, ended)
            self._outcome_stored = True
