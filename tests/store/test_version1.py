"""tests/stored/1 holds what the first release wrote. It must never be edited."""

import json
import math
import shutil

import pytest

from meshctl.store import events as ev
from meshctl.store import history
from meshctl.store.journal import JournalReader
from tests.site import ROOT

STORED = ROOT / "tests" / "stored" / "1"
# As that release's own `status` gave them: state, exit status and each replica's restarts.
ENDS = {
    "demo": ("succeeded", 0, [0, 1]),
    "preempted": ("succeeded", 0, [1, 0]),
    "cancelled": ("stopped", 3, [0]),
    "crashing": ("failed", 1, [3]),
    "lost-hosts": ("stopped", 130, [3]),
    "time-limit": ("stopped", 3, [1]),
    "healed": ("succeeded", 0, [0]),
    "bad-port": ("succeeded", 0, [0]),
    "flapping": ("succeeded", 0, [0]),
}


def events_of(name, kind=ev.Event):
    journals = sorted(STORED.glob(f"runs/{name}/*/events.jsonl"))
    return [e for path in journals for e in JournalReader(path).read() if isinstance(e, kind)]


def without_additions(now, was):
    if isinstance(now, dict) and isinstance(was, dict) and was:
        return {key: without_additions(now[key], was[key]) for key in was.keys() & now.keys()}
    return now


def test_the_sample_has_every_kind_of_event_that_the_release_had():
    assert len({type(event) for event in events_of("*")}) == 40


@pytest.mark.parametrize("name", ENDS)
def test_a_run_opens_whole(local, name):
    shutil.copytree(STORED, local.home)
    stored = map(json.loads, (local.run_dir(name) / "events.jsonl").read_text().splitlines())
    for was, now in zip(stored, local.json("events", name)["events"], strict=True):
        assert without_additions(now, was) == was
    status = local.status(name)
    restarts = [replica["restarts"] for replica in status["replicas"]]
    assert (status["state"], status["exit_code"], restarts) == ENDS[name]
    assert status["state"] in local.cli("report", name).stdout


def test_causes_are_derived_from_its_sentences():
    ends = {event.outcome: event.kind for event in events_of("*", ev.JobEnded)}
    assert ends == {"PREEMPTED": "preempted", "COMPLETING": "cancelled", "CANCELLED": "cancelled"}
    losses = {event.kind for event in events_of("*", ev.HostLost)}
    assert losses == {"reclaimed", "silent", "agent-gone", "no-agent"}
    failures = {(f.kind, f.exit_code, f.error) for f in events_of("crashing", ev.ReplicaFailed)}
    assert failures == {
        ("signal", -9, ""),
        ("exit", 7, ""),
        ("hang", None, ""),
        ("exit", None, "ValueError: the loss is nan"),
    }


def test_logs_reports_and_host_history_open(local, monkeypatch):
    shutil.copytree(STORED, local.home)
    assert "was killed by SIGKILL" in local.cli("report", "demo").stdout
    assert "loss" in local.cli("logs", "demo").stdout
    code = "import meshctl; print(meshctl.attach('demo').report.transport)"
    assert local.run(local.python, "-c", code).stdout == "tcp\n"
    monkeypatch.setattr(history, "EXPIRY_SECONDS", math.inf)
    assert history.offences(local.home)["gpu07"][0].reason == "mlx5_0:1 is DOWN"
