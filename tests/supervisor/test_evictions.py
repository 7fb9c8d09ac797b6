"""The quorum goes on at once without a host that is cut off, and never without a slow one."""

import pytest

from tests.site import Training, eventually, supervisor_on
from tests.supervisor.busy import evictions, participants_on_a_busy_machine

HOUR = 3600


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


@pytest.mark.long
def test_a_new_supervisor_frees_those_who_wait_for_the_last_ones_host(slurm):
    recovery, mesh = {"host_timeout": 4}, {"replicas": 3, "spares": 1}
    setup = supervisor_on("node1")
    training = Training(slurm, timeout=HOUR, mesh=mesh, recovery=recovery, setup=setup).start()
    training.train_for(1)
    slurm.lab.power_off("node1")
    slurm.wait_event("host_lost")
    training.wait_full_strength()
    training.finish()


@pytest.mark.long
def test_nobody_is_left_out_on_a_busy_machine(local):
    assert set(participants_on_a_busy_machine(local, seconds=10)) == {3}
