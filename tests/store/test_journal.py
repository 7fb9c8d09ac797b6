import math
import shutil

import pytest

from meshctl import ConfigError
from meshctl.store import events as ev
from meshctl.store import history
from meshctl.store.journal import Journal
from tests.site import ROOT


def messages(journal):
    return [event.message for event in journal.read()]


def test_a_torn_line_costs_only_itself(tmp_path):
    writer, reader = Journal(tmp_path / "j"), Journal(tmp_path / "j")
    writer.append(ev.Notice("one"))
    with writer.path.open("ab") as file:
        file.write(b'{"event":"notice","mess')
    assert messages(reader) == ["one"]
    writer.append(ev.Notice("two"))
    assert messages(reader) == ["two"]


def test_events_wait_out_a_full_disk(tmp_path):
    (tmp_path / "j").symlink_to("/dev/full")
    writer = Journal(tmp_path / "j")
    writer.append(ev.Notice("held"))
    assert writer.is_behind
    writer.path.unlink()
    writer.append(ev.Notice("next"))
    assert messages(Journal(writer.path)) == ["held", "next"]


def test_a_newer_format_is_refused_by_name(tmp_path):
    Journal(tmp_path / "j").append(ev.Created("x", version=ev.VERSION + 1))
    with pytest.raises(ConfigError, match="newer meshctl"):
        Journal(tmp_path / "j").read()


def test_a_version_1_home_opens_whole(local, monkeypatch):
    """tests/stored/1 holds what the first release wrote. It must never be edited."""
    shutil.copytree(ROOT / "tests" / "stored" / "1", local.home)
    lines = (local.run_dir("demo") / "events.jsonl").read_text().splitlines()

    assert len(local.json("events", "demo")["events"]) == len(lines)
    status = local.status("demo")
    assert (status["state"], [r["restarts"] for r in status["replicas"]]) == ("succeeded", [0, 1])
    assert "was killed by SIGKILL" in local.cli("report", "demo").stdout
    assert "loss" in local.cli("logs", "demo").stdout
    code = "import meshctl; print(meshctl.attach('demo').report.transport)"
    assert local.run(local.python, "-c", code).stdout == "tcp\n"
    monkeypatch.setattr(history, "EXPIRY_SECONDS", math.inf)
    assert history.offences(local.home)["gpu07"][0].reason == "mlx5_0:1 is DOWN"
