"""with_monarch.py slurm|slurm-stock|process|local|this_host NODES

Job to the first actor call answered by one process on every host.
"""

import socket
import sys
import time

from common import host_memory, median_ms, per_second, report, run
from monarch.actor import Actor, endpoint, this_host
from monarch.job import LocalJob, ProcessJob, SlurmJob


class Echo(Actor):
    @endpoint
    def hostname(self):
        return socket.gethostname()


class SlurmJob2205(SlurmJob):
    """SlurmJob cannot read SLURM 22.05's `squeue --json`; give it the shape it expects."""

    def _get_job_info_json(self, job_id):
        state, _, nodelist = run("squeue", "-tall", "-hj", job_id, "-o%T %N").partition(" ")
        names = run("scontrol", "show", "hostnames", nodelist).split() if nodelist else []
        allocation = [{"name": name} for name in names]
        return {"job_state": [state], "job_resources": {"nodes": {"allocation": allocation}}}


def main(mode, nodes):
    start = time.time()
    job = {
        "slurm": lambda: SlurmJob2205({"hosts": nodes}, python_exe=sys.executable),
        "slurm-stock": lambda: SlurmJob({"hosts": nodes}, python_exe=sys.executable),
        "process": lambda: ProcessJob({"hosts": nodes}),
        "local": LocalJob,
        "this_host": lambda: None,
    }[mode]()
    try:
        hosts = job.state(cached_path=None).hosts if job else this_host()
        figures = {"state_s": time.time() - start}
        per_host = nodes if mode in ("local", "this_host") else 1
        actors = hosts.spawn_procs(per_host={"procs": per_host}).spawn("echo", Echo)
        assert len(list(actors.hostname.call().get(timeout=200))) == nodes
        figures["ready_s"] = time.time() - start
        if mode.startswith("slurm"):
            figures.update(host_memory(job._slurm_job_id))
        one = actors.flatten("rank").slice(rank=nodes - 1)
        figures["call_one_ms"] = median_ms(lambda: one.hostname.call_one().get())
        figures["call_all_ms"] = median_ms(lambda: actors.hostname.call().get())
        figures["calls_per_s"] = per_second(one.hostname.call_one)
        report(f"monarch-{mode}", nodes, **figures)
    finally:
        if job:
            job.kill()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
