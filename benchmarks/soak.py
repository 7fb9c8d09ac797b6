"""200 overlapping troubles in the SLURM lab. It fails if a step is lost or anything leaks."""

import contextlib

from tests.labs.clusters import SlurmLab
from tests.labs.disks import SharedDisk
from tests.supervisor.soak import Soak


def run(figures):
    with SlurmLab(6) as lab, contextlib.closing(lab.site()) as site, SharedDisk(site) as disk:
        try:
            soaked = Soak(site, disk, seed=1).run(200)
        except BaseException:
            print(site.story())
            raise
    for seconds in soaked.recoveries:
        figures.add("a round", s=seconds)
    for seconds in soaked.pauses:
        figures.add("a harmless round", s=seconds)
    figures.add("an agent", descriptors=soaked.descriptors)
    figures.show("From a round's end to full strength", ("a round", "s"))
    figures.show("Longest pause in training", ("a harmless round", "s"), target="under 1")
    figures.show("Most open files at the end", ("an agent", "descriptors"))
