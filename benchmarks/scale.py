"""Whole runs on many real SLURM nodes, and the control plane against many more agents."""

import contextlib
import re
import time

import psutil

from benchmarks.figures import local_site
from tests.crowd import crowd
from tests.labs.clusters import SlurmLab

PER_PROCESS = 256
IDLE_SECONDS = 15


def on_slurm(figures, nodes):
    with SlurmLab(nodes, conf="SlurmdTimeout=300") as lab, contextlib.closing(lab.site()) as site:
        config = site.config(mesh={"hosts_per_replica": nodes}, trainer={"command": "true"})
        for command in ("up", "rdma-check"):
            lab("exec", "--root", "sdiag", "--reset")
            began = time.monotonic()
            site.cli(command, config)
            figures.add(f"{command} on {nodes}", s=time.monotonic() - began)
            queries = re.findall(
                r"REQUEST_JOB_INFO\w*.*?count:(\d+)", lab("exec", "--root", "sdiag")
            )
            figures.add(f"{command} on {nodes}", queries=sum(map(int, queries)))
        assert site.events("host_lost") == []


def on_loopback(figures, agents, **config):
    began = time.monotonic()
    with local_site() as site, crowd(site, agents, PER_PROCESS, **config) as run:
        figures.add(f"{agents} agents", s=time.monotonic() - began)
        supervisor = psutil.Process(run.status().supervisor.pid)
        used = sum(supervisor.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        percent = 100 * (sum(supervisor.cpu_times()[:2]) - used) / IDLE_SECONDS
        figures.add(f"{agents} agents", MiB=supervisor.memory_info().rss / 2**20, percent=percent)
        assert (run.report.verdict, site.events("host_lost")) == ("pass", [])
        assert len(site.events("supervisor_started")) == 1


def run(figures):
    linear = "10 or less"
    for agents in (205, 2048):
        on_loopback(figures, agents)
    for title, measure in [
        ("To a checked mesh", "s"),
        ("Supervisor", "MiB"),
        ("Idle supervisor", "percent"),
    ]:
        figures.show(title, ("2048 agents", measure), ("205 agents", measure), linear)
    for nodes in (13, 128):
        on_slurm(figures, nodes)
    for command in ("up", "rdma-check"):
        figures.show("Whole command", (f"{command} on 128", "s"), (f"{command} on 13", "s"), linear)
    figures.show("Job queries to slurmctld", ("up on 128", "queries"), ("up on 13", "queries"))
