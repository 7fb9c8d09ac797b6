"""Folding the identical lines that workers print."""

import itertools
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator

from meshctl import hostlist

_WORKER = re.compile(r"replica (\d+) rank (\d+)")
_Key = tuple[str, int]  # a line, and which occurrence of it in a log


def fold(lines: Iterable[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Merge a batch of (label, line): repeats in one log get a count, twins a joint label.

    Between the lines that logs share, each log's own stay together, so tracebacks stay whole.
    """
    logs: dict[str, list[_Key]] = {}
    labels: dict[_Key, list[str]] = {}
    seen: Counter[tuple[str, str]] = Counter()
    for (label, line), run in itertools.groupby(lines):
        if (times := sum(1 for _ in run)) > 1:
            line = f"{line} (x{times})"
        seen[label, line] += 1
        logs.setdefault(label, []).append(key := (line, seen[label, line]))
        labels.setdefault(key, []).append(label)
    waiting = {label: deque(keys) for label, keys in logs.items()}
    shown: set[_Key] = set()
    while waiting:
        for label, keys in list(waiting.items()):
            while keys and (keys[0] in shown or len(labels[keys[0]]) == 1):
                if (key := keys.popleft()) not in shown:
                    yield label, key[0]
            if not keys:
                del waiting[label]
        heads = Counter(keys[0] for keys in waiting.values())
        reached = [key for key, count in heads.items() if count == len(labels[key])]
        for key in reached or list(heads)[:1]:  # the logs may disagree on the order
            shown.add(key)
            yield _joined(labels[key]), key[0]


def _joined(labels: list[str]) -> str:
    workers = [match.groups() for label in labels if (match := _WORKER.fullmatch(label))]
    replicas, ranks = {replica for replica, _ in workers}, {rank for _, rank in workers}
    if len(labels) == 1:
        return labels[0]
    if len(replicas) * len(ranks) != len(labels):
        return f"{labels[0]} and {len(labels) - 1} more"
    return f"replica {hostlist.fold(replicas).strip('[]')} rank {hostlist.fold(ranks).strip('[]')}"
