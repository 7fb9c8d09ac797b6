"""The journal on disk: one JSON object a line, only ever appended to.

It has one writer at a time: whoever submits the run, then each supervisor in turn, and last
whoever reaps a run whose jobs have gone. A replaced supervisor may still get a few lines in, and
readers drop those.
"""

import functools
import logging
import operator
import os
import time
from collections import deque
from pathlib import Path

import msgspec

from meshctl.errors import ConfigError
from meshctl.store import events, version1
from meshctl.store.events import Event

log = logging.getLogger(__name__)

_MAX_UNWRITTEN = 10_000

_decode = msgspec.json.Decoder(functools.reduce(operator.or_, events.KINDS)).decode


class JournalReader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._offset = 0
        self._latest = (0, 0)  # the epoch and number of the last event from a supervisor

    def read(self) -> list[Event]:
        """The events since the last call. A line that a crash or a full disk tore is skipped."""
        try:
            with self._path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        found = (self._parse(line) for line in whole.splitlines() if line)
        return [event for event in found if event and self._is_in_order(event)]

    def _parse(self, line: bytes) -> Event | None:
        try:
            event: Event = _decode(line)
        except (msgspec.DecodeError, UnicodeError) as error:
            log.warning("skipping a damaged line of %s: %s", self._path, error)
            return None
        if isinstance(event, events.Created) and event.version > events.VERSION:
            raise ConfigError(f"{self._path} was written by a newer meshctl; upgrade to read it")
        # Line by line, since a live run's journal can be begun by one release and go on in another.
        return event if event.seq else version1.upgrade(event)

    def _is_in_order(self, event: Event) -> bool:
        """False for an event from a replaced supervisor, and for one that was written twice."""
        if not event.epoch:
            return True
        if (event.epoch, event.seq) <= self._latest:
            log.debug("dropping event %d of epoch %d", event.seq, event.epoch)
            return False
        self._latest = event.epoch, event.seq
        return True


class JournalWriter:
    """A supervisor writes under its epoch, and anyone else under 0."""

    def __init__(self, path: Path, epoch: int = 0) -> None:
        self._path, self._epoch = path, epoch
        self._seq = 0
        self._unwritten: deque[bytes] = deque(maxlen=_MAX_UNWRITTEN)

    def add(self, event: Event) -> Event:
        """Stamp an event and hold it for the next `flush`."""
        self._seq += 1
        when = event.time or round(time.time(), 3)
        event = msgspec.structs.replace(event, time=when, epoch=self._epoch, seq=self._seq)
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        return event

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def flush(self) -> None:
        """Write what is held. If the disk refuses, keep it for the next try."""
        if not self._unwritten:
            return
        try:
            _append(self._path, b"".join(self._unwritten))
        except OSError as error:
            log.warning("could not write the journal, so its events are held back: %s", error)
        else:
            self._unwritten.clear()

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
