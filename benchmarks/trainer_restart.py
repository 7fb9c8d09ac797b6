"""From a SIGKILL to the next step of a Trainer or Lightning job, beside torchrun and ft_launcher.

All three run two ranks of one script in one environment, and the peers look for a failure every
0.1 s. Each kill comes three steps after a checkpoint, once the job has settled.
"""

import os
import signal
import time
from typing import NamedTuple

from benchmarks.figures import local_site, peer_beside
from tests.site import ROOT, eventually
from tests.trainers.environment import FRAMEWORKS, with_frameworks

KILLS = 3
RANKS = 2
SCRIPT = ROOT / "benchmarks/programs/framework_job.py"
PATIENCE = 240
ELASTIC = f"--standalone --nproc-per-node={RANKS} --max-restarts=99 --monitor-interval=.1".split()


class Step(NamedTuple):
    pid: int
    number: int
    time: float


class Job:
    def __init__(self, site, who, framework):
        self.site, self.who, self.framework = site, who, framework
        self.python = FRAMEWORKS / "bin/python"

    def start(self):
        site, script = self.site, [str(SCRIPT), self.framework, str(self.site.folder)]
        if self.who == "meshctl":
            trainer = {"command": [str(self.python), *script]}
            config = site.config(mesh={"replicas": 1, "procs_per_host": RANKS}, trainer=trainer)
            site.cli("up", config, "--detach")
            return
        # With a shared store, torchrun's restarted ranks would find their old addresses in it.
        env = {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
        launcher = ["-m", "torch.distributed.run"]
        if self.who == "ft_launcher":
            env["PYTHONPATH"] = nvrx = peer_beside("nvrx", self.python)
            launcher = [nvrx / "bin/ft_launcher", "--ignore-missing-fault-tol-cfg"]
        with (site.folder / "output").open("w") as output:
            words = [*launcher, *ELASTIC, "--local-addr=127.0.0.1", *script]
            site.start(self.python, *words, env=env, stdout=output, stderr=output)

    def steps(self):
        """Of the last rank, which is the one that is killed."""
        path = self.site.folder / f"rank{RANKS - 1}.steps"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [Step(int(pid), int(n), float(at)) for pid, n, at in map(str.split, lines)]

    def wait_until_preloaded(self):
        """Lightning reads its rank as it is imported, and so has a template for each."""
        wanted = RANKS if self.framework == "lightning" else 1

        def templates():
            logs = self.site.run_dir().glob("logs/agent*.log")
            return sum(log.read_text().count("a template has made") for log in logs)

        eventually(lambda: templates() >= wanted, "the preloading", PATIENCE)

    def kill_and_measure(self):
        def has_just_saved():
            last = self.steps()[-1:]
            return last and last[0].number > 10 and last[0].number % 10 in (3, 4) and last[0]

        def next_step():
            return next((s for s in self.steps() if s.time > killed and s.pid != victim.pid), None)

        victim = eventually(has_just_saved, "a checkpoint", PATIENCE)
        killed = time.time()
        os.kill(victim.pid, signal.SIGKILL)
        back = eventually(next_step, "the next step", PATIENCE)
        assert back.number == victim.number // 10 * 10 + 1, "it did not resume from its checkpoint"
        eventually(lambda: self.steps()[-1].number > back.number + 5, "more steps", PATIENCE)
        return back.time - killed


def measure(figures, who, framework):
    with local_site() as site:
        job = Job(site, who, framework)
        job.start()
        if who == "meshctl":
            job.wait_until_preloaded()
        for _ in range(KILLS):
            figures.add(who, **{framework: job.kill_and_measure()})


def run(figures):
    with_frameworks()
    for framework, peers in {
        "trainer": ["torchrun", "ft_launcher"],
        "lightning": ["torchrun"],
    }.items():
        for who in ("meshctl", *peers):
            measure(figures, who, framework)
        for peer in peers:
            title = "SIGKILL to the next step, s"
            figures.show(title, ("meshctl", framework), (peer, framework), "0.3 or less")
