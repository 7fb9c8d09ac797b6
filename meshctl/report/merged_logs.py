"""Many logs and their restart markers as one stream, in time order.

Memory holds a chunk of each log. Only the log that is being read is open.
"""

import heapq
import itertools
import math
import operator
import re
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from meshctl import log_times
from meshctl.report import folding
from meshctl.report.restarts import Restarts
from meshctl.store import logs
from meshctl.store.log_reader import LogLine, LogReader

_SETTLE_SECONDS = 0.4  # for which a follower holds a line, as an earlier one may be on its way
_FOLD_SECONDS = 0.5  # and for which it then waits for other logs to share it
_USUAL_LINE_BYTES = 128
# A tail is read from this much earlier, so that its first lines fold as they do in the whole log.
_MARGIN_SECONDS = 2 * folding.WINDOW_SECONDS
_MARGIN_CHUNKS = 4  # the most of each log that the margin may take

_TRACEBACK = re.compile(r"\(most recent call (last|first)\):$")
_FRAME = re.compile(r"(\[rank\d+\]: )?\s")  # torch puts the rank before each line
_TRACEBACK_SECONDS, _MAX_TRACEBACK_CHARACTERS = 1, 32 << 10


class MergedLogs:
    """Call `backlog` or `tail` first. Then `news` goes on from there, and `rest` ends it."""

    def __init__(self, restarts: Restarts, *, since: float = -math.inf, fold: bool = True) -> None:
        self._restarts, self._since, self._fold = restarts, since, fold
        self._readers: dict[Path, LogReader] = {}
        self._early: dict[Path, Iterator[LogLine]] = {}  # what was read before it was due
        self._markers_given = 0
        self._folder = folding.Folder()
        self.untimed = 0  # logs to which `since` could not be applied

    def __len__(self) -> int:
        return len(self._readers)

    def add(self, labels: Mapping[Path, str]) -> None:
        for path, label in labels.items():
            if path not in self._readers:
                self._readers[path] = LogReader(path, label, self._restarts.moves.get(path, 0))

    def backlog(self) -> Iterator[LogLine]:
        """All that the logs hold by now."""
        if self._since > -math.inf:
            self._seek(-math.inf)
        return self.rest()

    def tail(self, count: int) -> Iterable[LogLine]:
        """The last lines of `backlog`. It reads ever more of the logs' ends until it has them."""
        nbytes = _USUAL_LINE_BYTES * (1 + count // max(1, len(self)))
        margin = _MARGIN_CHUNKS * logs.chunk_for(len(self))
        while True:
            start = whole_after = self._horizon(nbytes)
            if self._fold and count:
                start = max(start - _MARGIN_SECONDS, self._horizon(nbytes + margin))
            self._seek(start)
            last = deque(self.rest(), maxlen=count)
            if whole_after == -math.inf or sum(line.order > whole_after for line in last) == count:
                return last
            nbytes *= 4

    def news(self) -> Iterator[LogLine]:
        """What has come since the last call, apart from the last moment's. Floods are skipped."""
        until = time.time() - _SETTLE_SECONDS
        markers = self._take_markers(until)
        restarted = {marker.label: marker.order for marker in markers}

        def lines_of(reader: LogReader) -> Iterator[LogLine]:
            yield from self._read(reader, keep_up=True)
            yield from reader.unfinished(before=restarted.get(_replica_of(reader), -math.inf))
            yield from reader.new_drawing()

        def due(reader: LogReader) -> Iterator[LogLine]:
            for lines in (self._early.pop(reader.path, iter(())), lines_of(reader)):
                for line in lines:
                    if until < line.order <= time.time():  # any later, and its host's clock is off
                        self._early[reader.path] = itertools.chain([line], lines)
                        return
                    yield line

        yield from self._merge(map(due, self._readers.values()), markers)
        yield from _split(self._folder.release(until - _FOLD_SECONDS, or_after=time.time()))

    def rest(self) -> Iterator[LogLine]:
        """All that has not been given, unfinished lines too."""

        def lines_of(reader: LogReader) -> Iterator[LogLine]:
            yield from self._early.pop(reader.path, ())
            yield from self._read(reader, keep_up=False)
            yield from reader.unfinished()

        yield from self._merge(map(lines_of, self._readers.values()), self._take_markers(math.inf))
        yield from _split(self._folder.release())

    def _horizon(self, nbytes: int) -> float:
        """The order after which all wanted lines are within the last `nbytes` of their logs."""
        orders = (reader.order_before_end(nbytes) for reader in self._readers.values())
        wanted = (order for order in orders if not log_times.EARLIEST < order < self._since)
        return max(wanted, default=-math.inf)

    def _seek(self, order: float) -> None:
        self.untimed = sum(not reader.seek(order, self._since) for reader in self._readers.values())
        self._markers_given, self._folder = 0, folding.Folder()

    def _read(self, reader: LogReader, *, keep_up: bool) -> Iterator[LogLine]:
        for lines in logs.lines_so_far(reader, logs.chunk_for(len(self)), keep_up=keep_up):
            yield from lines

    def _take_markers(self, until: float) -> list[LogLine]:
        taken = []
        for marker in self._restarts.markers[self._markers_given :]:
            if until < marker.order <= time.time():
                break
            taken.append(marker)
        self._markers_given += len(taken)
        shown = set(map(_replica_of, self._readers.values())) if taken else set()
        return [marker for marker in taken if marker.label in shown]

    def _merge(
        self, each_log: Iterable[Iterator[LogLine]], markers: list[LogLine]
    ) -> Iterator[LogLine]:
        streams = [_join_tracebacks(filter(self._is_wanted, lines)) for lines in each_log]
        if self._fold:
            streams = list(map(folding.count_repeats, streams))
        barriers = {marker for marker in markers if self._is_wanted(marker)}
        in_order = operator.attrgetter("order")
        for line in heapq.merge(filter(barriers.__contains__, markers), *streams, key=in_order):
            if not self._fold or (barriers and line in barriers):  # nothing folds across a restart
                yield from _split([*self._folder.release(), line])
            elif done := self._folder.add(line):
                yield from _split(done)

    def _is_wanted(self, line: LogLine) -> bool:
        return line.time is None or line.time >= self._since


def _replica_of(reader: LogReader) -> str:
    return reader.label.partition(" rank ")[0]


def _join_tracebacks(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Make each traceback one line of several, which is merged and folded as a whole."""
    begun = None
    for line in lines:
        if begun and not line.is_first and line.order - begun.order <= _TRACEBACK_SECONDS:
            begun = begun._replace(text=f"{begun.text}\n{line.text}")
            if not _FRAME.match(line.text) or len(begun.text) > _MAX_TRACEBACK_CHARACTERS:
                yield begun
                begun = None
            continue
        if begun:
            yield begun
        begun = line if _TRACEBACK.search(line.text) else None
        if not begun:
            yield line
    if begun:
        yield begun


def _split(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    for line in lines:
        if "\n" in line.text:
            yield from (line._replace(text=text) for text in line.text.split("\n"))
        else:
            yield line
