"""For how long the survivors stand still when a host loses its power, in the SLURM lab."""

import contextlib
import time

from tests.labs.clusters import SlurmLab
from tests.site import Training, supervisor_on

TRIES = 10
# Three replicas are on the first three hosts. The lighthouse prefers a spare to the supervisor's.
VICTIMS = {
    "a worker's host": ("node2", 1),
    "the supervisor's host": ("node1", 1),
    "the lighthouse's host": ("node4", 1),
    "the host of all three": ("node1", 0),
}


def measure(victim, spares):
    with SlurmLab(4) as lab, contextlib.closing(lab.site()) as site:
        mesh, setup = {"replicas": 3, "spares": spares}, supervisor_on("node1")
        training = Training(site, timeout=60, mesh=mesh, setup=setup).start()
        assert site.status()["lighthouse"]["host"] == ("node4" if spares else "node1")
        began = time.time()
        lab.power_off(victim)
        site.wait_event("host_lost")
        training.wait_full_strength()
        seconds = {"whole": time.time() - began, "stall": training.longest_pause(began)}
        training.assert_consistent()
        assert site.events("state_lost") == []
        return seconds


def run(figures, tries=TRIES):
    for who, (victim, spares) in VICTIMS.items():
        for _ in range(tries):
            figures.add(who, **measure(victim, spares))
        figures.show("Survivors' stall, s", (who, "stall"), target="11.5 or less at worst")
        figures.show("Power-off to full strength, s", (who, "whole"), target="18 or less")
