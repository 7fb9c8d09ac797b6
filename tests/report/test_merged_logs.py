"""Merging, folding and cutting logs whose times are given."""

import random
import time
from pathlib import Path

import pytest

from meshctl import log_times
from meshctl.log_times import TimedSpan
from meshctl.report.merged_logs import MergedLogs
from meshctl.report.restarts import Restarts
from meshctl.store import events as ev
from meshctl.store import runfolder

START = 1_700_000_000
TRACEBACK = "Traceback (most recent call last):"


class Run:
    def __init__(self, path):
        self.folder = runfolder.RunFolder(path)
        self.folder.logs.mkdir()
        self.restarts = Restarts(self.folder)

    def write(self, rank, *lines, host="h", timed=True):
        """Each line is (seconds, text)."""
        path, spans = self.folder.worker_log(0, rank, host), []
        with path.open("ab") as file:
            for seconds, text in lines:
                spans.append(TimedSpan(file.tell(), len(text) + 1, START + seconds, False))
                file.write(f"{text}\n".encode())
        if timed:
            log_times.record(path, spans)

    def merged(self, **options):
        merged = MergedLogs(self.restarts, **options)
        merged.add(runfolder.logs_of(self.folder, (), (), (), system=False))
        return merged

    def printed(self, **options):
        return shown(self.merged(**options).backlog())


def shown(lines):
    return [f"{line.label.removeprefix('replica 0 rank ')}: {line.text}" for line in lines]


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@pytest.fixture
def run(tmp_path):
    return Run(tmp_path)


def test_lines_fold_only_when_they_come_together(run):
    run.write(0, (0, "hi"), (0.1, "a"), (5, "c"), (9, "done"))
    run.write(1, (1, "hi"), (2, "b"), (20, "done"))
    assert run.printed() == ["0-1: hi", "0: a", "1: b", "0: c", "0: done", "1: done"]
    assert run.printed(since=START + 5) == ["0: c", "0: done", "1: done"]


def test_tracebacks_stay_whole_and_fold_whole(run):
    for rank, where in enumerate("aab"):
        lines = TRACEBACK, "  File main", f"  File {where}", "Error"
        run.write(rank, *((n / 10 + rank / 100, text) for n, text in enumerate(lines)))
    labels = [line.partition(":")[0] for line in run.printed()]
    assert labels == ["0-1"] * 4 + ["2"] * 4
    assert [line[0] for line in run.printed(fold=False)] == list("000011112222")


def test_nothing_folds_across_a_restart(run):
    run.write(0, (0, "hi"))
    run.write(1, (0.3, "hi"))
    failed = ev.ReplicaFailed(0, "exit", "h", 1, "exited with status 1")
    others = ev.ReplicaStarting(1, 1, time=START)
    run.restarts.apply([failed, others, ev.ReplicaStarting(0, 1, time=START + 0.2)])
    marker = "replica 0: --- restart 1: replica 0 rank 1 on h exited with status 1 ---"
    assert run.printed() == ["0: hi", marker, "1: hi"]


@pytest.mark.parametrize("timed", [True, False])
def test_a_rank_that_moves_reads_in_order(run, timed):
    for host, numbers in (("z", range(5000)), ("a", range(5000, 5010))):
        run.write(0, *((n, f"step {n}") for n in numbers), host=host, timed=timed)
        run.restarts.apply([ev.ReplicaStarted(0, [ev.Worker(0, host, 1)])])
    assert run.printed() == [f"0: step {n}" for n in range(5010)]


def test_since_leaves_a_log_without_times_whole(run):
    run.write(0, (0, "old"), timed=False)
    merged = run.merged(since=START + 5)
    assert [(line.text, line.time) for line in merged.backlog()] == [("old", None)]
    assert merged.untimed == 1


@pytest.mark.parametrize("seed", range(8))
def test_folding_loses_nothing_and_a_tail_is_the_end_of_the_whole(run, seed):
    dice, written = random.Random(seed), {}
    for rank in range(3):
        times = sorted(step + dice.random() for step in range(0, 900, 3) for _ in range(3))
        lines = [
            (t, f"{dice.choice(['x', 'y', rank])} {t // 3} {n % 3}") for n, t in enumerate(times)
        ]
        run.write(rank, *lines, timed=seed % 4 != 3 or rank > 0)
        written[str(rank)] = [text for _, text in lines]
    whole = [line.split(": ") for line in run.printed()]
    for rank, texts in written.items():
        assert [text for ranks, text in whole if rank in ranks.replace("0-2", "012")] == texts
    for options in ({}, {"fold": False}, {"since": START + 800}):
        whole = run.printed(**options)
        for count in (0, 1, 7, 300, 2000, 10**6):
            assert shown(run.merged(**options).tail(count)) == whole[max(0, len(whole) - count) :]


@pytest.mark.parametrize("timed", [True, False])
def test_tail_and_since_read_only_the_end(run, timed):
    for rank in range(2):
        run.write(rank, *((n, f"{rank} {n:400}") for n in range(30_000)), timed=timed)
    before = bytes_read()
    assert len(run.merged().tail(5)) == 5
    assert not timed or len(run.printed(since=START + 29_990)) == 20
    assert bytes_read() - before < 2 << 20


def test_a_follower_waits_a_moment_for_earlier_lines_but_not_for_a_wrong_clock(run):
    for rank in range(3):
        run.write(rank, (0, "old"))
    merged, now = run.merged(fold=False), time.time() - START
    assert not merged.tail(0)
    run.write(0, (now, "second"))
    run.write(2, (now + 1000, "from the future"))
    assert shown(merged.news()) == ["2: from the future"]
    run.write(1, (now - 0.1, "first"))
    assert shown(merged.rest()) == ["1: first", "0: second"]
