"""The journal on disk: one JSON object a line, only ever appended to.

It has one writer at a time: whoever submits the run, then each supervisor in turn, and last
whoever reaps a run whose jobs have gone. A replaced supervisor may still get a few lines in, and
readers drop those.
"""

import contextlib
import functools
import itertools
import logging
import operator
import os
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from meshctl.errors import ConfigError
from meshctl.process_log import tolerate
from meshctl.store import events, version1
from meshctl.store.events import Event

log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 100_000
_BATCH_BYTES = 1 << 20

_decode = msgspec.json.Decoder(functools.reduce(operator.or_, events.KINDS)).decode
_is_progress = operator.methodcaller("startswith", b'{"event":"progress",')


class JournalReader:
    """A line that a crash or a full disk tore is skipped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._latest = (0, 0)  # the epoch and number of the last event from a supervisor
        self._replicas: set[int] = set()

    def read(self) -> list[Event]:
        """The events since the last call, as far as a run's state depends on them.

        Nearly all of an old journal is progress. Of each stretch of that, this decodes only the
        lines with a replica's last step.
        """
        found: list[Event] = []
        before = self._offset, self._latest
        try:
            for batch in self._batches():
                for is_progress, lines in itertools.groupby(batch, _is_progress):
                    decode = self._last_steps if is_progress else self.parse
                    found += decode(list(lines))
        except OSError:
            self._offset, self._latest = before
            raise
        return found

    def read_all(self) -> Iterator[Event]:
        """Every event since the last call."""
        for batch in self._batches():
            yield from self.parse(batch)

    def _batches(self) -> Iterator[list[bytes]]:
        """Whole lines. The last of the file may still be in writing."""
        with contextlib.suppress(FileNotFoundError), self._path.open("rb") as file:
            file.seek(self._offset)
            rest = b""
            # Not `readlines`, which cuts a line in two where it catches up with the writer.
            while not rest and (batch := file.read(_BATCH_BYTES) + file.readline()):
                *lines, rest = batch.split(b"\n")
                self._offset = file.tell() - len(rest)
                yield lines

    def _last_steps(self, lines: list[bytes]) -> list[Event]:
        kept: list[Event] = []
        missing = self._replicas.copy()
        for event in map(self._parse, reversed(lines)):
            if isinstance(event, events.Progress) and not self._is_outdated(event):
                if not kept or not missing.isdisjoint(event.steps):
                    kept.append(event)
                missing.difference_update(event.steps)
                if not missing:
                    break
        return list(filter(self._is_in_order, reversed(kept)))

    def parse(self, lines: Iterable[bytes]) -> list[Event]:
        """The events in `lines`, taken to follow all that this reader has had."""
        found = (self._parse(line) for line in lines if line.strip())
        return [event for event in found if event and self._is_in_order(event)]

    def _parse(self, line: bytes) -> Event | None:
        try:
            event: Event = _decode(line)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("skipping a damaged line of %s: %s", self._path, error)
            return None
        if isinstance(event, events.Created) and event.version > events.VERSION:
            raise ConfigError(f"{self._path} was written by a newer meshctl; upgrade to read it")
        if isinstance(event, events.ReplicaStarting | events.ReplicaJoined):
            self._replicas.add(event.replica)
        # Line by line, since a live run's journal can be begun by one release and go on in another.
        return event if event.seq else version1.upgrade(event)

    def _is_outdated(self, event: Event) -> bool:
        """True for an event from a replaced supervisor, and for one that was written twice."""
        return bool(event.epoch) and (event.epoch, event.seq) <= self._latest

    def _is_in_order(self, event: Event) -> bool:
        if self._is_outdated(event):
            log.debug("dropping event %d of epoch %d", event.seq, event.epoch)
            return False
        if event.epoch:
            self._latest = event.epoch, event.seq
        return True


def encode(event: Event) -> bytes:
    return msgspec.json.encode(event) + b"\n"


class JournalWriter:
    """A supervisor writes under its epoch, and anyone else under 0.

    One thread may `add` while another is in `write`.
    """

    def __init__(self, path: Path, epoch: int = 0) -> None:
        self._path, self._epoch = path, epoch
        self._seq = 0
        self._inherited: list[bytes] = []
        self._unwritten: list[bytes] = []

    def inherit(self, earlier: Iterable[Event]) -> None:
        """Before our own, write those of an earlier supervisor's events that the file lacks."""
        self._inherited = [encode(event) for event in earlier if event.epoch and event.seq]

    def add(self, event: Event) -> Event:
        """Stamp an event and hold it for the next `write`."""
        self._seq += 1
        when = event.time or round(time.time(), 3)
        event = msgspec.structs.replace(event, time=when, epoch=self._epoch, seq=self._seq)
        if len(self._unwritten) < _MAX_UNWRITTEN:
            self._unwritten.append(encode(event))
        else:
            log.error("too many events wait for the disk, so the journal will lack some")
        return event

    @property
    def is_behind(self) -> bool:
        return self.unwritten > 0

    @property
    def unwritten(self) -> int:
        return len(self._inherited) + len(self._unwritten)

    def has_written(self, seq: int) -> bool:
        return self._seq - len(self._unwritten) >= seq

    @property
    def seq(self) -> int:
        """Of the last event that was added."""
        return self._seq

    def write(self) -> None:
        """Raises OSError if the disk refuses, and keeps the events for the next try."""
        if self._inherited:
            reader = JournalReader(self._path)
            reader.read()
            _append(self._path, b"".join(map(encode, reader.parse(self._inherited))))
            self._inherited = []
        if lines := self._unwritten.copy():
            _append(self._path, b"".join(lines))
            del self._unwritten[: len(lines)]

    def flush(self) -> None:
        with tolerate(log, "write the journal, so its events are held back", OSError):
            self.write()

    def append(self, event: Event) -> None:
        self.add(event)
        self.flush()


def _append(path: Path, lines: bytes) -> None:
    # Opened each time, because NFS shows a file's changes to other hosts on close.
    with path.open("ab+", buffering=0) as file:
        end = file.seek(0, os.SEEK_END)
        last_is_torn = end > 0 and os.pread(file.fileno(), 1, end - 1) != b"\n"
        data = b"\n" + lines if last_is_torn else lines
        if file.write(data) < len(data):
            file.truncate(end)
            raise OSError("the disk is full")
