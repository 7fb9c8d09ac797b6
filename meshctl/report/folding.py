"""Folding the identical lines that workers print."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from meshctl import hostlist

_WORKER = re.compile(r"replica (?P<replica>\d+) rank (?P<rank>\d+)")


class _Entry(NamedTuple):
    """The third "done" in one log is the same entry as the third "done" in another."""

    line: str
    occurrence: int


def fold(lines: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Merge a batch of (label, line), where the label names the log that the line is from.

    A line that one log repeats is given once, with a count. A line that several logs share is given
    once, with a label for them all. Between shared lines, each log's own lines stay together, so
    tracebacks stay whole.
    """
    waiting: dict[str, deque[_Entry]] = {}
    labels_of: dict[_Entry, list[str]] = {}
    for label, entry in _entries(lines):
        waiting.setdefault(label, deque()).append(entry)
        labels_of.setdefault(entry, []).append(label)

    shown: set[_Entry] = set()
    while waiting:
        # Advance each log to the next line that it shares with another.
        for label, entries in list(waiting.items()):
            while entries:
                entry = entries[0]
                if entry not in shown:
                    if len(labels_of[entry]) > 1:
                        break
                    yield label, entry.line
                entries.popleft()
            if not entries:
                del waiting[label]

        # A shared line is due once every log that has it has come to it.
        logs_at = Counter(entries[0] for entries in waiting.values())
        due = [entry for entry, logs in logs_at.items() if logs == len(labels_of[entry])]
        if not due:  # the logs disagree on the order, so the first log's order wins
            due = list(logs_at)[:1]
        for entry in due:
            shown.add(entry)
            yield _joint_label(labels_of[entry]), entry.line


def _entries(lines: Iterable[tuple[str, str]]) -> Iterator[tuple[str, _Entry]]:
    occurrences: Counter[tuple[str, str]] = Counter()
    for (label, line), repeats in itertools.groupby(lines):
        times = sum(1 for _ in repeats)
        if times > 1:
            line = f"{line} (x{times})"
        occurrences[label, line] += 1
        yield label, _Entry(line, occurrences[label, line])


def _joint_label(labels: list[str]) -> str:
    """`replica 0-1 rank 0-3` if the labels are each of those ranks in each of those replicas."""
    if len(labels) == 1:
        return labels[0]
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
