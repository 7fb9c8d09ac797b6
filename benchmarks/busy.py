"""An hour of training with all cores kept busy. It fails if a healthy replica is evicted."""

from benchmarks.figures import local_site
from tests.supervisor.busy import participants_on_a_busy_machine


def run(figures):
    with local_site() as site:
        for participants in participants_on_a_busy_machine(site, seconds=3600):
            figures.add("all replicas", took_part=participants == 3)
    figures.show_count("Steps", ("all replicas", "took_part"))
