"""The time that one training loses to the same faults under meshctl, torchrun and ft_launcher.

Only the script's own records count. A step is useful once, in the share of the workers that took
it. What is lost is the time that passed, less that of the useful steps at the undisturbed pace.
"""

import contextlib
import json
import os
import random
import signal
import time
from typing import NamedTuple

from benchmarks import launchers
from benchmarks.figures import PEERS
from benchmarks.launchers import WORKERS
from tests.labs.clusters import SlurmLab
from tests.labs.disks import SharedDisk
from tests.site import eventually

SEED = 1
NODES = 10  # room for a second allocation, and for replacements
FAULTS = [*["kill"] * 3, "hang_in_data", "hang_in_compute", "straggler", "disk_stall"]
LAST_FAULTS = ["time_limit", "lost_host"]  # SLURM changes no limit of a job that has lost a node
SLOW_SECONDS, STALL_SECONDS, NOTICE_SECONDS = 30, 10, 70
CALM_STEPS, PACE_STEPS = 30, 150
PATIENCE = 180


class Step(NamedTuple):
    time: float
    number: int
    workers: int
    host: str
    pid: int


class Records:
    def __init__(self, folder):
        self.folder, self._steps, self._read = folder, [], {}

    def steps(self):
        for path in self.folder.glob("*.jsonl"):
            with path.open() as file:
                file.seek(done := self._read.get(path, 0))
                lines = file.read().split("\n")[:-1]
            self._read[path] = done + sum(len(line) + 1 for line in lines)
            self._steps += (Step(*json.loads(line)) for line in lines)
        self._steps.sort()
        return self._steps

    def calm(self, count, since):
        """Waits until all workers have taken so many new steps in a row. Returns the last's."""
        reached = max((step.number for step in self.steps() if step.time < since), default=0)

        def latest():
            time.sleep(0.2)  # the trainers need the cores
            last = self.steps()[-count * WORKERS :]
            is_new = all(s.time > since and s.number > reached for s in last)
            is_whole = all(s.workers == WORKERS for s in last)
            workers = {(s.host, s.pid): s for s in last}
            is_long = len(last) == count * WORKERS
            return is_new and is_whole and is_long and len(workers) == WORKERS and workers

        return list(eventually(latest, "undisturbed steps", PATIENCE).values())

    def useful(self, until):
        taken = {step.number: step.workers for step in self.steps() if step.time <= until}
        return sum(taken.values()) / WORKERS


class Faults:
    """Each method returns when its fault has happened, or is over."""

    def __init__(self, site, disk, records):
        self._site, self._disk, self._orders = site, disk, records.folder

    def kill(self, victim):
        os.kill(self._site.lab.pid_on(victim.host, victim.pid), signal.SIGKILL)

    def hang_in_data(self, victim):
        self._hang(self._orders / f"hang-in-data.{victim.host}")

    def hang_in_compute(self, victim):
        self._hang(self._orders / f"hang-in-compute.{victim.host}")

    def _hang(self, order):
        order.touch()
        eventually(lambda: not order.exists(), "the hang")

    def lost_host(self, victim):
        self._site.lab.power_off(victim.host)

    def straggler(self, victim):
        (order := self._orders / f"slow.{victim.host}").touch()
        time.sleep(SLOW_SECONDS)
        order.unlink()

    def disk_stall(self, _):
        with self._disk.stalled():
            time.sleep(STALL_SECONDS)

    def time_limit(self, _):
        running = self._site.run("squeue", "-ht", "running", "-o", "%i").stdout.split()
        for job in running:
            end = f"EndTime=now+{NOTICE_SECONDS}"
            self._site.lab("exec", "--root", "scontrol", "update", f"job={job}", end)
        eventually(lambda: time.sleep(2) or not {*running} & {*self._site.jobs()}, "the end", 240)


def lost_to_each_fault(site, disk, launcher, kind):
    records, chance = Records(site.folder / "records"), random.Random(SEED)
    site.run("mkdir", records.folder)
    print(launchers.start(site, launcher, kind, records.folder), flush=True)
    faults = Faults(site, disk, records)

    def mark(count=CALM_STEPS):
        workers = records.calm(count, time.time())
        at = max(step.time for step in workers)
        return at, records.useful(at), workers

    first, (began, done, workers) = mark(PACE_STEPS), mark(PACE_STEPS)
    pace = (began - first[0]) / (done - first[1])
    yield "pace", pace
    for turn, fault in enumerate([*chance.sample(FAULTS, len(FAULTS)), *LAST_FAULTS]):
        spared = launchers.head_hosts(site, launcher)
        victims = sorted((s for s in workers if s.host not in spared), key=lambda s: s.host)
        moment = chance.randrange(20)
        # Each launcher is hit as long after a checkpoint.
        eventually(lambda at=moment: records.steps()[-1].number % 20 == at, "the moment")
        getattr(faults, fault)(victims[turn % len(victims)])
        ended, useful, workers = mark()
        yield fault, ended - began - (useful - done) * pace
        began, done = ended, useful


def measure(figures, launcher, kind):
    who, total = f"{launcher} {kind}", 0
    print(f"-- {who}", flush=True)
    with (
        SlurmLab(NODES, exports=[PEERS]) as lab,
        contextlib.closing(lab.site()) as site,
        SharedDisk(site) as disk,
    ):
        for name, seconds in lost_to_each_fault(site, disk, launcher, kind):
            print(f"    {name:<16} {seconds:7.3f} s", flush=True)
            figures.add(who, **{name: seconds})
            total += seconds * (name != "pace")
    figures.add(who, lost=total)


def run(figures):
    PEERS.mkdir(exist_ok=True)
    for kind in ("ddp", "torchft"):
        for launcher in launchers.NAMES:
            measure(figures, launcher, kind)
        for peer in launchers.NAMES[1:]:
            ours, theirs = (f"meshctl {kind}", "lost"), (f"{peer} {kind}", "lost")
            figures.show("Time lost to all faults, s", ours, theirs, "0.25 or less")
