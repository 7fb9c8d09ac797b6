"""A launch without GPUs beside the last release's: `up` on four hosts, until it has exited."""

import compileall
import contextlib
import random
import tempfile
import time
from pathlib import Path

from benchmarks.figures import local_site
from tests.labs.clusters import SlurmLab
from tests.release import unpack
from tests.site import ROOT, eventually

ROUNDS = 20


def run(figures):
    with tempfile.TemporaryDirectory() as name:
        old = Path(name)
        old.chmod(0o755)
        assert unpack(old)
        compileall.compile_dir(old, quiet=1)
        with local_site() as site:
            _compare(figures, "local", site, ROOT, old)
        with SlurmLab(4, exports=[old]) as lab, contextlib.closing(lab.site()) as site:
            _compare(figures, "SLURM", site, lab.exported(ROOT), lab.exported(old))


def _compare(figures, where, site, new, old):
    config = site.config(mesh={"hosts_per_replica": 4}, trainer={"command": "true"})
    for _ in range(ROUNDS):
        for who, code in (("today", new), ("release", old)):
            began = time.perf_counter()
            site.cli("up", config, env={"PYTHONPATH": code, "CUDA_VISIBLE_DEVICES": ""})
            figures.add(who, **{where: time.perf_counter() - began})
            eventually(lambda: not site.processes() and not site.jobs(), "the run's end")
            time.sleep(random.random())  # out of step with the scheduler's one-second tick
    figures.show(f"up on four {where} hosts", ("today", where), ("release", where), "1.1 or less")
