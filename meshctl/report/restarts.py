"""What the journal adds to the logs: where replicas restarted, and where ranks moved."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from meshctl.store import events as ev
from meshctl.store.log_reader import LogLine
from meshctl.store.runfolder import RunFolder


class Restarts:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self.markers: list[LogLine] = []  # each with the label `replica N`
        self.moves: dict[Path, int] = {}  # by log, how many hosts its rank had been on before
        self._hosts_seen: defaultdict[tuple[int, int], int] = defaultdict(int)
        self._causes: dict[int, str] = {}
        self._started: set[int] = set()

    def apply(self, events: Iterable[ev.Event]) -> None:
        for event in events:
            match event:
                case ev.ReplicaFailed():
                    self._causes.setdefault(event.replica, ev.cause_of(event))
                case ev.ReplicaMoving():
                    self._causes.setdefault(event.replica, "it moved to the next allocation")
                case ev.Renewing():
                    for replica in self._started:
                        self._causes.setdefault(replica, "the run moved to a new allocation")
                case ev.ReplicaStarting():
                    self._mark(event)
                case ev.ReplicaStarted():
                    self._note_hosts(event)

    def _mark(self, event: ev.ReplicaStarting) -> None:
        self._started.add(event.replica)
        cause = self._causes.pop(event.replica, "").partition("\n")[0]
        if event.incarnation > 0:
            why = f": {cause}" if cause else ""
            text = f"--- restart {event.incarnation}{why} ---"
            self.markers.append(LogLine(f"replica {event.replica}", text, event.time, event.time))

    def _note_hosts(self, event: ev.ReplicaStarted) -> None:
        for worker in event.workers:
            log = self._folder.worker_log(event.replica, worker.rank, worker.host)
            if log not in self.moves:
                self.moves[log] = self._hosts_seen[event.replica, worker.rank]
                self._hosts_seen[event.replica, worker.rank] += 1
