import json
import sys

from meshctl import notify
from meshctl.config.load import load
from meshctl.store import events as ev
from meshctl.store.runfolder import RunFolder
from tests.site import eventually

HOSTILE = "$(touch hacked); `touch hacked`"
FAILS_ONCE = (
    "import os, sys\n"
    f"if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0': raise ValueError({HOSTILE!r})\n"
)


def pager(site):
    site.write("page.sh", '#!/bin/sh\n{ env; echo "$@"; } >> context\ncat >> pages\n').chmod(0o755)
    return "./page.sh"


def pages(site):
    path = site.folder / "pages"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def test_notable_events_come_on_stdin_alone(local):
    local.write("train.py", FAILS_ONCE)
    local.cli("up", local.config(trainer={"command": "python train.py"}, notify=pager(local)))
    failure, end = pages(local)
    assert (failure["event"], failure["run"], end["state"]) == (
        "replica_failed",
        "mesh",
        "succeeded",
    )
    assert HOSTILE in failure["message"]
    assert "hacked" not in (local.folder / "context").read_text()
    assert not (local.folder / "hacked").exists()


def test_a_command_that_hangs_holds_nothing_up(local):
    local.write("train.py", FAILS_ONCE)
    local.cli("up", local.config(trainer={"command": "python train.py"}, notify="sleep 1000"))
    local.assert_nothing_left()


def test_a_command_that_fails_is_told_of_once(local):
    command = [sys.executable, "-c", "import time; time.sleep(1000)"]
    local.cli("up", local.config(trainer={"command": command}, notify="false"), "-d")
    for starts in (1, 2):
        local.wait_event("replica_started", starts)
        local.cli("inject", "mesh", "kill")
    local.wait_event("replica_started", 3)
    local.cli("down", "mesh")
    (notice,) = local.events("notice")
    assert "exited with status 1" in notice["message"]


def test_a_wrong_path_is_told_before_the_run(local):
    said = local.cli("up", local.config(trainer={"command": "true"}, notify="./missing.sh")).stderr
    assert "./missing.sh is no executable file" in said


def test_an_end_without_a_supervisor_is_told_too(local):
    config = local.config(trainer={"command": "sleep 1000"}, notify=pager(local))
    up = local.start_cli("up", config)
    local.wait_event("replica_started")
    local.cli("inject", "mesh", "cancel-job", status=None)
    up.communicate(timeout=60)
    assert [page["state"] for page in pages(local) if page["event"] == "ended"] == ["stopped"]


def test_a_flood_is_counted_and_the_end_still_comes(local):
    notifier = notify.Notifier(load({"notify": pager(local)}), RunFolder(local.home / "a/b"), print)
    for number in range(10):
        notifier.tell(ev.HostLost(f"gpu{number}", "silent"))
    eventually(lambda: len(pages(local)) == 10)
    for _ in range(1000):
        notifier.tell(ev.HostLost("gpu99", "silent"))
    notifier.tell(ev.Ended("failed", 1))
    notifier.finish()
    assert [(page["event"], page["skipped"]) for page in pages(local)[10:]] == [("ended", 1000)]
