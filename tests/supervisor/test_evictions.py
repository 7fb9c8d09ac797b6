"""The quorum goes on at once without a host that is cut off, and never without a slow one."""

import contextlib
import os
import sys
import time

import pytest

from tests.site import Training, eventually, frozen, supervisor_on

HOUR = 3600


def evictions(site):
    return [e["message"] for e in site.events("notice") if "goes on without" in e["message"]]


def test_the_others_go_on_before_a_host_is_lost_and_it_heals_when_it_is_back(slurm):
    recovery, mesh = {"host_timeout": 20}, {"replicas": 3, "spares": 0}
    setup = supervisor_on("node1")
    training = Training(slurm, timeout=HOUR, mesh=mesh, recovery=recovery, setup=setup).start()
    victim, other = sorted(slurm.status()["workers"], key=lambda w: w["host"] == "node1")[:2]

    for _ in range(2):
        with slurm.lab.unplugged(victim["host"]):
            eventually(lambda: training.commits(other["replica"])[-1]["participants"] == 2)
        training.wait_full_strength()

    (message,) = set(evictions(slurm))
    assert f"replica {victim['replica']}, as most voters cannot reach {victim['host']}" in message
    assert slurm.events("host_lost") == slurm.events("replica_failed") == []
    assert {event["source"] for event in slurm.events("replica_joined")} == {"torchft"}
    training.finish()


def test_a_new_supervisor_frees_those_who_wait_for_the_last_ones_host(slurm):
    recovery, mesh = {"host_timeout": 4}, {"replicas": 3, "spares": 1}
    setup = supervisor_on("node1")
    training = Training(slurm, timeout=HOUR, mesh=mesh, recovery=recovery, setup=setup).start()
    training.train_for(1)
    slurm.lab.power_off("node1")
    slurm.wait_event("host_lost")
    training.wait_full_strength()
    training.finish()


@pytest.mark.slow
@pytest.mark.parametrize("seconds", [10, pytest.param(HOUR, marks=pytest.mark.long)])
@pytest.mark.timeout(2 * HOUR)
def test_nobody_is_left_out_on_a_busy_machine(local, seconds):
    training = Training(local, timeout=60, mesh={"replicas": 3}).start()
    first = len(training.commits(0))

    with contextlib.ExitStack() as stack:
        for _ in os.sched_getaffinity(0):
            stack.callback(local.start(sys.executable, "-c", "while True: pass").kill)
        with frozen(local.status()["hosts"][-1]["agent_pid"]):
            time.sleep(3)  # its heartbeat is late, and the others wait for its relay
        training.train_for(seconds)

    assert evictions(local) == local.events("replica_behind") == []
    assert {commit["participants"] for commit in training.commits(0)[first:]} == {3}
    training.finish()
