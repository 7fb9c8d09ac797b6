"""Whole runs on many real SLURM nodes, and the control plane against many more agents."""

import contextlib
import ctypes
import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil

from benchmarks.figures import local_site
from tests.crowd import crowd
from tests.labs.clusters import SlurmLab

PER_PROCESS = 256
CROWDS = {205: 10, 2048: 10, 16384: 120}  # with the host_timeout at which two cores carry them
SETTLE_SECONDS, IDLE_SECONDS, TRACE_SECONDS = 5, 60, 20
CLONE_NEWNET = 0x40000000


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


@contextlib.contextmanager
def every_port():
    """A loopback of our own. The usual range of ports has too few for 16,384 agents."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as usual:
        assert libc.unshare(CLONE_NEWNET) == 0, "this takes root"
        try:
            subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
            Path("/proc/sys/net/ipv4/ip_local_port_range").write_text("1024 65535")
            yield
        finally:
            libc.setns(usual.fileno(), CLONE_NEWNET)


def on_loopback(figures, agents):
    who, began = f"{agents} agents", time.monotonic()
    patience = {"host_timeout": CROWDS[agents], "start_timeout": 3600}
    with (
        every_port(),
        local_site() as site,
        crowd(site, agents, PER_PROCESS, recovery=patience) as run,
    ):
        figures.add(who, s=time.monotonic() - began)
        supervisor = psutil.Process(run.status().supervisor.pid)
        time.sleep(SETTLE_SECONDS)
        used = sum(supervisor.cpu_times()[:2])
        time.sleep(IDLE_SECONDS)
        percent = 100 * (sum(supervisor.cpu_times()[:2]) - used) / IDLE_SECONDS
        figures.add(who, MiB=supervisor.memory_info().rss / 2**20, percent=percent)

        pids = {event["host"]: event["agent_pid"] for event in site.events("host_joined")}
        alone = pids[f"local{agents - 1}"]
        figures.add(who, supervisor_requests=disk_requests(site, supervisor.pid))
        figures.add(who, agent_requests=disk_requests(site, alone))
        assert (run.report.verdict, site.events("host_lost")) == ("pass", [])

        killed_at = time.time()
        os.kill(alone, signal.SIGKILL)
        time.sleep(5)  # reading the journal would compete for the cores
        (lost,) = site.events("host_lost")
        figures.add(who, loss=lost["time"] - killed_at)
        assert len(site.events("supervisor_started")) == 1


def take_over(figures, agents, host_timeout):
    patience = {"host_timeout": host_timeout, "start_timeout": 3600}
    with local_site() as site, crowd(site, agents, PER_PROCESS, recovery=patience) as run:
        time.sleep(SETTLE_SECONDS)
        killed_at = time.time()
        os.kill(run.status().supervisor.pid, signal.SIGKILL)
        time.sleep(IDLE_SECONDS)
        _, successor = site.events("supervisor_started")
        doubts = [event for event in site.events("notice") if "is silent" in event["message"]]
        who = f"host_timeout {host_timeout}"
        figures.add(who, s=successor["time"] - killed_at, doubts=len(doubts))
        assert site.events("host_lost") == []


def disk_requests(site, pid):
    """A second: the calls of that process, and its threads, that name a file of the run."""
    trace = site.folder / "trace"
    strace = "strace", "-fyqo", trace, "-e", "trace=%file,read,write,fsync,getdents64", "-p", pid
    subprocess.run(["timeout", str(TRACE_SECONDS), *map(str, strace)], check=False)
    return sum(str(site.home) in line for line in trace.read_text().splitlines()) / TRACE_SECONDS


def run(figures):
    linear = "10 or less"
    for agents in CROWDS:
        on_loopback(figures, agents)
    for title, measure, target in [
        ("To a checked mesh, s", "s", ""),
        ("Supervisor, MiB", "MiB", "1,024 at 16,384"),
        ("Idle supervisor, % of a core", "percent", "5 at 2,048, and 50 at 16,384"),
        ("Supervisor's requests to the disk, a second", "supervisor_requests", ""),
        ("An agent's", "agent_requests", ""),
        ("From an agent's SIGKILL to its host's loss, s", "loss", "1"),
    ]:
        for agents in CROWDS:
            figures.show(title, (f"{agents} agents", measure), target=target)
    for host_timeout in (10, 30):
        take_over(figures, 2048, host_timeout)
        figures.show("Take-over of 2,048, s", (f"host_timeout {host_timeout}", "s"))
        figures.show("Notices of silent hosts", (f"host_timeout {host_timeout}", "doubts"))
    for nodes in (13, 128):
        on_slurm(figures, nodes)
    for command in ("up", "rdma-check"):
        figures.show("Whole command", (f"{command} on 128", "s"), (f"{command} on 13", "s"), linear)
    figures.show("Job queries to slurmctld", ("up on 128", "queries"), ("up on 13", "queries"))
