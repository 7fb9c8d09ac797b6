"""The index beside a log, as the writer keeps it and a reader uses it."""

import time

import pytest

from meshctl import log_file, log_times
from meshctl.log_times import TimedSpan
from meshctl.store.log_reader import LogReader


@pytest.fixture
def path(tmp_path):
    return tmp_path / "w.log"


def write(path, data, **options):
    """Returns the times between which it was appended."""
    before = time.time()
    log_file.at(path).append(data, **options)
    after = time.time()
    assert log_file.flush(30)
    return before, after


def read(path, chunk=64):
    reader = LogReader(path, "w")
    lines = reader.read(chunk)
    while reader.unread:
        lines += reader.read(chunk)
    return lines + reader.unfinished()


def test_times_follow_their_lines_through_a_rotation(path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_FILE_BYTES", 1000)
    times = [write(path, b"%99d\n" % number) for number in range(15)]
    lines = [line for line in read(path) if "meshctl" not in line.text]
    assert log_file.older(path).exists()
    assert [int(line.text) for line in lines] == list(range(15))
    assert all(low <= line.time <= high for line, (low, high) in zip(lines, times, strict=True))


def test_a_new_process_begins_a_line_and_the_log_stays_raw(path):
    write(path, b"\r10%\r20%", is_first=True)
    write(path, b"hello\n", is_first=True)
    assert [line.text for line in read(path)] == ["20%", "hello"]
    assert path.read_bytes() == b"\r10%\r20%hello\n"


def test_output_keeps_its_time_while_the_disk_is_full(path):
    path.symlink_to("/dev/full")
    before = time.time()
    log_file.at(path).append(b"one\n")
    after = time.time()
    assert not log_file.flush(0.1)
    path.unlink()
    assert log_file.flush(30)
    (line,) = read(path)
    assert before <= line.time <= after


@pytest.mark.parametrize(
    ("damage", "timed"),
    [
        (lambda data: data[:-5], "1 2 4"),
        (lambda data: data[:34] + bytes(17) + data[51:], "1 3 4"),
        (lambda data: data[:7], "4"),
        (lambda data: data.replace(b"v1", b"v9"), "4"),
    ],
)
def test_damage_costs_only_its_own_times(path, damage, timed):
    for number in (1, 2, 3):
        write(path, b"%d\n" % number)
    index = log_times.index_of(path)
    index.write_bytes(damage(index.read_bytes()))
    write(path, b"4\n")
    for chunk in (1, 64):
        assert [line.text for line in read(path, chunk)] == ["1", "2", "3", "4"]
        assert [line.text for line in read(path, chunk) if line.time] == timed.split()


@pytest.mark.parametrize("target", ["/dev/full", "/missing/folder"])
def test_an_index_that_cannot_be_written_loses_no_output(path, target):
    log_times.index_of(path).symlink_to(target)
    write(path, b"one\n")
    assert [(line.text, line.time) for line in read(path)] == [("one", None)]


def test_the_index_of_a_deleted_log_is_not_applied_to_the_next(path):
    write(path, b"old\n")
    path.unlink()
    before, _ = write(path, b"new\n")
    assert read(path)[0].time >= before


def test_a_year_of_steady_output_has_a_small_index(path, monkeypatch):
    monkeypatch.setattr(log_times, "_STORED_PER_DOUBLING", 16)
    monkeypatch.setattr(log_times, "_CROWDED", 64)
    start = time.time()
    for day in range(365):
        hours = range(24 * day, 24 * day + 24)
        log_times.record(path, [TimedSpan(hour, 1, start + 3600 * hour, False) for hour in hours])
    with log_times.open_index(path) as index:
        assert index.count < 30 * 16
