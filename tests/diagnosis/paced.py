"""Running tests/programs/paced.py, and the truth about its steps."""

import shutil

from tests.site import PROGRAMS

ALARMS = ("stalled", "straggling", "loss_went_wrong", "replica_failed", "notice")


def config(site, arguments, *, hosts=2, procs=1, spares=0, **sections):
    shutil.copy(PROGRAMS / "paced.py", site.folder)
    mesh = {"hosts_per_replica": hosts, "procs_per_host": procs, "spares": spares}
    return site.config(mesh=mesh, trainer={"command": f"python paced.py {arguments}"}, **sections)


def steps(site, rank=0):
    """Each step that was taken, with its start and its end."""
    lines = (site.folder / f"steps.{rank}").read_text().splitlines()
    return [(int(step), float(began), float(end)) for step, began, end in map(str.split, lines)]


def kept_seconds(site):
    return sum({step: end - began for step, began, end in steps(site)}.values())


def step_at(site, when):
    return max(step for step, _, end in steps(site) if end <= when)


def alarms(site):
    return [event for event in site.events() if event["event"] in ALARMS]
