"""A log's size cap, and reading across it."""

import pytest

from meshctl import log_file
from meshctl.store import logs

CAP = 1000


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_FILE_BYTES", CAP)
    return tmp_path / "w.log"


def write(path, numbers):
    for number in numbers:
        log_file.at(path).append(f"{number:99}\n".encode())
        assert log_file.flush(30)


def numbers_in(lines):
    return [int(line) for _, line in lines if line.startswith(" ")]


def follow(path):
    follower = logs.Follower()
    follower.add(path, "w")
    return follower


def test_the_newest_output_is_kept_and_the_loss_is_said(path):
    write(path, range(45))
    names = {"w.log", "w.log.1", ".w.log.times", ".w.log.1.times"}
    assert {file.name for file in path.parent.iterdir()} == names
    assert log_file.older(path).stat().st_size < CAP + 100
    lines = list(follow(path).rest())
    kept = numbers_in(lines)
    assert kept == list(range(kept[0], 45)) and kept[0] > 0
    assert "what came before that was dropped" in lines[0][1]
    assert len(logs.tail(path, 12).splitlines()) == 12


@pytest.mark.parametrize("between_reads", [1, 3, 7])
def test_a_follower_misses_and_repeats_nothing(path, between_reads):
    follower, seen = follow(path), []
    for first in range(0, 42, between_reads):
        write(path, range(first, first + between_reads))
        seen += [*follower.lines(), *follower.lines()]
    assert numbers_in(seen) == list(range(42))


def test_a_follower_that_is_overtaken_says_so(path):
    follower = follow(path)
    write(path, range(12))
    assert numbers_in(follower.rest()) == list(range(12))
    write(path, range(12, 60))
    lines = list(follower.rest())
    assert "rotated away" in lines[0][1]
    assert numbers_in(lines)[-1] == 59


def test_an_agents_own_log_is_rotated(local):
    setup = f'truncate -s {log_file.MAX_FILE_BYTES} "$MESHCTL_RUN_DIR/logs/agent.local0.log"'
    local.cli("up", local.config(setup=[setup], trainer={"command": "true"}))
    local.assert_nothing_left()
    said = (local.run_dir() / "logs" / "agent.local0.log").read_text()
    assert "older output went to agent.local0.log.1" in said
    assert "shutting down" in said
