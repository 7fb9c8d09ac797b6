"""From a killed worker back to full strength, beside torchrun."""

import contextlib

from benchmarks import baseline_torchrun
from benchmarks.figures import local_site, peer_environment

KILLS = 6


class UnderMeshctl(baseline_torchrun.Job):
    def __init__(self, args, site):
        super().__init__(args)
        self.site = site

    def start(self):
        trainer = {"command": ["python", *self.script]}
        mesh, recovery = {"replicas": self.args.replicas}, {"max_restarts": 100}  # as torchrun has
        config = self.site.config(mesh=mesh, trainer=trainer, recovery=recovery)
        self.site.cli("up", config, "--detach")
        self.wait_full()

    def stop(self):
        self.site.cli("down", "mesh")


@contextlib.contextmanager
def job(who, *, replicas=3, heartbeat=1000):
    """With `heartbeat` None, torchrun's lighthouse keeps all of torchft's defaults."""
    with local_site() as site:
        tuning = [f"--heartbeat-ms={heartbeat}", "--tick-ms=20"] if heartbeat else []
        flags = [str(site.folder / "out"), f"--replicas={replicas}", *tuning]
        args = baseline_torchrun.parser().parse_args(flags)
        baseline_torchrun.BIN = peer_environment("torch") / "bin"
        yield UnderMeshctl(args, site) if who == "meshctl" else baseline_torchrun.Job(args)


def run(figures):
    contenders = {
        "meshctl": ("meshctl", 1000),
        "torchrun": ("torchrun", 1000),
        "torchft's defaults": ("torchrun", None),
    }
    for _ in range(2):
        for name, (who, heartbeat) in contenders.items():
            with job(who, heartbeat=heartbeat) as running:
                try:
                    running.start()
                    for kill in range(KILLS):
                        figures.add(name, **running.kill_and_measure(kill % 3))
                finally:
                    running.stop()
                assert running.diverged_steps() == 0
    rejoin = "SIGKILL to the victim's next commit, s"
    figures.show(rejoin, ("meshctl", "rejoin"), ("torchrun", "rejoin"), "0.1 or less")
    figures.show(
        "Survivors' stall, s", ("meshctl", "stall"), ("torchft's defaults", "stall"), "0.3 or less"
    )
    for phase in ("detect", "manager", "quorum", "first_commit"):
        figures.show(f"Part of the rejoin, up to: {phase}", ("meshctl", phase))
    many_kills(figures)


def many_kills(figures, kills=100):
    with job("meshctl") as running:
        try:
            running.start()
            for kill in range(kills):
                figures.add("many kills", **running.kill_and_measure(kill % 3))
        finally:
            running.stop()
        assert running.diverged_steps() == 0
    figures.show(
        "Rejoin, s", ("many kills", "rejoin"), target="the worst within 3 times the median"
    )
