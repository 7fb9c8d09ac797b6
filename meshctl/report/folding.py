"""Folding the identical lines that workers print."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator

from meshctl.allocators import hostlist

_WORKER = re.compile(r"replica (\d+) rank (\d+)")


def fold(lines: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Merge a batch of (label, line): repeats in one log get a count, twins a joint label."""
    labels: dict[tuple[str, int], list[str]] = {}
    position: dict[tuple[str, int], int] = {}
    seen: Counter[tuple[str, str]] = Counter()
    lengths: Counter[str] = Counter()
    for (label, line), run in itertools.groupby(lines):
        if (times := sum(1 for _ in run)) > 1:
            line = f"{line} (x{times})"
        seen[label, line] += 1
        lengths[label] += 1
        key = line, seen[label, line]
        labels.setdefault(key, []).append(label)
        position[key] = max(position.get(key, 0), lengths[label])
        lengths[label] = position[key]  # so that no log's own order changes
    for key in sorted(labels, key=position.__getitem__):
        yield _joined(labels[key]), key[0]


def _joined(labels: list[str]) -> str:
    workers = [match.groups() for label in labels if (match := _WORKER.fullmatch(label))]
    replicas, ranks = {replica for replica, _ in workers}, {rank for _, rank in workers}
    if len(labels) == 1:
        return labels[0]
    if len(replicas) * len(ranks) != len(labels):
        return f"{labels[0]} and {len(labels) - 1} more"
    return f"replica {hostlist.fold(replicas).strip('[]')} rank {hostlist.fold(ranks).strip('[]')}"
