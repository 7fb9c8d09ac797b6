"""A hundred seeded faults in the SLURM lab. It fails if a step is lost or anything leaks."""

import contextlib

from tests.labs.clusters import SlurmLab
from tests.supervisor.soak import soak


def run(figures):
    with SlurmLab(6) as lab, contextlib.closing(lab.site()) as site:
        try:
            took, descriptors = soak(site, 100, seed=1)
        except BaseException:
            print(site.story())
            raise
    for seconds in took:
        figures.add("a fault", s=seconds)
    figures.add("an agent", descriptors=descriptors)
    figures.show("From `inject` to full strength", ("a fault", "s"))
    figures.show("Most open files at the end", ("an agent", "descriptors"))
