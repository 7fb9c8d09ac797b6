"""Random troubles, several at a time, on a run that must come through all of them whole."""

import contextlib
import os
import random
import signal
import time
from subprocess import DEVNULL
from typing import NamedTuple

import psutil

from meshctl.worker.reports import FAULT_SIGNALS
from tests.site import Training, eventually, frozen, named

# At most one of these in a round, so that some replica always keeps the model. With their weights.
FAULTS = {
    "kill": 8,
    "segfault": 3,
    "abort": 2,
    "stop": 1,
    "hang": 1,
    "gil": 1,
    "kill-lighthouse": 3,
    "kill-supervisor": 4,
    "kill-agent": 1,
    "cancel-job": 1,
}
_SIGNALS = {"segfault": signal.SIGSEGV, "stop": signal.SIGSTOP, **FAULT_SIGNALS}
# Up to one of each kind lasts for the round. These three kinds must not even pause training.
HARMLESS = {
    "disk": ("disk stalls", "one disk stalls", "disk fails", "one disk fails"),
    "login": ("login host freezes",),
    "scheduler": ("slurmctld hangs",),
}
OUTAGES = {**HARMLESS, "hosts": ("one link is cut", "all links are cut", "an agent freezes")}
OUTAGE_SECONDS = 6  # more than host_timeout, and less than the lab's SlurmdTimeout


class Soaked(NamedTuple):
    recoveries: list  # seconds from each round's end to full strength
    pauses: list  # the longest in training, in each round that was harmless
    descriptors: int  # the most that an agent holds at the end


class Soak:
    def __init__(self, site, disk, seed):
        self.site, self.lab, self.disk, self.dice = site, site.lab, disk, random.Random(seed)
        self.training = Training(
            site,
            mesh={"replicas": 3, "spares": 1},
            slurm={"jobs": "per-replica"},
            recovery={"max_restarts": 1000, "host_timeout": "4s", "hang_timeout": "3s"},
        )

    def run(self, count):
        site, training, recoveries, pauses = self.site, self.training, [], []
        up = site.start_cli("up", training.config, stdout=DEVNULL, stderr=DEVNULL)  # nobody reads
        training.wait_full_strength(180)
        while count > 0:
            fault, outages = self._draw()
            print(f"{time.time():.1f}", fault, outages, flush=True)
            status, began = eventually(self._calm_status, "calm", 180), time.time()
            with contextlib.ExitStack() as stack:
                # The disk last, as a process that waits for it cannot be frozen.
                for part in sorted(outages, key=lambda part: part == "disk"):
                    stack.enter_context(self._outage(outages[part], status))
                if fault:
                    self._strike(fault, status)
                time.sleep(OUTAGE_SECONDS if outages else 0)
            ended = time.time()
            training.wait_full_strength(180)
            training.wait_full_strength(180)  # the first may have been under way at the fault
            recoveries.append(time.time() - ended)
            if not fault and outages.keys() <= HARMLESS.keys():
                pauses.append(training.longest_pause(began))
            count -= bool(fault) + len(outages)
        descriptors = 0
        for agent in named("python", site.processes("-m meshctl.agent")):
            with contextlib.suppress(psutil.NoSuchProcess):  # a short-lived fork of one
                descriptors = max(descriptors, agent.num_fds())
        assert descriptors
        assert (site.events("state_lost"), up.poll()) == ([], None)
        training.finish()
        return Soaked(recoveries, pauses, descriptors)

    def _draw(self):
        dice = self.dice
        fault = (
            dice.choices(list(FAULTS), list(FAULTS.values()))[0] if dice.random() < 0.7 else None
        )
        kinds = dice.sample(sorted(OUTAGES), dice.randint(0 if fault else 1, 3))
        if fault == "cancel-job":  # which takes slurmctld and the network
            kinds = [kind for kind in kinds if kind not in ("scheduler", "hosts")]
        return fault, {kind: dice.choice(OUTAGES[kind]) for kind in kinds}

    def _calm_status(self):
        """The run's status, once it has all its hosts and every process in it is alive."""
        status = self.site.status()
        status["hosts"] = [host for host in status["hosts"] if host["role"] != "lost"]
        services = [status["supervisor"], status["lighthouse"]]
        if len(status["hosts"]) < 4 or len(status["workers"]) < 3 or not all(services):
            return None
        with contextlib.suppress(LookupError):
            for process in (*services, *status["workers"]):
                process["pid"] = self.lab.pid_on(process["host"], process["pid"])
            for host in status["hosts"]:
                host["pid"] = self.lab.pid_on(host["name"], host["agent_pid"])
            return status
        return None

    def _outage(self, name, status):
        host = self.dice.choice(status["hosts"])
        match name:
            case "disk stalls" | "one disk stalls":
                return self.disk.stalled(*([host["name"]] if name.startswith("one") else []))
            case "disk fails" | "one disk fails":
                return self.disk.failing(*([host["name"]] if name.startswith("one") else []))
            case "login host freezes":
                ours = *self.site.processes(" up "), *self.site.processes("meshctl.client.lease")
                return frozen(*(process.pid for process in ours))
            case "slurmctld hangs":
                return frozen(self.lab.controller())
            case "one link is cut":
                return self.lab.unplugged(host["name"])
            case "all links are cut":
                return self.lab.unplugged(*(each["name"] for each in status["hosts"]))
            case "an agent freezes":
                return frozen(host["pid"])

    def _strike(self, fault, status):
        host = self.dice.choice(status["hosts"])
        if fault == "cancel-job":
            self.site.run("scancel", host["job"])
            return
        victim = {
            "kill-lighthouse": status["lighthouse"],
            "kill-supervisor": status["supervisor"],
            "kill-agent": host,
        }.get(fault) or self.dice.choice(status["workers"])
        with contextlib.suppress(ProcessLookupError):  # the last round's aftermath has ended it
            os.kill(victim["pid"], _SIGNALS.get(fault, signal.SIGKILL))
