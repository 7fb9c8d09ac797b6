"""Folding the identical lines that workers print."""

import bisect
import math
import re
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from meshctl import hostlist
from meshctl.store.log_reader import LogLine

WINDOW_SECONDS = 2  # within which identical lines fold
_DISORDER_SECONDS = 0.5  # by which a line may be given early, so that a later one of its log folds
_REPEATS_SECONDS = 10  # a count ends at each multiple, so it is the same wherever reading began
_MAX_HELD_BYTES, _OVERHEAD_BYTES = 64 << 20, 500
_WORKER = re.compile(r"replica (?P<replica>\d+) rank (?P<rank>\d+)")


def count_repeats(lines: Iterable[LogLine]) -> Iterator[LogLine]:
    """Give a line that one process repeats once, with a count."""
    first, count, latest = None, 0, 0.0
    for line in lines:
        if first and line.text == first.text and _goes_on(line, latest):
            count += 1
        else:
            if first:
                yield _counted(first, count)
            first, count = line, 1
        latest = line.order
    if first:
        yield _counted(first, count)


def _goes_on(line: LogLine, latest: float) -> bool:
    in_same_period = line.order // _REPEATS_SECONDS == latest // _REPEATS_SECONDS
    return in_same_period and line.order - latest <= WINDOW_SECONDS and not line.is_first


def _counted(line: LogLine, count: int) -> LogLine:
    return line if count == 1 else line._replace(text=f"{line.text} (x{count})")


@dataclass(eq=False, slots=True)
class _SharedLine:
    first: LogLine
    labels: set[str] = field(default_factory=set)
    unshown: dict[str, LogLine] = field(default_factory=dict)  # by label


class Folder:
    """Takes lines in time order, and gives those that logs share once, with a label for them all.

    A shared line stands where it first came. Each log's lines keep their order.
    """

    def __init__(self) -> None:
        self._held: deque[_SharedLine] = deque()
        self._held_bytes = 0
        self._by_text: dict[str, list[_SharedLine]] = {}  # those that another log may still join
        self._by_label: defaultdict[str, deque[_SharedLine]] = defaultdict(deque)
        self._reached: dict[str, float] = {}  # by label, the order of its latest line

    def add(self, line: LogLine) -> list[LogLine]:
        """Returns the lines that nothing can fold with any more."""
        done, label = self.release(line.order - WINDOW_SECONDS), line.label
        reached = self._reached.get(label, -math.inf)

        def can_join(shared: _SharedLine) -> bool:
            return label not in shared.labels and shared.first.order >= reached - _DISORDER_SECONDS

        same = self._by_text.setdefault(line.text, [])
        place = bisect.bisect_left(same, True, key=can_join)
        if place == len(same):
            same.append(_SharedLine(line))
            self._held.append(same[place])
        shared = same[place]
        shared.labels.add(label)
        shared.unshown[label] = line
        self._by_label[label].append(shared)
        self._reached[label] = max(reached, shared.first.order)
        self._held_bytes += _size(line)
        return done

    def release(self, before: float = math.inf, *, or_after: float = math.inf) -> list[LogLine]:
        """Return the held lines that came before `before`, as no more logs are to share them.

        Those stamped after `or_after` go too, as their host's clock is ahead. So do the oldest,
        while too much is held.
        """
        done = []
        while self._held:
            oldest = self._held[0]
            if before <= oldest.first.order <= or_after and self._held_bytes <= _MAX_HELD_BYTES:
                break
            self._held.popleft()
            for label in list(oldest.unshown):
                while (earlier := self._by_label[label][0]) is not oldest:
                    done.append(self._show(earlier))
            if oldest.unshown:
                done.append(self._show(oldest))
        return done

    def _show(self, shared: _SharedLine) -> LogLine:
        """Take the line out for those of its logs that have no earlier line still held."""
        text = shared.first.text
        if len(shared.unshown) == len(shared.labels):
            self._by_text[text].remove(shared)
            if not self._by_text[text]:
                del self._by_text[text]
        labels = [label for label in shared.unshown if self._by_label[label][0] is shared]
        line = shared.unshown[labels[0]]
        for label in labels:
            self._by_label[label].popleft()
            del shared.unshown[label]
        self._held_bytes -= _size(line) * len(labels)
        return line if len(labels) == 1 else line._replace(label=_joint_label(labels))


def _size(line: LogLine) -> int:
    return len(line.text) + _OVERHEAD_BYTES


def _joint_label(labels: list[str]) -> str:
    """`replica 0-1 rank 0-3` if the labels are each of those ranks in each of those replicas."""
    replicas, ranks = set(), set()
    for label in labels:
        if worker := _WORKER.fullmatch(label):
            replicas.add(worker["replica"])
            ranks.add(worker["rank"])
    if len(replicas) * len(ranks) != len(labels):
        return f"{labels[0]} and {len(labels) - 1} more"
    return f"replica {_ranges(replicas)} rank {_ranges(ranks)}"


def _ranges(numbers: Iterable[str]) -> str:
    return hostlist.fold(numbers).strip("[]")
