"""From a fault back to full strength, beside torchrun."""

import contextlib
import time

from benchmarks import baseline_torchrun
from benchmarks.figures import local_site, peer_environment
from tests.labs.clusters import SlurmLab
from tests.site import Training, supervisor_on

KILLS = 3


class UnderMeshctl(baseline_torchrun.Job):
    def __init__(self, args, site):
        super().__init__(args)
        self.site = site

    def start(self):
        beat = self.args.heartbeat_ms
        sections = {
            "mesh": {"replicas": self.args.replicas},
            "trainer": {"command": ["python", *self.script]},
        }
        config = self.site.config(**sections, lighthouse={"heartbeat_timeout": f"{beat}ms"})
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
        "meshctl at 300ms": ("meshctl", 300),
        "torchft's defaults": ("torchrun", None),
    }
    for _ in range(2):
        for name, (who, heartbeat) in contenders.items():
            with job(who, heartbeat=heartbeat) as running:
                try:
                    running.start()
                    for victim in range(KILLS):
                        figures.add(name, **running.kill_and_measure(victim))
                finally:
                    running.stop()
                assert running.diverged_steps() == 0
    rejoin = "SIGKILL to the victim's next commit, s"
    figures.show(rejoin, ("meshctl", "rejoin"), ("torchrun", "rejoin"), "0.1 or less")
    figures.show(rejoin, ("meshctl at 300ms", "rejoin"), ("torchrun", "rejoin"), "0.15")
    figures.show(
        "Survivors' stall, s", ("meshctl", "stall"), ("torchft's defaults", "stall"), "0.3 or less"
    )
    for phase in ("detect", "manager", "quorum", "first_commit"):
        figures.show(f"Part of the rejoin, up to: {phase}", ("meshctl", phase))

    many_kills(figures)
    power_offs(figures)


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


def power_offs(figures, tries=2):
    for seat in (False, True) * tries:
        with SlurmLab(4) as lab, contextlib.closing(lab.site()) as site:
            setup = supervisor_on("node1")
            training = Training(site, timeout=60, mesh={"spares": 1}, setup=setup).start()
            began = time.time()
            lab.power_off("node1" if seat else "node2")
            site.wait_event("host_lost")
            training.wait_full_strength()
            who = "the supervisor's host" if seat else "a worker's host"
            figures.add(who, s=time.time() - began, stall=training.longest_pause(began))
            training.assert_consistent()
    for who in ("a worker's host", "the supervisor's host"):
        figures.show("Power-off to full strength", (who, "s"), target="18 or less")
        figures.show("Survivors' stall after a power-off", (who, "stall"), target="11.5 or less")
