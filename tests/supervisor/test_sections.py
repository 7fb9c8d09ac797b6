"""Heartbeats through collectors, in a run that is large enough to have them."""

import ctypes
import os
import signal
import socket
import time

import psutil
import pytest

from meshctl.supervisor import sections
from tests.crowd import crowd
from tests.site import frozen

PIDFD_OPEN, PIDFD_GETFD = 434, 438  # conda's Python lacks os.pidfd_open


def reset_connections_to(agent):
    syscall = ctypes.CDLL(None).syscall
    handle = syscall(PIDFD_OPEN, agent["agent_pid"], 0)
    for each in psutil.Process(agent["agent_pid"]).net_connections():
        if each.status == psutil.CONN_ESTABLISHED and each.laddr.port == agent["port"]:
            fd = syscall(PIDFD_GETFD, handle, each.fd, 0)
            with socket.socket(fileno=fd) as theirs:
                theirs.shutdown(socket.SHUT_RDWR)
    os.close(handle)


@pytest.mark.slow
def test_a_member_of_a_section_outlives_a_reset_of_its_connections(local):
    with crowd(local, sections.SIZE + 8, per_process=24, recovery={"host_timeout": 5}):
        last = local.events("host_joined")[-1]
        reset_connections_to(last)
        time.sleep(8)  # for the loss that must not come
        supervisor_log = (local.run_dir() / "logs" / "supervisor.local0.log").read_text()
        assert f"no heartbeat from {last['host']}" in supervisor_log
        assert local.events("host_lost") == []


@pytest.mark.slow
def test_a_silent_collector_costs_no_other_host(local):
    with crowd(local, 2 * sections.SIZE + 8, per_process=16) as run:
        joined = local.events("host_joined")
        collector = joined[sections.SIZE]["agent_pid"]
        silent = {event["host"] for event in joined if event["agent_pid"] == collector}
        with frozen(collector):
            local.wait_event("host_lost", count=len(silent))
            os.kill(collector, signal.SIGKILL)
        supervisor_log = (local.run_dir() / "logs" / "supervisor.local0.log").read_text()
        assert f"{joined[sections.SIZE]['host']} collects heartbeats no more" in supervisor_log
        assert {event["host"] for event in local.events("host_lost")} == silent

        os.kill(run.status().supervisor.pid, signal.SIGKILL)
        local.wait_event("supervisor_started", count=2)
        last = next(event for event in reversed(joined) if event["host"] not in silent)
        gone = {event["host"] for event in joined if event["agent_pid"] == last["agent_pid"]}
        with frozen(last["agent_pid"]):
            local.wait_event("host_lost", count=len(silent | gone))
            os.kill(last["agent_pid"], signal.SIGKILL)
        assert {event["host"] for event in local.events("host_lost")} == silent | gone
