"""`logs`, on real runs."""

import shutil
from datetime import datetime

import pytest

from meshctl.cli.logs import moment
from meshctl.errors import ConfigError
from tests.site import ROOT, eventually

NOW = datetime(2026, 3, 10, 12, 30)
TURNS = """
import os, pathlib, time
rank = int(os.environ["RANK"])
for turn in range(rank, 4, 2):
    while turn and not pathlib.Path(f"turn{turn - 1}").exists():
        time.sleep(0.01)
    time.sleep(0.05)
    print("turn", turn)
    pathlib.Path(f"turn{turn}").touch()
"""
DIES_ONCE = """
import os, sys
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    print("\\r10%\\r20%", end="")
    sys.exit(3)
print("back")
"""


def test_ranks_are_merged_by_time_and_a_timestamp_works_as_since(local):
    local.write("turns.py", TURNS)
    config = local.config(mesh={"procs_per_host": 2}, trainer={"command": "python turns.py"})
    local.cli("up", config)
    expected = [f"[replica 0 rank {turn % 2}] turn {turn}" for turn in range(4)]
    stamped = [line.split(" ", 1) for line in local.cli("logs", "--timestamps").stdout.splitlines()]
    assert [line for _, line in stamped] == expected
    assert local.cli("logs", "--since", stamped[2][0]).stdout.splitlines() == expected[2:]
    assert local.cli("logs", "--tail", "1").stdout.splitlines() == expected[3:]
    ours = local.cli("logs", "--system", "--no-fold", "--timestamps").stdout.splitlines()
    times = [line.split()[0] for line in ours if not line.startswith("-")]
    assert len(times) > 10 and times == sorted(times)


def test_a_restart_is_marked_between_a_dead_workers_last_line_and_the_next(local):
    local.write("dies.py", DIES_ONCE)
    up = local.cli("up", local.config(trainer={"command": "python dies.py"}))
    assert local.cli("logs").stdout.splitlines() == [
        "[replica 0 rank 0] 20%",
        "[replica 0] --- restart 1: replica 0 rank 0 on local0 exited with status 3 ---",
        "[replica 0 rank 0] back",
    ]
    assert up.stdout.splitlines() == ["[replica 0 rank 0] 20%", "[replica 0 rank 0] back"]
    assert "--- restart" not in local.cli("logs", "--system").stdout


def test_following_goes_on_from_the_tail_and_through_a_restart(local):
    script = "echo one; echo two; until [ -e go ]; do sleep 0.05; done; rm go; printf cut; exit 1"
    local.cli("up", local.config(trainer={"command": ["sh", "-c", script]}), "--detach")
    eventually(lambda: "two" in local.cli("logs").stdout)
    follower = local.start_cli("logs", "-f", "--tail", "1", "--since", "1h", "--timestamps")
    said = (line.split("] ", 1)[1].strip() for line in follower.stdout)
    assert next(said) == "two"
    local.write("go", "")
    assert [next(said)[:13] for _ in range(4)] == ["cut", "--- restart 1", "one", "two"]
    local.cli("down", "mesh")
    assert list(said) == []


def test_an_older_releases_logs_print_whole_and_without_times(local):
    shutil.copytree(ROOT / "tests" / "stored" / "1", local.home)
    whole = local.cli("logs", "demo", "--no-fold").stdout.splitlines()
    done = local.cli("logs", "demo", "--no-fold", "--timestamps", "--since", "1s")
    untimed = [line.lstrip("- ") for line in done.stdout.splitlines() if line.startswith("- ")]
    assert untimed == [line for line in whole if "--- restart" not in line] != []
    assert "does not apply to 2 logs without times" in done.stderr


@pytest.mark.parametrize(
    ("words", "then"),
    [
        ("1h30m", datetime(2026, 3, 10, 11)),
        ("9:05", datetime(2026, 3, 10, 9, 5)),
        ("14:05:30", datetime(2026, 3, 9, 14, 5, 30)),
        ("2026-01-31", datetime(2026, 1, 31)),
        ("2026-01-31 14:05", datetime(2026, 1, 31, 14, 5)),
        ("2026-01-31T14:05Z", datetime.fromisoformat("2026-01-31T15:05+01:00")),
    ],
)
def test_since(words, then):
    assert moment(words, NOW) == then.timestamp()


@pytest.mark.parametrize("words", ["", "1405", "25:00", "yesterday", "-5m", "2026-13-01"])
def test_a_bad_since_names_the_forms(words):
    with pytest.raises(ConfigError, match=r"such as 10m.*such as 14:05"):
        moment(words, NOW)


def test_up_does_not_cut_a_line_in_two_when_another_replica_ends(local):
    script = """
        if [ {replica} = 0 ]; then printf half; until [ -e go ]; do sleep 0.05; done; echo ' a line'
        else until [ -e end ]; do sleep 0.05; done; printf 'last words'; fi
    """
    config = local.config(mesh={"replicas": 2}, trainer={"command": ["sh", "-c", script]})
    up = local.start_cli("up", config)
    eventually(lambda: "half" in local.cli("logs", status=None).stdout)
    local.write("end", "")
    assert up.stdout.readline() == "[replica 1 rank 0] last words\n"
    local.write("go", "")
    assert up.stdout.read() == "[replica 0 rank 0] half a line\n"
