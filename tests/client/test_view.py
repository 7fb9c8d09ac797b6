"""Looking at a run changes nothing."""

import shutil
import signal
import time
import types

import pytest

import meshctl
from meshctl.client import requests
from meshctl.client.view import RunView
from meshctl.remote import protocol
from meshctl.store import runfolder
from tests.site import eventually, send


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_run_that_died_is_shown_as_ended_and_only_down_records_that(local):
    local.cli("up", local.config())
    processes = local.processes()
    send(signal.SIGSTOP, processes)
    send(signal.SIGKILL, processes)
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
    clock = types.SimpleNamespace(monotonic=time.monotonic, sleep=lambda _: pytest.fail("it waits"))
    monkeypatch.setattr(requests, "time", clock)
    with pytest.raises(meshctl.SupervisionError, match="gpu07"):
        requests.ask_with_failover(view, protocol.Steps())


def test_ls_leaves_out_old_runs_that_have_ended_and_says_so(local):
    local.cli("up", local.config("live"))
    local.cli("up", "--set", "name=short", "--", "true")
    ended = local.run_dir("short")
    eventually((ended / "ended").exists)
    for number in range(102):
        shutil.copytree(ended, ended.with_name(f"{ended.name}{number:03}"))

    listed = local.cli("ls")
    names = [line.split()[6] for line in listed.stdout.splitlines()[1:]]
    assert (len(names), names[0], names[-1]) == (101, "live", "short")
    assert "`meshctl ls --all` adds 3 older runs" in listed.stderr
    assert len(local.cli("ls", "--all").stdout.splitlines()[1:]) == 104
    assert len(local.json("ls")["runs"]) == 104
    assert local.status(f"short/{ended.name}")["run_dir"] == str(ended)
