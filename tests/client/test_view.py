"""Looking at a run changes nothing."""

import time

import psutil
import pytest

import meshctl
from meshctl.client import requests
from meshctl.client.view import RunView
from meshctl.remote import protocol
from meshctl.store import runfolder


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_died_is_shown_as_ended_and_only_down_records_that(local):
    local.cli("up", local.config())
    processes = local.processes()
    for act in (psutil.Process.suspend, psutil.Process.kill):
        for process in processes:
            act(process)
    local.assert_nothing_left()
    before = contents(local.home)

    for command in ("ls", "status", "report", "events", "logs", "prune"):
        local.cli(command)
    local.cli("attach", status=3)
    seen = meshctl.attach().status()

    assert (seen.state, contents(local.home)) == ("failed", before)
    local.cli("down", "mesh")
    (ended,) = local.events("ended")
    assert (ended["cause"], ended["time"]) == (seen.cause, seen.ended_at)


def test_a_live_supervisors_error_is_not_taken_for_its_death(local, monkeypatch):
    local.cli("up", local.config())
    view = RunView(runfolder.find("mesh"))

    def refuse(*_):
        raise meshctl.SupervisionError("gpu07 is lost")

    monkeypatch.setattr(requests, "ask", refuse)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("it waits for a successor"))
    with pytest.raises(meshctl.SupervisionError, match="gpu07"):
        requests.ask_with_failover(view, protocol.Steps())
