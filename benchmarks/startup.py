"""From submit to a working mesh in the SLURM lab, and the calls and memory of one."""

import contextlib
import random
import time

from benchmarks.figures import PEERS, last_json, peer_environment
from tests.labs.clusters import SlurmLab
from tests.site import ROOT, eventually

ROUNDS = 3


def run(figures):
    for peer in ("submitit", "monarch", "torch"):
        peer_environment(peer)
    with SlurmLab(16, exports=[PEERS]) as lab, contextlib.closing(lab.site()) as site:

        def measure(who, environment, program, *args, memory=False):
            python = (
                lab.exported(PEERS) / environment / "bin/python" if environment else site.python
            )
            script = lab.exported(ROOT) / "benchmarks" / "programs" / program
            done = site.run(python, script, *args, status=None, env={"PEER_MEMORY": "1" * memory})
            if done.returncode == 0:
                found = last_json(done.stdout)
                figures.add(who, **{key: value for key, value in found.items() if key != "peer"})
            else:  # Monarch now and then fails to reach a worker
                assert environment, done.stderr
                print(f"{who} failed, and this round of it is left out: {done.stderr[-300:]}")
            eventually(lambda: not site.jobs(), "an empty queue")
            time.sleep(random.random())  # out of step with the scheduler's one-second tick

        for turn in range(ROUNDS + 2):
            measure("meshctl", None, "with_meshctl.py", "calls", 16, memory=turn < 2)
            measure("Monarch", "monarch", "with_monarch.py", "slurm", 16, memory=turn < 2)
            measure("submitit", "submitit", "with_submitit.py", 16)
        for title, name, peer, target in [
            ("Submit to first call on 16 hosts", "ready_s", "Monarch", "0.8 or less"),
            ("Submit to first call on 16 hosts", "ready_s", "submitit", "1.6 or less"),
            ("Call to one actor", "call_one_ms", "Monarch", "0.5 or less"),
            ("Call to all 16", "call_all_ms", "Monarch", "0.5 or less"),
            ("Pipelined calls to one actor", "calls_per_s", "Monarch", "1 or more"),
            ("A host with one actor process", "rss_mib", "Monarch", "0.4 or less"),
        ]:
            figures.show(title, ("meshctl", name), (peer, name), target)
        for phase in ("submit", "agents", "supervisor", "check", "actors"):
            figures.show(f"Of the time to the first call: {phase}", ("meshctl", f"{phase}_s"))

        for nodes in (4, 16):
            ours, theirs = f"meshctl on {nodes}", f"torchrun on {nodes}"
            for _ in range(ROUNDS if nodes == 4 else 2):
                measure(ours, None, "with_meshctl.py", "all_reduce", nodes)
                measure(theirs, "torch", "with_torchrun.py", nodes)
            figures.show(
                "Submit to first all_reduce", (ours, "ready_s"), (theirs, "ready_s"), "0.65 or less"
            )
