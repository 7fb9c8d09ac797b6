"""What meshctl costs when nothing goes wrong: its help, its idle agent, a training step."""

import itertools
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

from benchmarks import baseline_torchrun, recovery
from benchmarks.figures import local_site
from tests.diagnosis import paced

IDLE_SECONDS = 20


def seconds(*argv):
    start = time.perf_counter()
    subprocess.run(argv, check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def step_time(job):
    try:
        job.start()
        first = len(job.records(0))
        baseline_torchrun.wait_for(lambda: len(job.records(0)) > first + 100, "100 steps")
    finally:
        job.stop()
    times = [record["time"] for record in job.records(0)[first:]]
    return statistics.median(b - a for a, b in itertools.pairwise(times))


def short_step(who, arguments=""):
    """The mean, which holds whatever our threads take between and within steps."""
    with local_site() as site:
        arguments = f"500 0.006 {arguments}"
        config = paced.config(site, arguments, hosts=1, procs=2)
        if who == "torchrun":
            torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
            site.run(*torchrun, "--nproc-per-node=2", "paced.py", *arguments.split())
        else:
            site.cli("up", config)
        ends = [end for _, _, end in paced.steps(site)[50:]]
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def short_steps(figures):
    for _ in range(20):
        figures.add("unchanged", ms=1e3 * short_step("meshctl"))
        figures.add("under torchrun", ms=1e3 * short_step("torchrun"))
        figures.add("with progress and the loss", ms=1e3 * short_step("meshctl", "--progress"))
    for ours in ("unchanged", "with progress and the loss"):
        figures.show("A short DDP step", (ours, "ms"), ("under torchrun", "ms"), "1.01 or less")


def run(figures):
    for _ in range(20):
        figures.add(
            "meshctl --help", ms=1e3 * seconds(Path(sys.executable).with_name("meshctl"), "--help")
        )
        figures.add("import click", ms=1e3 * seconds(sys.executable, "-c", "import click"))
    figures.show("Help", ("meshctl --help", "ms"), ("import click", "ms"), "2 or less")

    with local_site() as site:
        site.cli("up", site.config(mesh={"hosts_per_replica": 4}))
        agents = [psutil.Process(host["agent_pid"]) for host in site.status()["hosts"]]
        before = [sum(agent.cpu_times()[:2]) for agent in agents]
        time.sleep(IDLE_SECONDS)
        for agent, used in zip(agents, before, strict=True):
            rss = sum(process.memory_info().rss for process in (agent, agent.parent())) / 2**20
            figures.add(
                "agent and keeper",
                MiB=rss,
                percent=100 * (sum(agent.cpu_times()[:2]) - used) / IDLE_SECONDS,
            )
        site.cli("down", "mesh")
    figures.show("Idle memory", ("agent and keeper", "MiB"), target="40 or less")
    figures.show("Idle share of a core", ("agent and keeper", "percent"), target="0.5 or less")

    for _ in range(3):
        for who in ("meshctl", "torchrun"):
            with recovery.job(who, replicas=2) as job:
                figures.add(who, ms=1e3 * step_time(job))
    figures.show("Step time", ("meshctl", "ms"), ("torchrun", "ms"), "1.02 or less")
    short_steps(figures)
