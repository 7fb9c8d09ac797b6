"""The metrics of whichever run is the newest of a name, for any number of scrapes at once."""

import threading
import time
from collections.abc import Callable, Iterable

from prometheus_client import Metric
from prometheus_client.registry import Collector

from meshctl.errors import MeshError
from meshctl.report import metrics
from meshctl.report.summary import Summariser
from meshctl.store import runfolder

_FRESH_SECONDS = 1  # for which a reading answers further scrapes
_WAIT_SECONDS = 5  # for a new reading: half of Prometheus's default timeout
_STALE_SECONDS = 90  # for which the last one stands in for a new one that is late


class NewestRun(Collector):
    """One reading is made at a time, in a thread of its own, since a disk can hang for ever.

    A run that cannot be read is in the state `unknown`, and `complain` is told why, once.
    """

    def __init__(self, name: str | None, complain: Callable[[str], None]) -> None:
        self._name, self._complain = name, complain
        self._summariser = Summariser(runfolder.find(name))
        self._lock = threading.Lock()
        self._reader: threading.Thread | None = None
        self._latest = metrics.of_unreadable(self._summariser.view.name)
        self._read_at = -float("inf")
        self._trouble = ""

    def collect(self) -> Iterable[Metric]:
        with self._lock:
            is_reading = self._reader is not None and self._reader.is_alive()
            is_due = not is_reading and time.monotonic() - self._read_at > _FRESH_SECONDS
            if self._reader is None or is_due:
                self._reader = threading.Thread(target=self._read, daemon=True)
                self._reader.start()
            reader = self._reader
        reader.join(_WAIT_SECONDS)
        is_stale = time.monotonic() - self._read_at > _STALE_SECONDS
        return (metrics.of_unreadable(self._latest.run) if is_stale else self._latest).collect()

    def _read(self) -> None:
        try:
            folder = runfolder.find(self._name)
            if folder.path != self._summariser.view.folder.path:
                self._summariser = Summariser(folder)
            self._latest, self._trouble = metrics.of(self._summariser.now()), ""
        except (MeshError, OSError) as error:
            self._latest = metrics.of_unreadable(self._latest.run)
            if str(error) != self._trouble:
                self._trouble = str(error)
                self._complain(self._trouble)
        self._read_at = time.monotonic()
