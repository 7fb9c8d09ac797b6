"""The journal on disk: one JSON object a line, only ever appended to.

It has one writer at a time: whoever submits the run, then each supervisor in turn, and last
whoever finds the jobs gone.
"""

import functools
import operator
import os
import time
from collections import deque
from pathlib import Path

import msgspec

from meshctl.errors import ConfigError
from meshctl.store import events
from meshctl.store.events import Event

_MAX_UNWRITTEN = 10_000

_decode = msgspec.json.Decoder(functools.reduce(operator.or_, events.KINDS)).decode


class Journal:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0
        self._unwritten: deque[bytes] = deque(maxlen=_MAX_UNWRITTEN)

    def read(self) -> list[Event]:
        """The events since the last call. A line that a crash or a full disk tore is skipped."""
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                data = file.read()
        except FileNotFoundError:
            return []
        whole = data[: data.rfind(b"\n") + 1]
        self._offset += len(whole)
        found: list[Event] = []
        for line in whole.splitlines():
            try:
                found.append(event := _decode(line))
            except msgspec.DecodeError:
                continue
            if isinstance(event, events.Created) and event.version > events.VERSION:
                raise ConfigError(f"{self.path} was written by a newer meshctl; upgrade to read it")
        return found

    def add(self, event: Event) -> Event:
        """Stamp an event and hold it for the next `flush`."""
        event = msgspec.structs.replace(event, time=event.time or round(time.time(), 3))
        self._unwritten.append(msgspec.json.encode(event) + b"\n")
        return event

    @property
    def is_behind(self) -> bool:
        return bool(self._unwritten)

    def flush(self) -> bool:
        """Write what is held. If the disk refuses, keep it for the next try and return False."""
        if not self._unwritten:
            return True
        try:
            # Opened each time, because NFS shows a file's changes to other hosts on close.
            with self.path.open("ab+", buffering=0) as file:
                end = file.seek(0, os.SEEK_END)
                torn = end and os.pread(file.fileno(), 1, end - 1) != b"\n"
                data = (b"\n" if torn else b"") + b"".join(self._unwritten)
                if file.write(data) < len(data):
                    file.truncate(end)
                    return False
        except OSError:
            return False
        self._unwritten.clear()
        return True

    def append(self, event: Event) -> None:
        self.add(event)
        self.flush()
